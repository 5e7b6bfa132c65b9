"""`python -m drone_ood` is the `drone-ood` command."""

from drone_ood.cli.main import main

if __name__ == "__main__":
    main()
