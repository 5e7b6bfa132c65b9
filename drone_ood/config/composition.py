"""The YAML files that a set of choices selects, as layers of literal values."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from drone_ood.config.registry import load_plugins
from drone_ood.errors import InputError
from drone_ood.settings import flatten

_PACKAGE = Path(__file__).resolve().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
"""Inside the package when it is installed, and beside it in a checkout."""

PARTS = ("detector", "assigner", "head", "mask", "backbone", "neck", "optimizer", "schedule", "ood", "loss", "logger")
PRESETS = ("recipe", "task", "nas", "experiment", "row")
GROUPS = (*PARTS, "data", "shift", "size", *PRESETS)
"""Where several files give a value, the later group's wins."""

OPTIONAL = ("loss", "nas", "experiment", "row")
"""The groups that may be `null`."""

_RECIPE_OF_SIZE = {"paper": "paper", "finetune": "fast"}
"""These sizes mean a model too. Hydra cannot say so, because recipes must be able to overrule a size's other picks."""


class Layer(NamedTuple):
    """One file's dotted values, and the groups whose choice it makes."""

    group: str
    values: dict[str, Any]
    picks: list[str]


def search_path(extra: Sequence[str] = ()) -> list[Path]:
    """The folders of YAML files: ours, the plug-ins' and any `extra` ones."""
    return [CONF, *load_plugins(), *(Path(os.path.abspath(folder)) for folder in extra)]


def options(group: str, folders: Sequence[Path]) -> dict[str, str]:
    """Each choice's path as Hydra knows it. A file in a subfolder, as each paper's rows are, goes by its own name."""
    found = sorted(path.relative_to(folder / group) for folder in folders for path in (folder / group).rglob("*.yaml"))
    return {path.stem: path.with_suffix("").as_posix() for path in found}


def option_path(group: str, name: object, folders: Sequence[Path]) -> str:
    """The path of one of the `options`, which may be given by that path already."""
    paths = options(group, folders)
    if str(name) not in paths and name not in paths.values():
        names = ", ".join(sorted(paths)) or "none, unless a plug-in adds one"
        raise InputError(f"{group}={'null' if name is None else name} is not known. Choose from: {names}.")
    return paths.get(str(name), str(name))


def compose(typed: Mapping[str, Any], folders: Sequence[Path], context: Mapping[str, Any]) -> list[Layer]:
    """The layers for the `typed` choices, weakest first. A file's `when` blocks test the choices and the `context`."""
    from hydra._internal.config_loader_impl import ConfigLoaderImpl  # Hydra's public entries all keep global state
    from hydra._internal.utils import create_config_search_path
    from hydra.errors import HydraException
    from hydra.types import RunMode
    from omegaconf import OmegaConf
    from yaml import YAMLError

    choices = {
        group: option_path(group, name, folders)
        for group, name in typed.items()
        if name is not None or group not in OPTIONAL
    }
    order, names_recipe = (
        list(GROUPS),
        choices.keys() & {"recipe", "experiment"} or choices.get("task", "detect") != "detect",
    )
    if "size" in choices and not names_recipe:  # a typed size beats a recipe that is only the dataset's default
        order.insert(order.index("size"), order.pop(order.index("recipe")))
        choices |= {"recipe": _RECIPE_OF_SIZE[choices["size"]]} if choices["size"] in _RECIPE_OF_SIZE else {}
    path = create_config_search_path(None)
    for folder in folders:
        path.append("drone_ood", f"file://{folder}")
    loader, layers = ConfigLoaderImpl(path), []
    try:
        entries = loader.compute_defaults_list("train", [f"{key}={name}" for key, name in choices.items()], RunMode.RUN)
        facts = {group: str(name).rpartition("/")[2] for group, name in entries.overrides.known_choices.items()}
        for entry in entries.defaults:
            if (group := str(entry.config_path).partition("/")[0]) in GROUPS:
                file: Any = loader.repository.load_config(str(entry.config_path))
                content: Any = OmegaConf.to_container(file.config)
                blocks = [
                    block for test, block in content.pop("when", {}).items() if _holds(test, {**facts, **context})
                ]
                prefix = f"{entry.package}." if entry.package else ""
                values = {key: value for block in (content, *blocks) for key, value in flatten(block, prefix).items()}
                values = {k: v for k, v in values.items() if k.removesuffix(".name") not in choices.keys() - {group}}
                layers.append(Layer(group, values, [d.group.strip("/") for d in file.defaults_list if d.is_override()]))
    except (HydraException, YAMLError) as error:
        raise InputError(str(error)) from error
    return sorted(layers, key=lambda layer: order.index(layer.group))


def _holds(test: str, facts: Mapping[str, Any]) -> bool:
    """Whether every `key=a,b` and `key!=a,b` of `test` is true."""
    clauses = re.findall(r"([\w.]+)(!?)=(\S+)", test)
    return all(
        (("null" if facts.get(key) is None else str(facts[key])) in names.split(",")) != bool(negated)
        for key, negated, names in clauses
    )
