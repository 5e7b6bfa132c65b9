"""The protocol of the official UAVDT toolkit.

Every vehicle is one class, a match needs an IoU of 0.7, and there is no cap on detections. A detection strictly inside
an ignored region is dropped, while an object there still counts.
"""

import numpy as np

from drone_ood.metrics.base import DetectionMetric, Scores
from drone_ood.metrics.matching import HIT, argsort_by_score, match, precision_envelope
from drone_ood.structures import Record

_IOU = 0.7


class UAVDTMetric(DetectionMetric):
    """The toolkit's one score."""

    def score(self, images: list[tuple[Record, np.ndarray]]) -> Scores:
        kept, outcomes = [np.zeros((0, 6))], [np.zeros((0, 1))]
        for record, rows in images:
            regions = record.ignored
            strictly = (rows[:, None, :2] > regions[:, :2]) & (rows[:, None, 2:4] < regions[:, 2:])
            inside = np.any(np.all(strictly, 2), 1)
            rows = rows[~inside] * [1, 1, 1, 1, 1, 0]
            kept.append(rows[argsort_by_score(rows)])
            nothing = np.zeros(len(record.boxes), bool)
            outcomes.append(match(kept[-1], record.boxes, nothing, nothing, [_IOU]))
        ranked = np.concatenate(outcomes)[argsort_by_score(np.concatenate(kept))]
        objects = max(1, sum(len(record.boxes) for record, _ in images))
        return Scores({"uavdt/AP": 100 * float((precision_envelope(ranked) * (ranked == HIT)).sum()) / objects}, {})
