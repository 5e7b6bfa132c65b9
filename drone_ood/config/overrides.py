"""What the user typed: `key=value` strings in Hydra's grammar, or mappings."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from drone_ood.config.schema import PATH_KEYS
from drone_ood.errors import InputError
from drone_ood.settings import flatten

Overrides = Mapping[str, Any] | str | Iterable[str]

_QUOTED = re.compile(r"""(['"]).*\1""", re.DOTALL)


def parse_overrides(given: Iterable[Overrides]) -> dict[str, Any]:
    """Values by dotted key. The last of several for a key counts."""
    typed: dict[str, Any] = {}
    for item in given:
        if isinstance(item, Mapping):
            typed |= {key.lstrip("+"): value for key, value in flatten(item).items()}
        else:
            typed |= flatten(dict(map(_parse, [item] if isinstance(item, str) else item)))
    return {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in typed.items()}


def _parse(text: str) -> tuple[str, Any]:
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    try:
        override = OverridesParser.create().parse_override(quote_path(text))
    except HydraException:
        override = None
    if override is None or override.is_delete():
        raise InputError(f"{text} cannot be understood. Settings are written key=value.")
    if override.is_sweep_override():
        raise InputError(f"{text} has several values. To run each of them, add -m. For a list, write [a,b].")
    return override.key_or_group, override.value()


def quote_path(argument: str, sweep: bool = False) -> str:
    """Quote a path, which Hydra's grammar would otherwise split. In a sweep, commas still separate values."""
    key, equals, value = argument.partition("=")
    if not equals or key.lstrip("+") not in PATH_KEYS or value == "null" or _QUOTED.fullmatch(value):
        return argument
    paths = value.split(",") if sweep and key != "run_dir" else [value]
    escaped = (re.sub(r"(\\*)('|$)", lambda match: match[1] * 2 + (match[2] and "\\'"), path) for path in paths)
    return f"{key}=" + ",".join(f"'{path}'" for path in escaped)
