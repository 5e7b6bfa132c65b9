"""A training run's folder before any work starts: refusing a used one, and reading one that is being resumed."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from drone_ood.errors import InputError

SETTINGS_FILE = "config.yaml"
LOCK_FILE = ".lock"


def holds_run(folder: Path) -> bool:
    """Whether any training has been saved in `folder`."""
    return any(folder.glob("checkpoints/*.ckpt")) or any(folder.glob("search/checkpoints/*.ckpt"))


def refuse_used(folder: Path) -> None:
    """A new run never overwrites an old one, nor files of the user's that have the names of its own."""
    if holds_run(folder) or (folder / "multirun.yaml").exists():
        raise InputError(f"run_dir={folder} already holds a run. Choose another folder, or carry on with resume=.")
    for name in (SETTINGS_FILE, "metrics.json", "metrics.csv", "status.json", "cost.json"):
        if (folder / name).exists():
            try:
                stored_settings(folder)
            except InputError:
                raise InputError(f"run_dir={folder} has a {name} that would be lost. Choose another folder.") from None


@contextmanager
def occupied(folder: Path) -> Iterator[None]:
    """Keep other runs out of `folder`. The lock goes when the process does, however it ends."""
    lock = FileLock(folder / LOCK_FILE, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"Another run is at work in {folder}.") from None
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):
            (folder / LOCK_FILE).unlink()


def stored_settings(folder: Path) -> dict[str, Any]:
    """The settings of the run in `folder`, as plain values. Nothing in them is interpolated."""
    path = folder / SETTINGS_FILE
    if not path.is_file():
        raise InputError(f"resume={folder} is not a run folder: it has no {SETTINGS_FILE}.")
    try:
        settings = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(settings, dict) or not {"data", "trainer", "task"} <= settings.keys():
        raise InputError(f"{path} does not hold a run's settings.")
    return settings


def overlay(stored: Mapping[str, Any], composed: Mapping[str, Any], typed: Iterable[str], url: str) -> dict[str, Any]:
    """`composed` with `stored` on top, except for the `typed` keys. Retyping a stored choice changes nothing.

    A stored download address gives way to `url`, so a stranger's file cannot decide what is fetched.
    """
    settings = copy.deepcopy({**composed, **stored})
    if "url" in stored.get("data", {}):
        settings["data"]["url"] = url
    for key in sorted(typed, key=len):
        *parents, leaf = key.split(".")
        source, target = composed, settings
        for parent in parents:
            source, target = source.get(parent, {}), target.get(parent, {})
        is_same_choice = isinstance(source.get(leaf), dict) and source[leaf].get("name", True) == target.get(
            leaf, {}
        ).get("name")
        if leaf in source and not is_same_choice:
            target[leaf] = copy.deepcopy(source[leaf])
    return settings
