"""A split of a dataset, held in a few arrays.

Arrays load from a cache at once, and unlike Python objects they are not copied page by page into each loader worker.
"""

import hashlib
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from drone_ood.data.download import cache_folder
from drone_ood.data.problems import Problems
from drone_ood.files import replacing
from drone_ood.settings import Decoding
from drone_ood.structures import Record

UNDEFINED = "undefined"
"""The value of an attribute that an image does not have."""

_ATTRIBUTE = "attribute "
_CACHE_VERSION = 2


def domain_name(text: object) -> str:
    """The one spelling of a domain: `Dawn/Dusk` is `dawn_dusk`."""
    return "_".join(str(text).lower().replace("/", " ").split()) or UNDEFINED


@dataclass(frozen=True, eq=False)
class Index(Sequence[Record]):
    """`columns` have a row for each image, and its `span` is its part of `boxes`, `labels` and `is_gt`."""

    columns: dict[str, np.ndarray]
    boxes: np.ndarray
    labels: np.ndarray
    is_gt: np.ndarray
    """False for ignored regions."""
    decoding: Decoding = field(default_factory=Decoding)

    def __len__(self) -> int:
        return len(self.columns["name"])

    def __iter__(self) -> Iterator[Record]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return self.take(np.arange(len(self))[at])
        columns, own = self.columns, slice(*self.columns["span"][at])
        boxes, labels, is_gt, image = self.boxes[own], self.labels[own], self.is_gt[own], columns["image"][at]
        width, height = columns["size"][at].tolist()
        parts = boxes[is_gt], labels[is_gt], boxes[~is_gt], labels[~is_gt]
        names = str(columns["domain"][at]), str(columns["key"][at]), self.decoding
        return Record(
            str(columns["name"][at]), Path(image) if isinstance(image, str) else image, (width, height), *parts, *names
        )

    @property
    def attributes(self) -> dict[str, np.ndarray]:
        """Each attribute's value for each image."""
        return {
            key.removeprefix(_ATTRIBUTE): values for key, values in self.columns.items() if key.startswith(_ATTRIBUTE)
        }

    def take(self, which: np.ndarray) -> "Index":
        """The images at the given positions, or where a mask is true."""
        return replace(self, columns={key: values[which] for key, values in self.columns.items()})

    def with_column(self, key: str, values: Sequence[Any] | np.ndarray) -> "Index":
        """A copy with one column replaced."""
        return replace(self, columns=self.columns | {key: np.asarray(values)})

    def with_attribute(self, name: str, values: Sequence[str]) -> "Index":
        """A copy with one more attribute."""
        return self.with_column(_ATTRIBUTE + name, values)

    def object_count(self) -> int:
        """The boxes that are not ignored."""
        before = np.concatenate([[0], self.is_gt.cumsum()])[self.columns["span"]]
        return int((before[:, 1] - before[:, 0]).sum())

    def without_flat_boxes(self, problems: Problems) -> "Index":
        """Drop boxes with no width or height. The index must not have been subset yet."""
        solid = (self.boxes[:, 2:] > self.boxes[:, :2]).all(1)
        images = np.searchsorted(self.columns["span"][:, 1], np.flatnonzero(~solid), "right")
        problems.note("dropped a box with no width or height", self.columns["name"][images])
        spans = np.concatenate([[0], solid.cumsum()])[self.columns["span"]]
        return Index(self.columns | {"span": spans}, self.boxes[solid], self.labels[solid], self.is_gt[solid])


class IndexBuilder:
    """Collects images one at a time."""

    def __init__(self) -> None:
        self._images: list[tuple[Any, ...]] = []
        self._attributes: list[Mapping[str, object]] = []
        self._rows = [np.zeros((0, 6))]

    def add(
        self,
        name: str,
        image: Path | str | np.ndarray,
        size: tuple[int, int],
        rows: Any,
        group: str = "",
        attributes: Mapping[str, object] | None = None,
        key: object = "",
    ) -> None:
        """`rows` hold a box, its label, and whether it is ground truth. `image` is "" if its file is missing.

        Images of one `group`, such as a flight, are never parted when a split is made. Without one, it is guessed.
        """
        self._images.append((name, str(image) if isinstance(image, Path) else image, size, group, str(key)))
        self._attributes.append(attributes or {})
        self._rows.append(np.reshape(rows, (-1, 6)))

    def finish(self) -> Index:
        """Everything added so far."""
        names, images, sizes, groups, keys = zip(*self._images, strict=True) if self._images else [()] * 5
        in_memory = any(isinstance(image, np.ndarray) for image in images)
        ends = np.cumsum([len(rows) for rows in self._rows])
        columns = {
            "name": np.array(names, str),
            "image": np.fromiter(images, object) if in_memory else np.array(images, str),
            "size": np.array(sizes, int).reshape(-1, 2),
            "span": np.column_stack([ends[:-1], ends[1:]]),
            "group": np.array(groups, str),
            "key": np.array(keys, str),
            "domain": np.full(len(names), ""),
        }
        for name in dict.fromkeys(name for attributes in self._attributes for name in attributes):
            columns[_ATTRIBUTE + name] = np.array([domain_name(each.get(name) or "") for each in self._attributes])
        rows = np.concatenate(self._rows)
        return Index(columns, rows[:, :4].copy(), rows[:, 4].astype(np.int64), rows[:, 5] > 0)


def cached(files: Iterable[Path | str], variant: object, build: Callable[[], Index], problems: Problems) -> Index:
    """`build()`, kept in the cache until one of `files` changes. `variant` is whatever else it depends on."""
    if problems.collected:
        return build()
    stats = [(str(file), os.stat(file)) for file in files]
    place, state = (
        hashlib.sha256(repr(key).encode()).hexdigest()[:24]
        for key in (
            stats[0][0],
            (_CACHE_VERSION, variant, [(f, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for f, s in stats]),
        )
    )
    path = cache_folder() / "indexes" / f"{place}-{state}.npz"
    with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(path) as stored:
        arrays = dict(stored)
        parts = [arrays.pop(name) for name in ("boxes", "labels", "is_gt")]
        return Index(arrays, *parts)
    index = build()
    with suppress(OSError):  # a cache that cannot be written only costs time
        for outdated in path.parent.glob(f"{place}-*.npz"):
            outdated.unlink()
        with replacing(path) as partial, partial.open("wb") as file:
            np.savez(
                file, allow_pickle=False, boxes=index.boxes, labels=index.labels, is_gt=index.is_gt, **index.columns
            )
    return index
