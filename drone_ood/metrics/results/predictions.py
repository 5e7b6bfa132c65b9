"""The `predictions.json` that `predict` writes, which names images and classes rather than numbering them."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from drone_ood.data.locate import locate
from drone_ood.data.source import match_classes
from drone_ood.errors import InputError
from drone_ood.files import read_json
from drone_ood.metrics.results.base import as_detections
from drone_ood.structures import Detections, Record

log = logging.getLogger(__name__)

FILE_NAME = "predictions.json"


class _Row(Struct, gc=False):
    file_name: str
    category: str
    bbox: tuple[float, float, float, float]
    score: float


def own_predictions(path: Path) -> Path | None:
    """The file of this format that `path` is or holds, if any."""
    file = path / FILE_NAME if path.is_dir() else path
    if file.suffix.lower() != ".json" or not file.is_file():
        return None
    with file.open("rb") as content:
        start = content.read(4096)
    return file if (b'"file_name"' in start and b'"category"' in start) or start.split() == [b"[", b"]"] else None


def read_predictions(path: Path, records: Sequence[Record], class_names: Sequence[str]) -> dict[int, Detections]:
    """Detections by position in `records`. Rows for other images and classes are left out and counted."""
    rows, found = read_json(path, list[_Row]), defaultdict(list)
    names, categories = sorted({row.file_name for row in rows}), sorted({row.category for row in rows})
    files = {str(r.image) if isinstance(r.image, Path) else f"{r.name}.png": at for at, r in enumerate(records)}
    positions: dict[str, int] = {}
    for name, matches in zip(names, locate(names, list(files), path), strict=True):
        if len(matches) > 1:
            raise InputError(f"{path}: {name} could be {matches[0]} or {matches[1]}. Predict on their common folder.")
        positions |= {name: files[matches[0]]} if matches else {}
    labels = {categories[at]: label for at, label in match_classes(categories, class_names).items()}
    if rows and not (positions and labels):
        raise InputError(f"{path}: none of its {'classes' if positions else 'images'} is among those being scored.")
    for row in rows:
        if row.file_name in positions and row.category in labels:
            x, y, width, height = row.bbox
            found[positions[row.file_name]].append((x, y, x + width, y + height, labels[row.category], row.score))
    if left := len(rows) - sum(map(len, found.values())):
        log.warning("%d detections are of images or classes that are not being scored, and are left out.", left)
    return {at: as_detections(own) for at, own in found.items()}
