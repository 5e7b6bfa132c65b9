"""The files in which `predict` gives its answers. Each is whole after every frame."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from drone_ood.files import replacing, write_all
from drone_ood.reporting.annotated import MediaWriter
from drone_ood.reporting.result import Result


class Writer(Protocol):
    """Takes results in the order of their frames."""

    def add(self, image_id: int, result: Result) -> None:
        """Write one frame's results."""

    def close(self) -> None:
        """Finish the files."""


class _JsonList:
    """A JSON file that ends in a growing list."""

    def __init__(self, path: Path, start: str = "[", end: str = "]") -> None:
        self.file, self.end, self.is_empty = path.open("wb", buffering=0), f"\n{end}\n".encode(), True
        write_all(self.file, start.encode() + self.end)

    def extend(self, rows: Iterable[dict[str, Any]]) -> None:
        text = "".join(",\n" + json.dumps(row) for row in rows)[self.is_empty :]
        place = self.file.seek(-len(self.end), os.SEEK_END)
        try:
            write_all(self.file, text.encode() + self.end)
        except OSError:  # the disk is full, but the place of the former ending is still ours
            self.file.seek(place)
            self.file.truncate(place + write_all(self.file, self.end))
            raise
        self.is_empty &= not text

    def close(self) -> None:
        """Finish the file."""
        self.file.close()


class JsonWriter(_JsonList):
    """COCO results, which also name each file and class."""

    def add(self, image_id: int, result: Result) -> None:
        self.extend({"image_id": image_id} | row for row in result.rows())


class GeoJsonWriter:
    """RFC 7946: a polygon for each object of a mosaic, and with `cameras`, a point for where each photo was taken.

    The file is made when there is something with a place.
    """

    def __init__(self, path: Path, cameras: bool) -> None:
        self.path, self.cameras = path, cameras
        self.features: _JsonList | None = None

    def add(self, image_id: int, result: Result) -> None:
        if result.corners is not None:
            shapes = [
                ("Polygon", [_ring(corners)], row) for corners, row in zip(result.corners, result.rows(), strict=True)
            ]
        elif self.cameras and "latitude" in result.camera:
            counts = {f"count_{name}": count for name, count in Counter(result.names).items()}
            place = [result.camera["longitude"], result.camera["latitude"]]
            shapes = [("Point", place, {"position_of": "camera"} | result.about() | {"objects": len(result)} | counts)]
        else:
            return
        self.features = self.features or _JsonList(self.path, '{"type": "FeatureCollection", "features": [', "]}")
        self.features.extend(
            {"type": "Feature", "geometry": {"type": kind, "coordinates": points}, "properties": _flat(properties)}
            for kind, points, properties in shapes
        )

    def close(self) -> None:
        if self.features:
            self.features.close()


def _ring(corners: np.ndarray) -> list[Any]:
    """Closed and anticlockwise."""
    (x, y), (next_x, next_y) = corners[1:3] - corners[:2]
    return list(corners[[0, 1, 2, 3, 0] if x * next_y > y * next_x else [0, 3, 2, 1, 0]].round(9).tolist())


def _flat(properties: dict[str, Any]) -> dict[str, Any]:
    """Without the box in pixels, whose name means something else in GeoJSON."""
    return {name: value for name, value in properties.items() if name != "bbox"}


class CountWriter:
    """Distinct objects by class. Without tracks, a video's boxes say nothing of that, and there is no file."""

    def __init__(self, path: Path, class_names: Sequence[str]) -> None:
        self.path, self.last_id = path, 0
        self.counts: dict[str, int] | None = dict.fromkeys(class_names, 0)

    def add(self, image_id: int, result: Result) -> None:
        if result.track_ids is None and result.frame is not None and self.counts is not None:
            self.counts = None
            self.path.unlink(missing_ok=True)
        if self.counts is None:
            return
        if result.track_ids is not None:  # which are given out in rising order
            is_new, self.last_id = result.track_ids > self.last_id, result.track_ids.max(initial=self.last_id)
            result = result.take(is_new)
        for name in result.names:
            self.counts[name] += 1
        if len(result) or not self.path.exists():
            with replacing(self.path, durable=False) as partial:
                partial.write_text(json.dumps(self.counts, indent=2) + "\n", encoding="utf-8")

    def close(self) -> None:
        """The file is up to date."""


class PictureWriter(MediaWriter):
    """Annotated pictures and videos."""

    def add(self, image_id: int, result: Result) -> None:
        self.write(result.file_name, result.plot_bgr(), result.source.timing)
