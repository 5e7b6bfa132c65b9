"""The files that `predict` writes."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from drone_ood.data.streams import Frame
from drone_ood.files import write_all
from drone_ood.reporting.annotated import MediaWriter, annotate
from drone_ood.structures import Detections

_END = b"\n]\n"


class PredictionWriter:
    """Streams COCO results into `path`, and pictures into `media`. The file is valid JSON after every frame."""

    def __init__(self, path: Path, media: MediaWriter | None, class_names: Sequence[str]) -> None:
        self.file, self.media, self.class_names, self.count = path.open("wb", buffering=0), media, class_names, 0
        write_all(self.file, b"[" + _END)

    def add(self, image_id: int, frame: Frame, pixels: np.ndarray, found: Detections, mask: np.ndarray | None) -> None:
        """Write one frame's results. Its picture is darkened where `mask` is false."""
        where: dict[str, Any] = {"image_id": image_id, "file_name": frame.name}
        where |= {"frame": frame.timing.number, "time": round(float(frame.timing.seconds), 4)} if frame.timing else {}
        rows = []
        for (x, y, right, bottom), score, label in zip(*(part.tolist() for part in found), strict=True):
            box = [round(value, 3) for value in (x, y, right - x, bottom - y)]
            row = {"category_id": label, "category": self.class_names[label], "bbox": box, "score": round(score, 6)}
            rows.append(",\n" + json.dumps(where | row))
        end = self.file.seek(-len(_END), os.SEEK_END)
        try:
            write_all(self.file, "".join(rows)[0 if self.count else 1 :].encode() + _END)
        except OSError:  # the disk is full, but the place of the former ending is still ours
            self.file.seek(end)
            self.file.truncate(end + write_all(self.file, _END))
            raise
        self.count += len(rows)
        if self.media:
            self.media.write(frame.name, annotate(pixels, found, self.class_names, mask), frame.timing)

    def close(self) -> None:
        """Finish the files."""
        self.file.close()
        if self.media:
            self.media.close()
