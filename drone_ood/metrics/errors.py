"""Error analysis at IoU 0.5: which score to trust for each class, what is taken for what, and the worst images.

It judges the boxes that `predict` would give, which are one for each object.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from msgspec import Struct

from drone_ood.boxes import one_for_each_object
from drone_ood.metrics.matching import matched_objects
from drone_ood.structures import ANY_CLASS, SHOWN_SCORE, TAIL_SCORE, Record

SCORES = np.arange(round(100 * TAIL_SCORE), 100) / 100
"""The thresholds that are tried."""

_IOU = [0.5]
_WORST = 4
_FEW_OBJECTS = 5
"""A class with fewer says too little about its threshold."""


class Judged(NamedTuple):
    """One image's detections, best first, without those in ignored regions."""

    record: Record
    rows: np.ndarray
    """`[n, 6]`: box, score and label."""
    objects: np.ndarray
    """The object that each row found, or -1 for a false alarm."""

    def above(self, thresholds: np.ndarray) -> "Judged":
        """The rows that reach their class's threshold."""
        kept = self.rows[:, 4] >= thresholds[self.rows[:, 5].astype(int)]
        return Judged(self.record, self.rows[kept], self.objects[kept])

    @property
    def missed(self) -> np.ndarray:
        """The objects that no row found."""
        return np.setdiff1d(np.arange(len(self.record.boxes)), self.objects)


class ErrorAnalysis(Struct, frozen=True):
    """`precision`, `recall` and `f1` are `[classes, SCORES]`. The other results are at `thresholds`."""

    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray
    best_thresholds: np.ndarray
    thresholds: np.ndarray
    confusion: np.ndarray
    """Counts by true class and detected class. The last row is false alarms, and the last column is misses."""
    worst: list[Judged]


def judge(record: Record, rows: np.ndarray) -> Judged:
    """Match an image's `[n, 6]` rows to its objects."""
    table = torch.from_numpy(rows[rows[:, 4] >= TAIL_SCORE])
    rows = table[one_for_each_object(table[:, :4], table[:, 4])].numpy()
    objects = matched_objects(rows, record.boxes, record.labels, np.zeros(len(record.boxes), bool), _IOU)[:, 0]
    is_excused, regions = np.zeros(len(rows), bool), record.ignored_labels
    for label in np.unique(regions[regions >= ANY_CLASS]):
        as_own = rows if label != ANY_CLASS else np.column_stack([rows[:, :5], np.full(len(rows), label)])
        is_excused |= matched_objects(as_own, record.ignored, regions, np.ones(len(regions), bool), _IOU)[:, 0] >= 0
    kept = (objects >= 0) | ~is_excused
    return Judged(record, rows[kept], objects[kept])


def analyse(images: Sequence[Judged], num_classes: int, thresholds: Sequence[float] | None = None) -> ErrorAnalysis:
    """Without `thresholds`, each class gets the one with its best F1."""
    counts = np.zeros((2, num_classes, len(SCORES)))
    objects = np.zeros((num_classes, 1))
    for record, rows, found in images:
        bins = np.searchsorted(SCORES, rows[:, 4], "right") - 1
        np.add.at(counts, ((found >= 0).astype(int), rows[:, 5].astype(int), bins), 1)
        np.add.at(objects, record.labels, 1)
    false, hits = counts[..., ::-1].cumsum(2)[..., ::-1]
    precision = np.divide(hits, hits + false, np.full_like(hits, np.nan), where=hits + false > 0)
    f1 = 2 * hits / (hits + false + objects).clip(1)
    # Of equally good thresholds the middle one is safest.
    best = np.array([SCORES[(ties := np.flatnonzero(own == own.max()))[len(ties) // 2]] for own in f1])
    best[(objects[:, 0] < _FEW_OBJECTS) | ~f1.any(1)] = SHOWN_SCORE
    used = best if thresholds is None else np.array(thresholds)

    shown, confusion = [image.above(used) for image in images], np.zeros((num_classes + 1,) * 2, int)
    for image in shown:
        np.add.at(confusion, _class_pairs(image), 1)
    errors = np.array([len(image.missed) + np.count_nonzero(image.objects < 0) for image in shown])
    worst = [shown[at] for at in np.argsort(-errors, kind="stable")[:_WORST]]
    return ErrorAnalysis(precision, hits / objects.clip(1), f1, best, used, confusion, worst)


def _class_pairs(image: Judged) -> tuple[np.ndarray, np.ndarray]:
    """True and detected classes, with -1 for none. A false alarm on a missed object has mistaken its class."""
    missed, false, objects = image.missed, image.objects < 0, image.objects.copy()
    classless, nothing = image.rows[false] * [1, 1, 1, 1, 1, 0], np.zeros(len(missed), bool)
    objects[false] = np.append(missed, -1)[
        matched_objects(classless, image.record.boxes[missed], nothing, nothing, _IOU)[:, 0]
    ]
    unseen, labels = np.setdiff1d(missed, objects), np.append(image.record.labels, -1).astype(int)
    detected = np.concatenate([image.rows[:, 5].astype(int), np.full(len(unseen), -1)])
    return labels[np.concatenate([objects, unseen])], detected
