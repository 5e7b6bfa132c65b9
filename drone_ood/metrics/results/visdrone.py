"""One `IMAGE.txt` an image, with rows of `left,top,width,height,score,category,-1,-1`."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from drone_ood.boxes import to_xyxy
from drone_ood.files import read_numbers
from drone_ood.metrics.results.base import ResultFormat, as_detections, listed, matching
from drone_ood.structures import Detections


class VisDroneResults(ResultFormat):
    suffix = ".txt"

    def texts(self, found: Mapping[int, Detections]) -> Iterable[tuple[str, str]]:
        for image, detections in found.items():
            rows = (
                f"{x:.5f},{y:.5f},{right - x:.5f},{bottom - y:.5f},{score:.9g},{label + 1},-1,-1\n"
                for (x, y, right, bottom), score, label in listed(detections)
            )
            yield f"{self.records[image].name}.txt", "".join(rows)

    def parse(self, files: Mapping[str, Path]) -> dict[int, Detections]:
        positions, found = self.positions(), {}
        for name, path in matching(files, positions, next(iter(files.values())).parent).items():
            table = read_numbers(path, 8)
            rows = table.values
            # Categories 0 and 11 are never matched, but they take up places under the toolkit's cap.
            table.refuse(~np.isin(rows[:, 5], range(12)), "the category must be 1 to 10")
            table.refuse(rows[:, 2:4].min(1) < 0, "the width or height is negative")
            found[positions[name]] = as_detections(np.column_stack([to_xyxy(rows[:, :4]), rows[:, 5] - 1, rows[:, 4]]))
        return found
