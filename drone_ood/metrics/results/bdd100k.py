"""One `det.json`: a list of frames, each with its `name` and scored `labels`."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from drone_ood.bdd100k_format import CLASSES, Frame
from drone_ood.files import read_json
from drone_ood.metrics.results.base import ResultFormat, as_detections, listed, matching
from drone_ood.structures import Detections


class BDD100KResults(ResultFormat):
    suffix = ".json"

    def texts(self, found: Mapping[int, Detections]) -> Iterable[tuple[str, str]]:
        frames = [
            {
                "name": f"{self.records[image].name}.jpg",
                "labels": [
                    {
                        "id": str(at),
                        "category": CLASSES[label],
                        "score": score,
                        "box2d": {"x1": x, "y1": y, "x2": right - 1, "y2": bottom - 1},
                    }
                    for at, ((x, y, right, bottom), score, label) in enumerate(listed(detections))
                ],
            }
            for image, detections in found.items()
        ]
        return [("det.json", json.dumps(frames))]

    def parse(self, files: Mapping[str, Path]) -> dict[int, Detections]:
        path, positions = self.only_file(files), self.positions()
        frames: dict[str, list[Frame]] = {}
        for frame in read_json(path, list[Frame]):
            frames.setdefault(frame.stem.lower(), []).append(frame)
        return {
            positions[name]: as_detections([row for frame in entries for row in frame.rows(path, scored=True)])
            for name, entries in matching(frames, positions, path).items()
        }
