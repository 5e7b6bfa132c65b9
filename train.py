"""`python train.py key=value ...` is `drone-ood train key=value ...`."""

from drone_ood.cli.launch import launch

if __name__ == "__main__":
    launch("train")
