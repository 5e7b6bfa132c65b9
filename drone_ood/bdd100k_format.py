"""BDD100K's JSON, which its labels and its result files share.

Its `x2` and `y2` name the last pixel inside a box, so reading adds 1 to them and writing takes it off again.
"""

from pathlib import Path
from typing import Any

from msgspec import Struct

from drone_ood.errors import InputError

CLASSES = (
    "pedestrian",
    "rider",
    "car",
    "truck",
    "bus",
    "train",
    "motorcycle",
    "bicycle",
    "traffic light",
    "traffic sign",
)
_ALIASES = {"person": "pedestrian", "motor": "motorcycle", "bike": "bicycle", "van": "car", "caravan": "car"}
_DISTRACTORS = {"other person": "pedestrian", "other vehicle": "car", "trailer": "truck"}
_LABELS = {name: CLASSES.index(meant) for name, meant in ({c: c for c in CLASSES} | _ALIASES | _DISTRACTORS).items()}


class Box(Struct, gc=False):
    x1: float
    y1: float
    x2: float
    y2: float


class Flags(Struct, gc=False):
    crowd: bool | None = None
    ignored: bool | None = None


class Label(Struct, gc=False):
    category: str
    box2d: Box | None = None
    attributes: Flags | None = None
    score: float | None = None


class Moment(Struct, gc=False):
    objects: list[Label] | None = None


class Frame(Struct, gc=False):
    """The first release keeps objects in `frames`, and the later ones in `labels`."""

    name: str
    attributes: dict[str, Any] | None = None
    labels: list[Label] | None = None
    frames: list[Moment] | None = None

    @property
    def stem(self) -> str:
        """The image's name without its suffix."""
        return self.name[:-4] if self.name.lower().endswith((".jpg", ".png")) else self.name

    def rows(self, path: Path, scored: bool = False) -> list[tuple[float, ...]]:
        """Each box with its label, and then its score if `scored`, or else whether it is is_gt."""
        rows: list[tuple[float, ...]] = []
        for label in self.labels or (self.frames[0].objects if self.frames else None) or ():
            if (box := label.box2d) is None:  # a lane or a drivable area
                continue
            category, flags = label.category.strip().lower(), label.attributes
            if category not in _LABELS:
                raise InputError(f"{path}: {self.name} has the unknown category {label.category!r}.")
            if not -1e9 < box.x1 <= box.x2 + 1 < 1e9 or not -1e9 < box.y1 <= box.y2 + 1 < 1e9:
                raise InputError(f"{path}: {self.name} has a box whose corners are out of order or not finite: {box}.")
            last = (
                label.score if scored else not (category in _DISTRACTORS or (flags and (flags.crowd or flags.ignored)))
            )
            if last is None:
                raise InputError(f"{path}: {self.name} has a box without a score.")
            rows.append((box.x1, box.y1, box.x2 + 1, box.y2 + 1, _LABELS[category], last))
        return rows
