"""`python train.py key=value ...` is `drone-ood train key=value ...`."""

from drone_ood.cli.main import main

if __name__ == "__main__":
    main("train")
