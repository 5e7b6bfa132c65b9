"""The base of the formats of result files."""

import logging
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from drone_ood.errors import InputError
from drone_ood.files import opened_zip, replacing, walk_files
from drone_ood.structures import Detections, Record

log = logging.getLogger(__name__)


def as_detections(rows: Any) -> Detections:
    """From rows of box, label and score."""
    table = torch.from_numpy(np.array(rows, np.float64).reshape(-1, 6))
    return Detections(table[:, :4], table[:, 5], table[:, 4].long())


def listed(detections: Detections) -> Iterator[tuple[list[float], float, int]]:
    """Each box with its score and label."""
    return zip(*(part.tolist() for part in detections), strict=True)


class ResultFormat:
    """Detections are keyed by position in `records`. Files call each class by its entry of `class_ids`."""

    suffix: str

    def __init__(self, records: Sequence[Record], class_ids: Sequence[int]) -> None:
        self.records, self.class_ids = records, class_ids

    def texts(self, found: Mapping[int, Detections]) -> Iterable[tuple[str, str]]:
        """The name and content of each file."""
        raise NotImplementedError

    def parse(self, files: Mapping[str, Path]) -> dict[int, Detections]:
        """Read files, given by their lower-case path below what they share, without the suffix."""
        raise NotImplementedError

    def write(self, folder: Path, found: Mapping[int, Detections]) -> None:
        """Write the files in `folder`, and in a zip archive beside it, which is what scoring servers take."""
        with replacing(folder.with_suffix(".zip")) as path, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, text in self.texts(found):
                if not (folder / name).resolve().is_relative_to(folder.resolve()):
                    raise InputError(f"The image name {name} leads out of {folder}.")
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_text(text, encoding="utf-8")
                archive.writestr(name, text, compresslevel=1)

    def read(self, path: Path) -> dict[int, Detections]:
        """Read a file, a folder of them or a zip archive."""
        if not path.exists():
            raise InputError(f"predictions={path} does not exist.")
        if path.is_file() and path.suffix.lower() == ".zip":
            return self._read_archive(path)
        files = [path] if path.is_file() else [Path(file) for file in walk_files(path, (self.suffix,))]
        if not files:
            raise InputError(f"predictions={path} holds no {self.suffix} result files.")
        depth = min(len(file.parts) for file in files) - 1
        if len({file.parts[:depth] for file in files}) > 1:
            depth = len(path.parts)
        return self.parse({"/".join(file.with_suffix("").parts[depth:]).lower(): file for file in files})

    def _read_archive(self, path: Path) -> dict[int, Detections]:
        with tempfile.TemporaryDirectory() as folder:
            try:
                with opened_zip(path) as archive:
                    archive.extractall(folder)
                return self.read(Path(folder))
            except InputError as error:
                raise InputError(str(error).replace(folder, str(path))) from error

    def positions(self) -> dict[str, int]:
        """Each record's position, by its lower-case name."""
        return {record.name.lower(): position for position, record in enumerate(self.records)}

    def only_file(self, files: Mapping[str, Path]) -> Path:
        """The file of a format that has just one."""
        first, *others = files.values()
        if others:
            raise InputError(f"{first} and {others[0]} could both be the results. Name one as predictions=FILE.")
        return first


def matching[T](items: Mapping[str, T], known: Mapping[str, Any], where: object) -> dict[str, T]:
    """The `items` whose key is `known`. Others are reported, and it is an error if there are only others."""
    strays = [key for key in items if key not in known]
    if strays and len(strays) == len(items):
        raise InputError(
            f"{where}: nothing is named after an image of this split, such as {strays[0]}. Check data.split."
        )
    if strays:
        log.warning(
            "The results for %d names that are not being scored are left out, such as %s.", len(strays), strays[0]
        )
    return {key: item for key, item in items.items() if key in known}
