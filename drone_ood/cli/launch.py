"""Running a command under Hydra, with one plain message for bad input."""

import difflib
import importlib
import logging
import os
import re
import sys
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from drone_ood.cli.run_folder import LOCK_FILE, SETTINGS_FILE, occupied, overlay, refuse_used, stored_settings
from drone_ood.errors import InputError, require_count
from drone_ood.files import replacing

_PACKAGE = Path(__file__).resolve().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
"""Inside the package when it is installed, and beside it in a checkout."""

_PATH_KEYS = ("run_dir", "ckpt", "init", "resume", "genotype", "source", "predictions", "data.root", "data.domains")
_SWITCHES = (
    "annotate",
    "masks",
    "subset",
    "compile",
    "backbone.pretrained",
    "backbone.freeze_norm",
    "trainer.enable_progress_bar",
)
_RECIPES = ("size.", "usual.", "data.paper.", "search.")

OmegaConf.register_new_resolver("stretched", lambda count, factor: max(1, round(count * factor)), replace=True)
OmegaConf.register_new_resolver("if_set", lambda value, then, other: other if value is None else then, replace=True)


@dataclass(frozen=True)
class Job:
    """One run of a command."""

    settings: dict[str, Any]
    """Plain containers, with absolute paths."""
    folder: Path
    typed: list[str]
    """The keys that the user set on the command line."""
    sweep: str | None
    """The name of the multirun that it belongs to."""
    label: str
    """The settings that set it apart from the other jobs of its multirun."""

    @property
    def is_first_rank(self) -> bool:
        """Whether this process is the one that writes the folder."""
        return all(os.environ.get(name, "0") == "0" for name in ("RANK", "SLURM_PROCID", "NODE_RANK"))

    def over(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """`stored` settings, except for what the user typed."""
        return overlay(
            stored, self.settings, self.typed, yaml.safe_load((CONF / "data/visdrone.yaml").read_bytes())["url"]
        )

    def save_settings(self, settings: Mapping[str, Any]) -> None:
        """Write `config.yaml`."""
        if self.is_first_rank:
            with replacing(self.folder / SETTINGS_FILE) as partial:
                partial.write_text(
                    yaml.safe_dump(dict(settings), sort_keys=False, allow_unicode=True), encoding="utf-8"
                )


def configure_logging(is_first_rank: bool = True) -> None:
    """Send this package's messages to standard output, from one rank only."""
    log = logging.getLogger("drone_ood")
    log.handlers, log.propagate = [logging.StreamHandler(sys.stdout)], False
    log.setLevel(logging.INFO if is_first_rank else logging.ERROR)


def launch(command: str) -> None:
    """Run `command` with the process's arguments."""
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that errors come here rather than being printed by Hydra
    # Without huge pages, a CPU spends much of its time faulting in each large tensor.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    sweep = "-m" in sys.argv or "--multirun" in sys.argv
    arguments = sys.argv[1:] = [quote_path(argument, sweep) for argument in sys.argv[1:]]

    def task(config: DictConfig) -> Any:
        try:
            return _run(command, config, arguments)
        except InputError as error:
            if HydraConfig.get().mode == RunMode.MULTIRUN:
                raise
            sys.exit(f"error: {explain(error, command)}")  # before Hydra adds a line of its own

    try:
        hydra.main(str(CONF), command, version_base="1.3")(task)()
    except (InputError, HydraException, OmegaConfBaseException, OSError) as error:
        sys.exit(f"error: {explain(error, command)}")
    except KeyboardInterrupt:
        sys.exit(130)


def quote_path(argument: str, sweep: bool = False) -> str:
    """Quote a path, which Hydra's grammar would otherwise split. In a sweep, commas still separate values."""
    key, equals, value = argument.partition("=")
    if not equals or key.lstrip("+") not in _PATH_KEYS or value == "null" or re.fullmatch(r"""(['"]).*\1""", value):
        return argument
    paths = value.split(",") if sweep and key != "run_dir" else [value]
    escaped = (re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + (m[2] and "\\'"), os.path.expanduser(p)) for p in paths)
    return f"{key}=" + ",".join(f"'{path}'" for path in escaped)


def _run(command: str, config: DictConfig, arguments: list[str]) -> Any:
    configure_logging()
    state = HydraConfig.get()
    config.run_dir = state.runtime.output_dir
    for key in _PATH_KEYS:
        if (path := OmegaConf.select(config, key)) is not None:
            OmegaConf.update(config, key, os.path.abspath(os.path.expanduser(str(path))))
    for key in _SWITCHES:
        if not isinstance(value := OmegaConf.select(config, key, default=False), bool):
            raise InputError(f"{key}={value} must be true or false.")
    require_count(config.trainer.max_epochs, "trainer.max_epochs", -1)
    settings = cast("dict[str, Any]", OmegaConf.to_container(config, resolve=True))
    parse = OverridesParser.create().parse_overrides
    own = parse(list(state.overrides.task))
    given = parse([argument for argument in arguments if "=" in argument and not argument.startswith("-")])
    constant = {override.key_or_group for override in given if not override.is_sweep_override()}
    label = " ".join(str(override.input_line) for override in own if override.key_or_group not in constant)
    folder = Path(settings["run_dir"])
    sweep = folder.parent.name if state.mode == RunMode.MULTIRUN else None
    job = Job(settings, folder, [override.key_or_group for override in own], sweep, label)
    try:
        return _train(job) if command == "train" else _execute(command, job)
    finally:
        with suppress(OSError):  # it goes only if nothing was written
            folder.rmdir()


def _execute(command: str, job: Job) -> Any:
    return importlib.import_module(f"drone_ood.cli.{command}").run(job)


def _train(job: Job) -> Any:
    """Settle which folder a training run has before the slow imports, so that one killed during them can resume."""
    is_new = job.settings["resume"] is None and job.sweep is None
    if is_new:
        refuse_used(job.folder)
    elif job.settings["resume"] is not None:
        place = Path(job.settings["resume"])
        place = place.parents[1] if place.suffix == ".ckpt" else place
        if job.sweep is not None or ("run_dir" in job.typed and job.folder != place):
            raise InputError("resume= carries on in the run's own folder, one run at a time. For a new run, use init=.")
        job = replace(job, folder=place, settings=job.over(stored_settings(place)) | {"run_dir": str(place)})
    with occupied(job.folder) if job.is_first_rank else nullcontext():
        if is_new:
            job.save_settings(job.settings)
        try:
            return _execute("train", job)
        except InputError:
            if is_new and job.is_first_rank and set(os.listdir(job.folder)) <= {SETTINGS_FILE, LOCK_FILE}:
                (job.folder / SETTINGS_FILE).unlink()
            raise


def explain(error: Exception, command: str) -> str:
    """One line for an error that the user's input caused."""
    # An error in a loader's worker arrives with that worker's traceback before its message.
    text = str(error).rpartition("InputError: ")[2].strip()
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        return f"{group}={name} is not known. Choose from: {', '.join(error.options)}."
    if unknown := re.match(r"Could not override '([^']*)'", text):
        with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
            keys = [
                key for key in _keys(OmegaConf.to_container(hydra.compose(command))) if not key.startswith(_RECIPES)
            ]
        close = [key for key in keys if key.endswith((f".{unknown[1]}", f"_{unknown[1]}"))]
        close = close or difflib.get_close_matches(unknown[1], keys, 1)
        hint = f"Did you mean {close[0]}?" if close else "--help lists the settings."
        extra = (
            " Other Trainer arguments take a plus: +trainer.NAME=VALUE." if unknown[1].startswith("trainer.") else ""
        )
        return f"{unknown[1]} is not a setting of {command}. {hint}{extra}"
    if isinstance(error, HydraException) and getattr(error, "override", None):
        return f"{error.override} cannot be understood. Settings are written key=value."  # type: ignore[attr-defined]
    return text


def _keys(settings: Any, prefix: str = "") -> list[str]:
    if not isinstance(settings, dict):
        return []
    return [key for name, value in settings.items() for key in (prefix + name, *_keys(value, f"{prefix}{name}."))]
