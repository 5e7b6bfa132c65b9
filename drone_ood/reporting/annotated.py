"""Annotated pictures and videos, drawn fast enough to keep up with a detector."""

import colorsys
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from drone_ood.errors import InputError
from drone_ood.structures import Detections

SHOWN_SCORE = 0.3


def annotate(
    pixels: np.ndarray,
    detections: Detections,
    class_names: Sequence[str],
    min_score: float,
    mask: np.ndarray | None = None,
) -> np.ndarray:
    """A BGR copy of RGB `pixels` with boxes and names. Where the `mask`, of any size, is false, it is darkened."""
    canvas = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    if mask is not None:
        skipped = cv2.resize((~mask).astype(np.uint8), canvas.shape[1::-1], interpolation=cv2.INTER_NEAREST)
        cv2.copyTo(cv2.convertScaleAbs(canvas, alpha=0.5), skipped, canvas)
    weight = max(1, round(max(canvas.shape) / 1200))
    for box, score, label in list(zip(*(part.tolist() for part in detections), strict=True))[::-1]:
        if score >= min_score:
            left, top, right, bottom = map(round, box)
            colour = [255 * part for part in colorsys.hsv_to_rgb(label * 0.618 % 1, 0.75, 1)]
            cv2.rectangle(canvas, (left, top), (right, bottom), colour, weight)
            place, text = (left, max(top - 3, 9 * weight)), f"{class_names[label]} {score:.2f}"
            cv2.putText(canvas, text, place, cv2.FONT_HERSHEY_SIMPLEX, 0.35 * weight, colour, weight, cv2.LINE_AA)
    return canvas


class MediaWriter:
    """Writes frames under `folder`. A file keeps its whole name, so that `a.png` and `a.jpg` stay apart."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._video: tuple[str, cv2.VideoWriter] | None = None

    def write(self, name: str, canvas: np.ndarray, rate: float | None) -> None:
        """Add a BGR picture, or with a `rate`, the next frame of a video."""
        suffix = ".jpg" if rate is None else ".mp4"
        path = self.folder / (name if name.endswith(suffix) else name + suffix)
        path.parent.mkdir(parents=True, exist_ok=True)
        if rate is None:
            path.write_bytes(cv2.imencode(".jpg", canvas, [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes())
            return
        if self._video is None or self._video[0] != name:
            self.close()
            self._video = name, cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), rate, canvas.shape[1::-1])
            if not self._video[1].isOpened():
                raise InputError(f"{path} cannot be written as a video.")
        self._video[1].write(canvas)

    def close(self) -> None:
        """Finish the open video."""
        if self._video:
            self._video[1].release()
        self._video = None
