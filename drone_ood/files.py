"""Reading users' files with errors that say where, and writing files so that a crash leaves the old one whole."""

import codecs
import gzip
import json
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from drone_ood.errors import InputError

_LARGEST_YAML = 2**20

Line = tuple[int, str]


def read_text(path: Path) -> str:
    """UTF-8 text, with or without a byte-order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: is not UTF-8. Save it in that, not UTF-16 or Windows-1252.") from error


def read_yaml(path: Path, loader: Any = yaml.SafeLoader) -> Any:
    """Plain YAML. Aliases can multiply a small file without end, so only a few are taken."""
    try:
        if path.stat().st_size > _LARGEST_YAML:
            raise InputError(f"{path}: is past the limit of 1 MiB for YAML.")
        text = read_text(path)
        if sum(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text)) > 8:
            raise InputError(f"{path}: is past the limit of 8 YAML aliases.")
        return yaml.load(text, loader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        raise InputError(f"{where}: is not valid YAML: {getattr(error, 'problem', error)}.") from error


def unpacking_limit(path: Path) -> int:
    """The most bytes that a compressed file may hold. Real labels, results and weights shrink far less."""
    return min(100 * path.stat().st_size + 2**20, 2**32)


@contextmanager
def opened_zip(path: Path) -> Iterator[zipfile.ZipFile]:
    """A zip archive within `unpacking_limit`. Damage that shows while it is read is an `InputError` too."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size + 512 for member in archive.infolist()) > unpacking_limit(path):
                raise InputError(f"{path} unpacks to more than the limit of 100 times its size, or 4 GiB.")
            if any(member.flag_bits & 1 for member in archive.infolist()):
                raise InputError(f"{path} is encrypted. Unpack it first.")
            yield archive
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, NotImplementedError) as error:
        raise InputError(f"{path} is not a whole zip archive: it is damaged.") from error


def with_commas(text: str) -> str:
    """A table that a spreadsheet saved with semicolons or tabs. Only text without any comma is safe to change."""
    return text if "," in text else text.replace(";" if ";" in text else "\t", ",")


def read_json[T](path: Path, schema: type[T]) -> T:
    """Decode and check JSON, which may be gzipped. Keys that `schema` does not name cost neither time nor memory."""
    import msgspec

    try:
        is_packed = path.suffix.lower() == ".gz"
        with gzip.open(path) if is_packed else path.open("rb") as file:
            content = file.read(unpacking_limit(path) if is_packed else -1)
            if file.read(1):
                raise InputError(f"{path} unpacks to more than the limit of 100 times its size, or 4 GiB.")
        start = len(codecs.BOM_UTF8) if content.startswith(codecs.BOM_UTF8) else 0
        return msgspec.json.decode(memoryview(content)[start:], type=schema, strict=False)
    except (OSError, EOFError, zlib.error, UnicodeError, RecursionError) as error:
        raise InputError(f"{path}: cannot be read: {error}.") from error
    except msgspec.DecodeError as error:
        offset = re.search(r"\(byte (\d+)\)", str(error))
        line = content.count(b"\n", 0, int(offset[1])) + 1 if offset else None
        raise InputError(f"{path}{f', line {line}' if line else ''}: {error}.") from error


@dataclass(frozen=True)
class NumberTable:
    """The rows of a text file, with the line that each came from."""

    path: Path
    values: np.ndarray
    lines: list[Line]

    def refuse(self, wrong: np.ndarray, cause: str) -> None:
        """Fail at the rows where `wrong` is true."""
        if wrong.any():
            raise InputError(*(_bad_row(self.path, self.lines[row], cause) for row in np.flatnonzero(wrong)))


def read_numbers(
    path: Path, columns: int, delimiter: str | None = ",", rewrite: Callable[[str], str] = str
) -> NumberTable:
    """Read rows of `columns` numbers, each passed through `rewrite`. A `delimiter` of None is any white space.

    Blank lines, trailing commas and a title row are skipped.
    """
    text = with_commas(read_text(path)) if delimiter else read_text(path)
    lines = [(at, row) for at, line in enumerate(text.split("\n"), 1) if (row := line.strip(" \t,"))]
    if lines and _is_title(lines[0][1].split(delimiter)):
        del lines[0]

    def parse(rows: list[Line]) -> np.ndarray:
        texts = [rewrite(row) for _, row in rows]
        values = np.loadtxt(texts, delimiter=delimiter, comments=None, quotechar='"', ndmin=2) if rows else np.zeros(0)
        return values.reshape(len(rows), columns)

    try:
        table = NumberTable(path, parse(lines), lines)
    except ValueError:
        problems = []
        for line in lines:
            try:
                parse([line])
            except ValueError:
                found, kind = len(_rewritten(rewrite, line[1]).split(delimiter)), "comma" if delimiter else "space"
                count = f"expected {columns} {kind}-separated numbers, found {found}"
                problems.append(_bad_row(path, line, "a value is not a number" if found == columns else count))
        raise InputError(*problems, *([] if problems else [f"{path}: is not a table of numbers."])) from None
    table.refuse(~(np.abs(table.values) < 1e9).all(1), "a value is not finite, or is far too large")
    return table


def _rewritten(rewrite: Callable[[str], str], row: str) -> str:
    try:
        return rewrite(row)
    except ValueError:
        return row


def _is_title(cells: list[str]) -> bool:
    text, words = "".join(cells), (cell for cell in cells if cell.strip(" +-").lower() not in ("nan", "inf"))
    return text.isprintable() and sum(any(map(str.isalpha, w)) for w in words) == len(cells)


def _bad_row(path: Path, line: Line, cause: str) -> str:
    return f"{path}, line {line[0]}: {cause}: {line[1][:80]!r}"


def is_visible(name: str) -> bool:
    """False for hidden files and for what archivers leave behind, such as `__MACOSX`."""
    return not name.startswith((".", "__"))


def natural_order(name: str) -> list[Any]:
    """A key that sorts `frame2` before `frame10`."""
    return [(int(part), part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", name))]


def walk_files(root: Path | str, suffixes: tuple[str, ...]) -> list[str]:
    """The visible files under `root` that end in one of `suffixes`, in any letter case. Links are followed once."""
    found, seen = [], set()
    for folder, children, names in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(filter(is_visible, children))
        found += [
            f"{folder}{os.sep}{name}" for name in sorted(names) if name.lower().endswith(suffixes) and name[0] != "."
        ]
    return found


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
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a path to write, which becomes `path` only once it is complete, and if `durable`, on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        if durable:
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_all(file: Any, content: bytes) -> int:
    """Write to an unbuffered file, which may take only a part at a time."""
    rest = memoryview(content)
    while rest:
        rest = rest[file.write(rest) :]
    return len(content)


def write_json(path: Path, content: Mapping[str, Any] | list[Any]) -> None:
    """Write readable JSON, atomically."""
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
