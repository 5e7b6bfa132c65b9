"""One `detections.json`: COCO's list of `image_id`, `category_id`, `bbox` and `score`."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from msgspec import Struct

from drone_ood.errors import InputError
from drone_ood.files import read_json
from drone_ood.metrics.results.base import ResultFormat, as_detections, listed, matching
from drone_ood.structures import Detections


class _Result(Struct, gc=False):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    score: float


class CocoResults(ResultFormat):
    suffix = ".json"

    def texts(self, found: Mapping[int, Detections]) -> Iterable[tuple[str, str]]:
        results = []
        for image, detections in found.items():
            key = self.records[image].key or self.records[image].name
            image_id = int(key) if key.isdecimal() and str(int(key)) == key else key
            results += [
                {"image_id": image_id, "category_id": self.class_ids[c], "bbox": [x, y, right - x, low - y], "score": s}
                for (x, y, right, low), s, c in listed(detections)
            ]
        return [("detections.json", json.dumps(results))]

    def parse(self, files: Mapping[str, Path]) -> dict[int, Detections]:
        path, labels = self.only_file(files), {key: label for label, key in enumerate(self.class_ids)}
        positions = {record.key or record.name: position for position, record in enumerate(self.records)}
        rows = defaultdict(list)
        for at, result in enumerate(read_json(path, list[_Result])):
            x, y, width, height = result.bbox
            if result.category_id not in labels:
                raise InputError(f"{path}: result {at} has the unknown category_id {result.category_id}.")
            if not (width >= 0 and height >= 0):
                raise InputError(f"{path}: result {at} has a negative width or height.")
            rows[str(result.image_id)].append((x, y, x + width, y + height, labels[result.category_id], result.score))
        return {positions[key]: as_detections(own) for key, own in matching(rows, positions, path).items()}
