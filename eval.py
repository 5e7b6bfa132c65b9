"""`python eval.py key=value ...` is `drone-ood eval key=value ...`."""

from drone_ood.cli.main import main

if __name__ == "__main__":
    main("eval")
