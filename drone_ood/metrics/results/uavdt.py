"""One `SEQUENCE.txt` a sequence, with rows of `frame,-1,left,top,width,height,score,class,-1`.

The toolkit reads only the first seven columns. Other tools leave the eighth at 1 or -1, which reads as a car.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from drone_ood.boxes import to_xyxy
from drone_ood.files import read_numbers
from drone_ood.metrics.results.base import ResultFormat, as_detections, listed, matching
from drone_ood.structures import Detections


class UAVDTResults(ResultFormat):
    suffix = ".txt"

    def texts(self, found: Mapping[int, Detections]) -> Iterable[tuple[str, str]]:
        rows: dict[str, list[str]] = defaultdict(list)
        for image in sorted(found):
            record = self.records[image]
            rows[record.name.split("/")[0]] += [
                f"{record.key},-1,{x:.5f},{y:.5f},{right - x:.5f},{bottom - y:.5f},{score:.9g},{label + 1},-1\n"
                for (x, y, right, bottom), score, label in listed(found[image])
            ]
        return ((f"{sequence}.txt", "".join(lines)) for sequence, lines in rows.items())

    def parse(self, files: Mapping[str, Path]) -> dict[int, Detections]:
        frames: dict[str, dict[int, int]] = defaultdict(dict)
        for position, record in enumerate(self.records):
            frames[record.name.split("/")[0].lower()][int(record.key)] = position
        found = {}
        for sequence, path in matching(files, frames, next(iter(files.values())).parent).items():
            table = read_numbers(path, 8, rewrite=lambda row: ",".join([*row.split(","), "1"][:8]))
            table.refuse(table.values[:, 4:6].min(1) < 0, "the width or height is negative")
            table.refuse(~np.isin(table.values[:, 7], (-1, 1, 2, 3)), "the class must be 1, 2 or 3")
            values = table.values[table.values[:, 0].argsort(kind="stable")]
            rows = np.column_stack([to_xyxy(values[:, 2:6]), np.abs(values[:, 7]) - 1, values[:, 6]])
            for frame, position in frames[sequence].items():
                found[position] = as_detections(rows[slice(*np.searchsorted(values[:, 0], [frame, frame + 1]))])
        return found
