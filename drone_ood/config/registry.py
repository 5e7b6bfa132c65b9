"""The parts that a config can name, the settings that each takes, and plug-ins that add more."""

import inspect
import logging
from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, get_type_hints

from drone_ood.errors import InputError, choose

log = logging.getLogger(__name__)


Signature = dict[str, tuple[Any, Any]]
"""The type and default of each keyword argument."""

LOSS_WEIGHTS = ("alpha", "beta", "lambda_ctx", "lambda_p")
"""Arguments of a head or a method that come from the `loss` section."""


@cache
def tables() -> dict[str, tuple[dict[str, Any], int]]:
    """For each section, its parts, and how many positional arguments a part is given before its settings."""
    from drone_ood.data.catalog import SOURCES
    from drone_ood.models.backbones.features import BACKBONES
    from drone_ood.models.build import ASSIGNERS, DETECTORS, HEADS, MASKS, NECKS
    from drone_ood.ood import LOSSES, METHODS
    from drone_ood.training.optimizers import OPTIMIZERS, SCHEDULES

    model: dict[str, Any] = {"backbone": (BACKBONES, 0), "neck": (NECKS, 2), "head": (HEADS, 2), "mask": (MASKS, 0)}
    model |= {"detector": (DETECTORS, 6), "assigner": (ASSIGNERS, 0), "loss": (LOSSES, 1), "ood": (METHODS, 2)}
    return model | {"data": (SOURCES, 1), "optimizer": (OPTIMIZERS, 2), "schedule": (SCHEDULES, 1)}


def register[T](kind: str, name: str) -> Callable[[T], T]:
    """A decorator that makes a class or function the part `kind=name`. `kind` is the section, such as `head`."""

    def add(part: T) -> T:
        table = choose(tables(), kind, "kind")[0]
        if name in table and table[name].__module__ != part.__module__:
            raise InputError(f"{kind}={name} is already registered, by {table[name].__module__}.")
        table[name] = part
        return part

    return add


@cache
def load_plugins() -> list[Path]:
    """Import every installed plug-in, whatever a checkpoint names. Returns their `conf` folders."""
    import drone_ood.nas.parts  # noqa: F401

    folders = []
    for entry in entry_points(group="drone_ood.plugins"):
        try:
            folders += [Path(folder, "conf") for folder in getattr(entry.load(), "__path__", [])]
        except Exception as error:  # one broken package must not stop runs that do not use it
            log.warning("The plug-in %s cannot be loaded: %s", entry.name, error)
    return list(filter(Path.is_dir, folders))


def signature(section: str, name: str | None) -> Signature:
    """The arguments that the part `section=name` takes from a config."""
    table, given = tables()[section]
    if section == "backbone":  # any name that is not registered is timm's
        from drone_ood.models.backbones.features import Backbone

        return _arguments(Backbone, 3) | (_arguments(table[name], 0) if name in table else {})
    if name is not None and name not in table:
        raise InputError(f"{section}={name} is not known. Choose from: {', '.join(table)}, or install its plug-in.")
    return {} if name is None else _arguments(table[name], given)


def _arguments(part: Any, given: int) -> Signature:
    """A class that passes `**keywords` to its parent takes the parent's arguments too."""
    found: Signature = {}
    owners = [vars(kind).get("__init__") for kind in part.__mro__[:-1]] if isinstance(part, type) else [part]
    for function in filter(None, owners):
        hints = get_type_hints(function, include_extras=True)
        parameters = inspect.signature(partial(function, *[None] * (given + isinstance(part, type)))).parameters
        named = [p for p in parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        found = {p.name: (hints.get(p.name, Any), p.default) for p in named} | found
        if not any(p.kind == p.VAR_KEYWORD for p in parameters.values()) or function.__module__.startswith("torch."):
            break
    return found
