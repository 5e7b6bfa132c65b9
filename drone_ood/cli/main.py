"""The `drone-ood` command. It imports nothing heavy until a command runs, so help is instant."""

import argparse
import atexit
import gc
import os
import signal
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import drone_ood
from drone_ood.config.commands import COMMANDS
from drone_ood.errors import InputError, explain

if TYPE_CHECKING:
    from drone_ood.config.request import Request

_REPORT = "tabulate and plot the jobs of a sweep"
_REPORT_HELP = {
    "SWEEP_DIR": "the run_dir of a sweep, or a folder of runs",
    "run_dir=DIR": "SWEEP_DIR by default",
    "columns=[NAME,...]": "the scores and costs to show; * matches any text",
}
_USAGE = """usage: drone-ood COMMAND [key=value ...]

commands:
{commands}

examples:
  drone-ood train detector=gfl head=ceasc
  drone-ood train data=visdrone data.root=DIR
  drone-ood eval ckpt=RUN

`drone-ood COMMAND --help` describes a command's settings."""


def main(command: str | None = None) -> None:
    """Run `command`, or the one that the first argument names, with the process's other arguments."""
    command, *arguments = [command, *sys.argv[1:]] if command else sys.argv[1:] or ["--help"]
    # Without huge pages, a CPU spends much of its time faulting in each large tensor.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Importing PyTorch makes a million objects that live to the end. Searching them for garbage takes a second.
    if "torch" not in sys.modules:
        gc.disable()
        atexit.register(gc.freeze)
    if command == "predict":  # so that its files are closed, as after Ctrl-C
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        _dispatch(command, arguments)
    except (InputError, OSError) as error:
        sys.exit(f"error: {explain(error)}")
    except KeyboardInterrupt:
        sys.exit(130)


def _dispatch(command: str, arguments: list[str]) -> None:
    summaries = {name: each.summary for name, each in COMMANDS.items()} | {"report": _REPORT}
    if command in ("-h", "--help"):
        print(_USAGE.format(commands="\n".join(f"  {name:<11}{text}" for name, text in summaries.items())))
    elif command == "--version":
        print(version("drone-ood"))
    elif command not in summaries:
        raise InputError(f"{command} is not a command. Choose from: {', '.join(summaries)}.")
    elif {"-h", "--help"} & set(arguments):
        print(f"usage: drone-ood {command} [key=value ...]\n{summaries[command][0].upper()}{summaries[command][1:]}.\n")
        for key, text in (COMMANDS[command].help if command in COMMANDS else _REPORT_HELP).items():
            print(f"  {key:<25}{text}")
        if command in COMMANDS:
            print("\n-m sweeps over key=a,b. --cfg job prints every setting, and runs nothing.")
    elif command == "report":
        _report(arguments)
    else:
        _run(command, arguments)


def _report(arguments: list[str]) -> None:
    named = dict(each.split("=", 1) for each in arguments if each.startswith(("run_dir=", "columns=")))
    folders = [each for each in arguments if each.partition("=")[0] not in named]
    if len(folders) != 1:
        raise InputError("usage: drone-ood report SWEEP_DIR [run_dir=DIR] [columns=[NAME,...]]")
    columns = [name.strip() for name in named.get("columns", "").strip("[]").split(",") if name.strip()]
    run = drone_ood.report(folders[0], named.get("run_dir"), columns)
    print(f"{Path(run).read_text(encoding='utf-8')}\nThe report is in {run.dir}")


def _run(command: str, arguments: list[str]) -> None:
    from drone_ood.config.request import Request

    parser = argparse.ArgumentParser(f"drone-ood {command}", add_help=False, allow_abbrev=False)
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-c", "--cfg", choices=["job"])
    parser.add_argument("-cd", "--config-dir", action="append", default=[])
    flags, settings = parser.parse_known_args(arguments)
    experiment = [setting for setting in settings if setting.lstrip("+").startswith("experiment=")]
    if not flags.cfg and (flags.multirun or Request(command, experiment, False, flags.config_dir).swept):
        from drone_ood.config.multirun import multirun

        multirun(command, settings, flags.config_dir, partial(_call, command))
    elif flags.cfg:
        if flags.multirun:
            raise InputError("--cfg job shows one job. Leave out -m, and give one value for each key.")
        from drone_ood.api.session import describe

        print(describe(Request(command, settings, False, flags.config_dir)), end="")
    else:
        _call(command, Request(command, settings, False, flags.config_dir))


def _call(command: str, request: "Request") -> float | None:
    """Run one job, and return the score that a sweeper maximises."""
    from drone_ood.cli import printing

    function = getattr(drone_ood, "evaluate" if command == "eval" else command)
    if not gc.isenabled():  # the imports are done
        gc.freeze()
        gc.enable()
    run = function(request)
    printing.PRINTERS[command](run)
    return run.score
