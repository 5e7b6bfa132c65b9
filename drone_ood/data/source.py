"""What every dataset offers."""

from typing import Protocol

from drone_ood.structures import Record


class Source(Protocol):
    """A dataset on disk or in memory. Reading one never writes to the user's folder."""

    classes: tuple[str, ...]
    protocols: tuple[str, ...]
    """The ways to score it, with the official one first."""

    def read(self, split: str) -> list[Record]:
        """The records of a split, in a fixed order."""

    def is_labelled(self, split: str) -> bool:
        """Whether a split comes with annotations."""
