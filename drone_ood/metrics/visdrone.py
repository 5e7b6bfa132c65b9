"""The protocol of the official VisDrone2018-DET toolkit, which published VisDrone scores use.

It differs from COCO's in four ways. Objects and detections that ignored regions cover by half or more are removed. The
cap on detections is across classes. AP is the whole area under the precision envelope. And the mean over classes is
weighted by the number of images that hold each class.
"""

import numpy as np

from drone_ood.boxes import to_xywh
from drone_ood.metrics.base import IOU_THRESHOLDS, RECALL_POINTS, DetectionMetric, Scores, named
from drone_ood.metrics.matching import HIT, argsort_by_score, match, precision_envelope
from drone_ood.structures import ANY_CLASS, MAX_DETECTIONS, Record

_CAPS = (1, 10, 100, MAX_DETECTIONS)


class VisDroneMetric(DetectionMetric):
    """The toolkit's seven scores, and AP for each class."""

    def score(self, images: list[tuple[Record, np.ndarray]]) -> Scores:
        matched = [_match_image(record, rows) for record, rows in images]
        counts = np.array([np.bincount(gt_labels, minlength=len(self.class_names)) for gt_labels, _, _ in matched])
        values = dict.fromkeys(["AP", "AP50", "AP75", *(f"AR{cap}" for cap in _CAPS)], 0.0)
        curves = {}
        if counts.any():
            rows, outcomes = (np.concatenate([image[part] for image in matched]) for part in (1, 2))
            ranks = np.concatenate([np.arange(len(image[1])) for image in matched])
            weights = (counts > 0).sum(0) / (counts > 0).sum()
            for label in np.flatnonzero(weights).tolist():
                own = np.flatnonzero(rows[:, 5] == label)
                own = own[argsort_by_score(rows[own])]
                hits, objects, name = outcomes[own] == HIT, counts[:, label].sum(), self.class_names[label]
                envelope = precision_envelope(outcomes[own])
                ap = (envelope * hits).sum(0) / objects
                per_class = {"AP": ap.mean(), "AP50": ap[0], "AP75": ap[5]}
                per_class |= {f"AR{cap}": hits[ranks[own] < cap].sum(0).mean() / objects for cap in _CAPS}
                for key, value in per_class.items():
                    values[key] += float(weights[label] * value)
                values[f"class_AP/{name}"] = float(ap.mean())
                curves[name] = np.append(envelope[:, 0], 0)[
                    np.searchsorted(hits[:, 0].cumsum() / objects, RECALL_POINTS)
                ]
        return Scores(named("visdrone", {name: 100 * value for name, value in values.items()}), curves)


def _match_image(record: Record, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The labels of the objects that count, the detections that count (best first), and their outcome at each IoU."""
    regions, crowds = record.ignored[record.ignored_labels == ANY_CLASS], record.ignored_labels >= 0
    boxes = np.vstack([record.boxes, record.ignored[crowds]]).astype(np.float64)
    labels = np.concatenate([record.labels, record.ignored_labels[crowds]])
    is_crowd = np.arange(len(labels)) >= len(record.labels)
    if len(regions):
        clear = _covered(np.vstack([boxes, rows[:, :4]]), regions, record.size) < 0.5
        rows, clear = rows[clear[len(boxes) :]], clear[: len(boxes)]
        boxes, labels, is_crowd = boxes[clear], labels[clear], is_crowd[clear]
    rows = rows[argsort_by_score(rows)[:MAX_DETECTIONS]]
    return labels, rows, match(rows, boxes, labels, is_crowd, IOU_THRESHOLDS.tolist())


def _covered(boxes: np.ndarray, regions: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """The fraction of each box under the union of `regions`, with the toolkit's rounding and one-based pixels."""
    regions = np.maximum(to_xywh(regions), 1)
    starts, ends = np.minimum(regions[:, :2] - 1, size), np.minimum(regions[:, :2] + regions[:, 2:], size)
    boxes = np.maximum(np.floor(to_xywh(boxes).round(6) + 0.5), 1)
    low = np.minimum(boxes[:, :2], size)
    high = low + boxes[:, 2:]
    # The regions' edges cut the image into a small grid, whose cells are wholly inside the union or wholly outside.
    inside, spans = [], []
    for axis in range(2):
        edges = np.unique([starts[:, axis], ends[:, axis]])
        inside.append((starts[:, axis, None] <= edges[:-1]) & (ends[:, axis, None] >= edges[1:]))
        spans.append(np.diff(np.clip(edges, low[:, axis, None], high[:, axis, None])))
    area: np.ndarray = ((spans[0] @ (inside[0].T @ inside[1])) * spans[1]).sum(1)
    return area / (boxes[:, 2] * boxes[:, 3])
