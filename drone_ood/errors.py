"""The one error that means "your input is wrong" rather than "the program is wrong"."""

from collections.abc import Mapping
from typing import TypeVar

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


def explain(error: Exception) -> str:
    """An error's message. One from a loader's worker or another rank arrives behind that process's traceback."""
    return str(error).rpartition("InputError: ")[2].strip()
