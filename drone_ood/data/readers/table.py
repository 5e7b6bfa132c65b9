"""A CSV file with a row for each box, beside its images."""

import csv
import io
import logging
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from drone_ood.data.images import IMAGE_SUFFIXES, image_size
from drone_ood.data.index import Index, IndexBuilder
from drone_ood.data.locate import locate
from drone_ood.data.problems import Problems
from drone_ood.data.source import Source, class_name, existing_root, listed_names, match_classes, split_named_in
from drone_ood.errors import InputError, choose
from drone_ood.files import read_text, walk_files

log = logging.getLogger(__name__)

_COLUMNS = "file_name", "category", "left", "top", "right", "bottom"
_LAYOUT = f"Expected a CSV file with the columns {', '.join(_COLUMNS)}."
_TITLE_ROWS = 20


class CsvTable(Source):
    """Classes are those of a `classes.txt` beside the file, and then any others that its rows name."""

    def __init__(self, root: str | Path | None) -> None:
        given = existing_root(root, _LAYOUT)
        self.files: dict[str, Path] = {}
        self._rows: dict[str, list[tuple[int, list[str]]]] = {}
        for path in [given] if given.is_file() else map(Path, walk_files(given, (".csv",))):
            if rows := list(_read_rows(path)):
                split = split_named_in(path.stem) or "train"
                if self.files.setdefault(split, path) != path:
                    raise InputError(f"{self.files[split]} and {path} could both be the {split} split. Keep one.")
                self._rows[split] = rows
        self.splits = tuple(split for split in ("train", "val", "test") if split in self.files)
        if not self.splits:
            raise InputError(f"data.root={root} has no table of boxes. {_LAYOUT}")
        listed = self.files[self.splits[0]].with_name("classes.txt")
        names = listed_names(listed) if listed.is_file() else []
        used = sorted({class_name(cells[1]) for rows in self._rows.values() for _, cells in rows} - {""})
        for name in used:
            if not match_classes([name], names):
                if listed.is_file():
                    log.warning("%s lacks the category %r, which becomes a new class.", listed, name)
                names.append(name)
        if not names or len(set(names)) < len(names):
            raise InputError(f"data.root={root}: there must be classes, each with a name of its own.")
        self.class_names, self._labels = tuple(names), {used[at]: to for at, to in match_classes(used, names).items()}

    def index(self, split: str, problems: Problems) -> Index:
        path = choose(self.files, split, "data.split")
        boxes: dict[str, list[list[float]]] = defaultdict(list)
        for line, (file_name, category, *sides) in self._rows[split]:
            own = boxes[file_name]
            if category or any(sides):
                with problems.guard():
                    own.append(
                        [
                            *_box(sides, category and file_name, f"{path}, line {line}"),
                            self._labels[class_name(category)],
                            1,
                        ]
                    )
        boxes.pop("", None)
        by_file: dict[str, tuple[str, str, list[list[float]]]] = {}
        for name, files in zip(boxes, locate(list(boxes), walk_files(path.parent, IMAGE_SUFFIXES), path), strict=True):
            with problems.guard():
                if len(files) > 1:
                    raise InputError(f"{path}: {name} could be {files[0]} or {files[1]}.")
                by_file.setdefault("".join(files) or name, (name, "".join(files), []))[2].extend(boxes[name])
        builder = IndexBuilder()
        for name, file, rows in by_file.values():
            with problems.guard():
                size = image_size(Path(file)) if file else (0, 0)
                builder.add(os.path.splitext(name.replace("\\", "/"))[0], file, size, rows)
        return builder.finish()


def _box(sides: list[str], is_named: object, where: str) -> list[float]:
    try:
        left, top, right, bottom = box = [float(side) for side in sides]
    except ValueError:
        raise InputError(
            f"{where}: left, top, right and bottom must be numbers, without thousands separators."
        ) from None
    if not is_named:
        raise InputError(f"{where}: the box has no file_name or no category.")
    if not (left <= right and top <= bottom and math.hypot(*box) < 1e9):
        raise InputError(f"{where}: the box has a negative or infinite size.")
    return box


def _read_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each row under the header, with its line. The header is the first line that names most of the columns."""
    lines = read_text(path).split("\n")
    named = (set(re.findall(r"\w+", line.lower())) & set(_COLUMNS) for line in lines[:_TITLE_ROWS])
    if (before := next((at for at, names in enumerate(named) if len(names) > len(_COLUMNS) / 2), None)) is None:
        return
    delimiter = max(",;\t", key=lines[before].count)
    rows = csv.reader(io.StringIO("\n".join(lines[before:])), delimiter=delimiter, strict=True)
    try:
        names = [name.strip().lower() for name in next(rows)]
        if missing := [name for name in _COLUMNS if name not in names]:
            raise InputError(f"{path}, line {before + 1}: the header has no column {missing[0]}.")
        for row in rows:
            if any(row[len(names) :]):
                raise InputError(f"{path}, line {before + rows.line_num}: there are more cells than the header has.")
            cells = [(row + [""] * len(names))[names.index(name)].strip() for name in _COLUMNS]
            if any(cells):  # an apostrophe kept a spreadsheet from taking the text for a formula
                texts = [re.sub(r"^'(?=[=+@-])", "", cell) for cell in cells[:2]]
                yield (
                    before + rows.line_num,
                    texts + [x if delimiter == "," else x.replace(",", ".") for x in cells[2:]],
                )
    except csv.Error as error:
        raise InputError(f"{path}, line {before + rows.line_num}: is not valid CSV: {error}.") from error
