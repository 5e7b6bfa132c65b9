"""COCO's protocol without a cap on detections, through faster-coco-eval.

An ignored region is a crowd, of its own class or of every class: a detection that it covers is neither right nor wrong.
"""

from collections import defaultdict
from typing import Any, ClassVar

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from drone_ood.boxes import to_xywh
from drone_ood.metrics.base import IOU_THRESHOLDS, RECALL_POINTS, DetectionMetric, Scores, named
from drone_ood.structures import ANY_CLASS, MAX_DETECTIONS, Record

_NO_CAP = 10**9


class CocoMetric(DetectionMetric):
    """AP over IoU 0.5 to 0.95, by class and by size. A class or size with no objects has no score."""

    caps: ClassVar[dict[str, tuple[int, ...]]] = {"coco": (MAX_DETECTIONS, _NO_CAP)}
    """For each protocol reported, the caps on detections of a class in an image. AP uses the last."""

    def score(self, images: list[tuple[Record, np.ndarray]]) -> Scores:
        caps, count = sorted({cap for each in self.caps.values() for cap in each}), len(self.class_names)
        precisions = np.full((len(IOU_THRESHOLDS), len(RECALL_POINTS), count, 4, len(caps)), -1.0)  # by size and cap
        recalls = np.full((len(IOU_THRESHOLDS), count, 4, len(caps)), -1.0)
        # The library keeps a table of every image by every class, so it is given one class, and only its images.
        holding = defaultdict(list)
        for record, rows in images:
            for label in {*record.labels.tolist(), *rows[:, 5].astype(int).tolist()}:
                holding[label].append((record, rows))
        for label in {label for record, _ in images for label in record.labels.tolist()}:
            precisions[:, :, [label]], recalls[:, [label]] = _evaluate_class(holding[label], label, caps)
        precisions, recalls = (np.ma.masked_less(each, 0, copy=False) for each in (precisions, recalls))

        scores = Scores({}, {})
        for protocol, own in self.caps.items():
            precision, recall = precisions[..., caps.index(own[-1])], recalls[..., caps.index(own[-1])]
            overall = precision[..., 0]
            headline = {"AP": overall, "AP50": overall[0], "AP75": overall[5]}
            headline |= {f"AR{cap}": recalls[..., 0, caps.index(cap)] for cap in own if cap != _NO_CAP}
            details = {f"class_AP/{name}": overall[..., at] for at, name in enumerate(self.class_names)}
            for at, size in enumerate(("small", "medium", "large"), 1):
                details |= {f"AP_{size}": precision[..., at], f"AR_{size}": recall[..., at]}
            values = {name: 100 * float(part.mean()) for name, part in (headline | details).items() if part.count()}
            scores.values.update(named(protocol, dict.fromkeys(headline, 0.0) | values))
        scores.curves.update(
            {name: overall[0, :, at].data for at, name in enumerate(self.class_names) if overall[0, :, at].count()}
        )
        return scores


class BDD100KMetric(CocoMetric):
    """BDD100K's protocol is COCO's at 100 detections, so one evaluation gives both."""

    caps: ClassVar[dict[str, tuple[int, ...]]] = {"bdd100k": (1, 10, 100), "coco": (MAX_DETECTIONS, _NO_CAP)}


def _evaluate_class(
    images: list[tuple[Record, np.ndarray]], label: int, caps: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """COCO's tables of precision and recall for one class."""
    ground_truth: list[dict[str, Any]] = []
    found: list[dict[str, Any]] = []
    for image, (record, rows) in enumerate(images):
        own = rows[rows[:, 5] == label]
        _add(ground_truth, image, record.boxes[record.labels == label])
        _add(ground_truth, image, record.ignored[np.isin(record.ignored_labels, (ANY_CLASS, label))], crowd=True)
        _add(found, image, own[:, :4], own[:, 4])
    datasets = COCO(print_function=lambda *_: None), COCO(print_function=lambda *_: None)
    for dataset, annotations in zip(datasets, (ground_truth, found), strict=True):
        ids = [{"id": image} for image in range(len(images))]
        dataset.dataset = {"images": ids, "categories": [{"id": 0}], "annotations": annotations}
        dataset.createIndex()
    evaluation = COCOeval_faster(*datasets, "bbox", print_function=lambda *_: None)
    most = max(int((rows[:, 5] == label).sum()) for _, rows in images)  # the library reserves memory by the last cap
    evaluation.params.maxDets = [max(most, caps[-2] + 1) if cap == _NO_CAP else cap for cap in caps]
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation.eval["precision"], evaluation.eval["recall"]


def _add(
    annotations: list[dict[str, Any]],
    image: int,
    boxes: np.ndarray,
    scores: np.ndarray | None = None,
    crowd: bool = False,
) -> None:
    if len(boxes):
        rows = zip(to_xywh(boxes).tolist(), [1.0] * len(boxes) if scores is None else scores.tolist(), strict=True)
        shared = {"image_id": image, "category_id": 0, "iscrowd": int(crowd)}
        annotations += [
            {"id": number, "bbox": box, "area": box[2] * box[3], "score": score, **shared}
            for number, (box, score) in enumerate(rows, len(annotations) + 1)
        ]
