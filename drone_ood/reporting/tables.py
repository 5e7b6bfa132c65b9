"""Tables for the terminal."""

from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

_HEADLINE = ("AP", "AP50", "AP75", "AR500", "AP_small", "AP_medium", "AP_large")


def print_table(header: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> None:
    """Print rows that start with their name. None is an empty cell."""
    table = Table(*header, box=box.SIMPLE_HEAD)
    for column in table.columns[1:]:
        column.justify = "right"
    for row in rows:
        table.add_row(*(cell if isinstance(cell, str) else "" if cell is None else f"{cell:.2f}" for cell in row))
    Console(markup=False, highlight=False, emoji=False).print(table)


def print_scores(scores: Mapping[str, float]) -> None:
    """The headline scores of each protocol, and the active share."""
    protocols = [name.removesuffix("/AP") for name in scores if name.endswith("/AP") and "class_AP" not in name]
    columns = [name for name in _HEADLINE if any(f"{protocol}/{name}" in scores for protocol in protocols)]
    if protocols:
        print_table(["", *columns], ([row, *(scores.get(f"{row}/{name}") for name in columns)] for row in protocols))
    if "mask/active" in scores:
        print(f"The head computed {scores['mask/active']:.1%} of positions.")
