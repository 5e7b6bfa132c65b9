"""`python eval.py key=value ...` is `drone-ood eval key=value ...`."""

from drone_ood.cli.launch import launch

if __name__ == "__main__":
    launch("eval")
