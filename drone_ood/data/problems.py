"""Errors and notes about a dataset."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from drone_ood.errors import InputError

log = logging.getLogger(__name__)


class Problems:
    """An error stops reading, unless the problems are being `collected` for a list. A note never does."""

    def __init__(self, collected: bool = False) -> None:
        self.collected = collected
        self.errors: list[str] = []
        self.notes: list[str] = []

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Surrounds the reading of one file or entry."""
        try:
            yield
        except InputError as error:
            if not self.collected:
                raise
            self.errors += map(str, error.args)

    def error(self, message: str) -> None:
        """Report something that would make results wrong."""
        with self.guard():
            raise InputError(message)

    def note(self, what: str, places: Iterable[object]) -> None:
        """Report something that is worked around, once, with how often it happens and one of its places."""
        if found := [f"{place}: {what}" for place in places]:
            self.notes += found
            if not self.collected:
                log.warning("%s%s.", found[0], f" ({len(found)} such cases in all)" if len(found) > 1 else "")
