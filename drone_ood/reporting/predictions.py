"""The files that `predict` writes."""

import json
from collections.abc import Sequence
from typing import Any, TextIO

import numpy as np

from drone_ood.data.streams import Frame
from drone_ood.reporting.annotated import MediaWriter, annotate
from drone_ood.structures import Detections


class PredictionWriter:
    """Streams COCO results into `file`, and pictures with the boxes from `shown_score` up into `media`."""

    def __init__(self, file: TextIO, media: MediaWriter | None, class_names: Sequence[str], shown_score: float) -> None:
        self.file, self.media, self.class_names, self.shown_score, self.count = file, media, class_names, shown_score, 0
        file.write("[")

    def add(self, image_id: int, frame: Frame, pixels: np.ndarray, found: Detections, mask: np.ndarray | None) -> None:
        """Write one frame's results. Its picture is darkened where `mask` is false."""
        where: dict[str, Any] = {"image_id": image_id, "file_name": frame.name}
        where |= {} if frame.number is None else {"frame": frame.number}
        for (x, y, right, bottom), score, label in zip(*(part.tolist() for part in found), strict=True):
            box = [round(value, 3) for value in (x, y, right - x, bottom - y)]
            row = {"category_id": label, "category": self.class_names[label], "bbox": box, "score": round(score, 6)}
            self.file.write(("," if self.count else "") + "\n" + json.dumps(where | row))
            self.count += 1
        if self.media:
            canvas = annotate(pixels, found, self.class_names, self.shown_score, mask)
            self.media.write(frame.name, canvas, None if frame.number is None else frame.rate)

    def close(self) -> None:
        """Finish the files."""
        self.file.write("\n]\n")
        if self.media:
            self.media.close()
