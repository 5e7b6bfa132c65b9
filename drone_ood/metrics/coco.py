"""COCO's protocol at 500 detections, through faster-coco-eval.

An ignored region is a crowd, of its own class or of every class: a detection that it covers is neither right nor wrong.
"""

from typing import Any, ClassVar

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from drone_ood.boxes import to_xywh
from drone_ood.metrics.base import MAX_DETECTIONS, DetectionMetric, Scores, named
from drone_ood.structures import ANY_CLASS, Record


class CocoMetric(DetectionMetric):
    """AP over IoU 0.5 to 0.95, by class and by size. A class or size with no objects has no score."""

    caps: ClassVar[dict[str, tuple[int, ...]]] = {"coco": (MAX_DETECTIONS,)}
    """For each protocol reported, the caps on detections of a class in an image. AP uses the last."""

    def score(self, images: list[tuple[Record, np.ndarray]]) -> Scores:
        ground_truth: list[dict[str, Any]] = []
        found: list[dict[str, Any]] = []
        for image, (record, rows) in enumerate(images):
            _add(ground_truth, image, record.boxes, record.labels)
            crowds = record.ignored_labels[:, None]
            region, label = np.nonzero((crowds == ANY_CLASS) | (crowds == np.arange(len(self.class_names))))
            _add(ground_truth, image, record.ignored[region], label, crowd=True)
            _add(found, image, rows[:, :4], rows[:, 5].astype(int), rows[:, 4])

        datasets = (self._dataset(len(images), boxes) for boxes in (ground_truth, found))
        evaluation = COCOeval_faster(*datasets, "bbox", print_function=lambda *_: None)
        caps = evaluation.params.maxDets = sorted({cap for each in self.caps.values() for cap in each})
        evaluation.evaluate()
        evaluation.accumulate()
        precisions = np.ma.masked_less(evaluation.eval["precision"], 0)  # IoU, recall, class, size, cap
        recalls = np.ma.masked_less(evaluation.eval["recall"], 0)  # IoU, class, size, cap

        scores = Scores({}, {})
        for protocol, own in self.caps.items():
            precision, recall = precisions[..., caps.index(own[-1])], recalls[..., caps.index(own[-1])]
            overall = precision[..., 0]
            headline = {"AP": overall, "AP50": overall[0], "AP75": overall[5]}
            headline |= {f"AR{cap}": recalls[..., 0, caps.index(cap)] for cap in own}
            details = {f"class_AP/{name}": overall[..., at] for at, name in enumerate(self.class_names)}
            for at, size in enumerate(("small", "medium", "large"), 1):
                details |= {f"AP_{size}": precision[..., at], f"AR_{size}": recall[..., at]}
            values = {name: 100 * float(part.mean()) for name, part in (headline | details).items() if part.count()}
            scores.values.update(named(protocol, dict.fromkeys(headline, 0.0) | values))
        scores.curves.update(
            {name: overall[0, :, at].data for at, name in enumerate(self.class_names) if overall[0, :, at].count()}
        )
        return scores

    def _dataset(self, images: int, annotations: list[dict[str, Any]]) -> COCO:
        dataset = COCO(print_function=lambda *_: None)
        dataset.dataset = {
            "images": [{"id": image} for image in range(images)],
            "categories": [{"id": label} for label in range(len(self.class_names))],
            "annotations": annotations,
        }
        dataset.createIndex()
        return dataset


class BDD100KMetric(CocoMetric):
    """BDD100K's protocol is COCO's at 100 detections, so one evaluation gives both."""

    caps: ClassVar[dict[str, tuple[int, ...]]] = {"bdd100k": (1, 10, 100), "coco": (MAX_DETECTIONS,)}


def _add(
    annotations: list[dict[str, Any]],
    image: int,
    boxes: np.ndarray,
    labels: np.ndarray,
    scores: np.ndarray | None = None,
    crowd: bool = False,
) -> None:
    scores = np.ones(len(boxes)) if scores is None else scores
    rows = zip(to_xywh(boxes).tolist(), labels.tolist(), scores.tolist(), strict=True)
    annotations += [
        {
            "id": number,
            "image_id": image,
            "category_id": label,
            "bbox": box,
            "area": box[2] * box[3],
            "score": score,
            "iscrowd": int(crowd),
        }
        for number, (box, label, score) in enumerate(rows, len(annotations) + 1)
    ]
