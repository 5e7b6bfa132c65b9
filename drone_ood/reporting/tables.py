"""Tables for the terminal."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

_MOST_ROWS = 30
_HEADLINE = ("AP", "AP50", "AP75", "AP_small", "AP_medium", "AP_large")


def print_table(header: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> None:
    """Print rows that start with their name. None is an empty cell."""
    table = Table(*header, box=box.SIMPLE_HEAD, collapse_padding=len(header) > 7)
    table.columns[0].overflow = "fold"
    for column in table.columns[1:]:
        column.justify = "right"
    for row in rows:
        table.add_row(*(cell if isinstance(cell, str) else "" if cell is None else f"{cell:.2f}" for cell in row))
    Console(markup=False, highlight=False, emoji=False).print(table)


def print_classes(rows: Sequence[Mapping[str, Any]]) -> None:
    """The table by class, or its commonest classes if it is long."""
    shown = rows if len(rows) <= _MOST_ROWS else sorted(rows, key=lambda row: -row["objects"])[:_MOST_ROWS]
    if shown:
        formats = {"class": "", "objects": ",", "found": ",", "false_alarms": ",", "precision": ".1f", "recall": ".1f"}
        formats |= {"AP": ".1f", "threshold": ".2f"}
        cells = (
            [None if row[key] is None else format(row[key], form) for key, form in formats.items()] for row in shown
        )
        print_table([key.removesuffix("_alarms") for key in formats], cells)
    if len(rows) > len(shown):
        print(f"classes.json has {len(rows) - len(shown)} more classes.")


def print_scores(scores: Mapping[str, float]) -> None:
    """The headline scores of each protocol. The first one's repeat for each side of a shift, domain and corruption."""
    prefixes = [name.removesuffix("/AP") for name in scores if name.endswith("/AP") and "class_AP" not in name]
    protocols = [prefix for prefix in prefixes if "/" not in prefix]
    if not protocols:
        return
    parts = [prefix for prefix in prefixes if not prefix.startswith("corruption/") or prefix.count("/") == 2]
    rows = protocols + [prefix for prefix in parts if prefix.endswith(f"/{protocols[0]}")]
    columns = [name for name in _HEADLINE if any(f"{row}/{name}" in scores for row in protocols)]
    ratios = [name for name in ("active", "recall") if f"mask/{name}" in scores]

    def percentage(row: str, name: str) -> str | None:
        value = scores.get(f"{row.rpartition('/')[0]}/mask/{name}".lstrip("/"))
        return None if value is None else f"{value:.1%}"

    cells = (
        [row, *(scores.get(f"{row}/{name}") for name in columns), *(percentage(row, name) for name in ratios)]
        for row in rows
    )
    print_table(["", *(name.replace("AP_", "") for name in columns), *ratios], cells)
