"""The one error that means "your input is wrong" rather than "the program is wrong"."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")


class InputError(Exception):
    """A file or setting cannot be used. The message names it and says why.

    Further arguments are further problems of the same file, which `drone-ood inspect` lists.
    """

    def __str__(self) -> str:
        return str(self.args[0])


def choose(options: Mapping[str, T], name: str, setting: str) -> T:
    """Look `name` up, or fail with the names that `setting` accepts."""
    if name not in options:
        raise InputError(f"{setting}={name} is not known. Choose from: {', '.join(options)}.")
    return options[name]


def construct(factory: Callable[..., T], group: str, options: Mapping[str, Any], *args: Any, **named: Any) -> T:
    """Call `factory` with a config group's `options` as well, or fail with the option that it does not take."""
    known = {"name", *inspect.signature(factory).parameters}
    for parent in getattr(factory, "__mro__", ())[1:] if "shared" in known else ():  # it passes `**shared` upwards
        known.update(inspect.signature(parent).parameters if parent is not object else ())
    for key in options.keys() - known:
        raise InputError(f"{group}.{key} is not a setting of {group}={options['name']}.")
    return factory(*args, **named, **{key: value for key, value in options.items() if key != "name"})


def require_count(value: object, setting: str, minimum: int = 1) -> int:
    """Return `value` if it is a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise InputError(f"{setting}={value} must be a whole number of {minimum} or more.")
    return value


def require_number(value: object, setting: str, low: float = 0.0, high: float = float("inf")) -> float:
    """Return `value` if it is a number from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
        bounds = f"of {low:g} or more" if high == float("inf") else f"from {low:g} to {high:g}"
        raise InputError(f"{setting}={value} must be a number {bounds}.")
    return value
