"""The `drone-ood` command. It imports nothing heavy until a command runs, so help is instant."""

import sys
from importlib.metadata import version

from drone_ood.errors import InputError

COMMANDS = {
    "train": "train a detector, then score it and draw what it does",
    "eval": "score a checkpoint (ckpt=FILE) or anyone's result files (predictions=PATH)",
    "predict": "detect objects in images or video (ckpt=FILE source=PATH)",
    "export": "write a checkpoint as ONNX, or without its training state",
    "benchmark": "time a model beside its dense twin",
    "inspect": "count, draw and check a dataset",
    "report": "tabulate and plot the jobs of a sweep (SWEEP_DIR)",
}

_USAGE = """usage: drone-ood COMMAND [key=value ...]

commands:
{commands}

examples:
  drone-ood train detector=gfl head=ceasc
  drone-ood train data=visdrone data.root=DIR
  drone-ood eval ckpt=RUN/checkpoints/best.ckpt

`drone-ood COMMAND --help` lists a command's settings."""


def main() -> None:
    """Run the command named by the first argument."""
    command = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if command in ("-h", "--help"):
        print(_USAGE.format(commands="\n".join(f"  {name:<11}{text}" for name, text in COMMANDS.items())))
    elif command == "--version":
        print(version("drone-ood"))
    elif command == "report":
        from drone_ood.cli import report

        try:
            report.main(sys.argv[2:])
        except (InputError, OSError) as error:
            sys.exit(f"error: {error}")
    elif command in COMMANDS:
        from drone_ood.cli.launch import launch

        del sys.argv[1]
        launch(command)
    else:
        sys.exit(f"error: {command} is not a command. Choose from: {', '.join(COMMANDS)}.")
