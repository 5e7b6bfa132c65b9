"""What was found in one image or frame."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

import cv2
import numpy as np

from drone_ood.data.frames import Frame
from drone_ood.imports import require
from drone_ood.reporting.annotated import annotate


@dataclass(frozen=True)
class Result:
    """One image's detections, best first."""

    boxes: np.ndarray
    """`[n, 4]`: left, top, right and bottom, in the image's own pixels."""
    scores: np.ndarray
    labels: np.ndarray
    """Positions in `classes`."""
    classes: tuple[str, ...] = field(repr=False)
    size: tuple[int, int]
    """The image's width and height."""
    source: Frame = field(repr=False)
    track_ids: np.ndarray | None = None
    camera: dict[str, Any] = field(default_factory=dict)
    """Where and when a photo was taken. That is the camera's position, and not an object's."""
    corners: np.ndarray | None = field(default=None, repr=False)
    """In a mosaic, `[n, 4, 2]`: the longitude and latitude of each box's corners."""
    mask: np.ndarray | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.scores)

    def __bool__(self) -> bool:
        """A result without boxes is still a result."""
        return True

    @property
    def names(self) -> list[str]:
        """Each box's class."""
        return [self.classes[label] for label in self.labels]

    @property
    def file_name(self) -> str:
        """The file's path below the source's folder, or a live source's host. Empty for an array."""
        return self.source.name

    @property
    def frame(self) -> int | None:
        """The frame's number in its video, from 0."""
        return self.source.timing.number if self.source.timing else None

    @property
    def time(self) -> float | None:
        """Seconds from the video's first frame."""
        return round(float(self.source.timing.seconds), 4) if self.source.timing else None

    @property
    def image(self) -> np.ndarray:
        """RGB pixels. Those of a large mosaic are an overview."""
        return self.source.read()

    def take(self, which: np.ndarray) -> "Result":
        """With only the boxes at the given positions, or where a mask is true."""
        parts = {name: getattr(self, name) for name in ("boxes", "scores", "labels", "track_ids", "corners")}
        return replace(self, **{name: part[which] for name, part in parts.items() if part is not None})

    def plot(self) -> np.ndarray:
        """An RGB copy of the image with the boxes, their classes, and their scores or track ids."""
        return cv2.cvtColor(self.plot_bgr(), cv2.COLOR_BGR2RGB)

    def plot_bgr(self) -> np.ndarray:
        """`plot` in OpenCV's order of colours."""
        scale = (pixels := self.image).shape[1] / self.size[0]
        notes = (
            [f"{score:.2f}" for score in self.scores] if self.track_ids is None else map("#{}".format, self.track_ids)
        )
        texts = [f"{name} {note}" if scale > 0.5 else "" for name, note in zip(self.names, notes, strict=True)]
        return annotate(pixels, self.boxes * scale, self.labels, texts, self.mask)

    def about(self) -> dict[str, Any]:
        """What each of `rows` says of the image."""
        facts: dict[str, Any] = {"file_name": self.file_name}
        facts |= {"frame": self.frame, "time": self.time} if self.source.timing else {}
        facts |= {"received": self.source.received.isoformat(timespec="milliseconds")} if self.source.received else {}
        return facts | {f"camera_{name}": value for name, value in self.camera.items()}

    def rows(self) -> list[dict[str, Any]]:
        """A mapping for each box, as in `predictions.json`."""
        about, rows = self.about(), []
        for at, (x, y, right, bottom) in enumerate(self.boxes.tolist()):
            label, box = int(self.labels[at]), [round(value, 3) for value in (x, y, right - x, bottom - y)]
            row = {
                "category_id": label,
                "category": self.classes[label],
                "bbox": box,
                "score": round(float(self.scores[at]), 6),
            }
            if self.track_ids is not None:
                row["track_id"] = int(self.track_ids[at])
            if self.corners is not None:
                row["longitude"], row["latitude"] = self.corners[at].mean(0).round(9).tolist()
            rows.append(about | row)
        return rows

    def to_json(self) -> str:
        """`rows` as text."""
        return json.dumps(self.rows())

    def to_supervision(self) -> Any:
        """A `supervision.Detections`."""
        require("supervision", "to_supervision")
        from supervision import Detections

        names: dict[str, Any] = {"class_name": np.array(self.names, str)}
        return Detections(self.boxes, None, self.scores, self.labels, self.track_ids, data=names)
