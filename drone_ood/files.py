"""Reading files of comma-separated numbers, and writing files so that a crash leaves the old one whole."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from drone_ood.errors import InputError


@dataclass(frozen=True)
class NumberTable:
    """The rows of a text file, with the line that each came from."""

    path: Path
    values: np.ndarray
    lines: list[tuple[int, str]]

    def refuse(self, wrong: np.ndarray, cause: str) -> None:
        """Fail at the first row where `wrong` is true."""
        if wrong.any():
            raise _bad_row(self.path, self.lines[int(wrong.argmax())], cause)


def read_numbers(path: Path, columns: int) -> NumberTable:
    """Read rows of `columns` numbers. Blank lines, trailing commas and a title row are skipped."""
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from error
    lines = [(number, row) for number, line in enumerate(text.split("\n"), 1) if (row := line.strip(" \t,"))]
    if lines and _is_title(lines[0][1]):
        del lines[0]
    try:
        values = _parse([row for _, row in lines], columns)
    except ValueError:
        raise _first_bad_row(path, lines, columns) from None
    table = NumberTable(path, values, lines)
    table.refuse(~(np.abs(values) < 1e9).all(1), "a value is not finite, or is far too large")
    return table


def _is_title(row: str) -> bool:
    words = (any(map(str.isalpha, cell)) and cell.strip(" +-").lower() not in ("nan", "inf") for cell in row.split(","))
    return row.isprintable() and "\ufffd" not in row and all(words)


def _parse(rows: list[str], columns: int) -> np.ndarray:
    if not rows:
        return np.zeros((0, columns))
    return np.loadtxt(rows, delimiter=",", comments=None, quotechar='"', ndmin=2).reshape(len(rows), columns)


def _first_bad_row(path: Path, lines: list[tuple[int, str]], columns: int) -> InputError:
    for line in lines:
        fields = line[1].count(",") + 1
        if fields != columns:
            return _bad_row(path, line, f"expected {columns} comma-separated numbers, found {fields}")
        try:
            _parse([line[1]], columns)
        except ValueError:
            return _bad_row(path, line, "a value is not a number")
    return InputError(f"{path}: is not a table of {columns} comma-separated numbers.")


def _bad_row(path: Path, line: tuple[int, str], cause: str) -> InputError:
    return InputError(f"{path}, line {line[0]}: {cause}: {line[1][:80]!r}")


def files_by_stem(folder: Path, suffixes: tuple[str, ...]) -> dict[str, Path]:
    """The visible files in `folder` with one of `suffixes`, by lower-case stem and in that order."""
    found: dict[str, Path] = {}
    for name in sorted(os.listdir(folder), key=str.lower):
        stem, suffix = os.path.splitext(name.lower())
        if suffix in suffixes and not name.startswith("."):
            if stem in found:
                raise InputError(f"{folder}: {found[stem].name} and {name} have the same name. Remove one.")
            found[stem] = folder / name
    return found


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write, which becomes `path` only once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write readable JSON, atomically."""
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
