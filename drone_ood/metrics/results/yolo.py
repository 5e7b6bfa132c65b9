"""One `IMAGE.txt` an image, with rows of `class x y width height score`, as Ultralytics saves them."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torchvision.ops import box_convert

from drone_ood.metrics.results.base import ResultFormat, as_detections, listed, matching
from drone_ood.structures import Detections
from drone_ood.yolo_format import read_rows


class YoloResults(ResultFormat):
    suffix = ".txt"

    def texts(self, found: Mapping[int, Detections]) -> Iterable[tuple[str, str]]:
        for image, detections in found.items():
            record = self.records[image]
            boxes = box_convert(detections.boxes.double(), "xyxy", "cxcywh") / torch.tensor(record.size).repeat(2)
            rows = (
                f"{label} {x:.9f} {y:.9f} {width:.9f} {height:.9f} {score:.9g}\n"
                for (x, y, width, height), score, label in listed(detections._replace(boxes=boxes))
            )
            yield f"{record.name}.txt", "".join(rows)

    def parse(self, files: Mapping[str, Path]) -> dict[int, Detections]:
        positions = self.positions()
        if len(folders := {name.rpartition("/")[0] for name in positions}) == 1:  # the split lies in one subfolder
            positions |= {name.removeprefix(f"{min(folders)}/"): at for name, at in positions.items()}
        return {
            positions[name]: as_detections(
                read_rows(path, self.records[positions[name]].size, len(self.class_ids), True)
            )
            for name, path in matching(files, positions, next(iter(files.values())).parent).items()
        }
