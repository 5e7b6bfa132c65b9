"""Greedy matching of detections to objects, and the area under a precision curve, as the MATLAB toolkits do them."""

from collections.abc import Sequence

import numpy as np

HIT, MISS, EXCUSED = 1, 0, -1


def match(
    rows: np.ndarray, boxes: np.ndarray, labels: np.ndarray, is_crowd: np.ndarray, thresholds: Sequence[float]
) -> np.ndarray:
    """`[detections, thresholds]` outcomes for rows of box, score and label, best first."""
    outcomes = np.append(np.where(is_crowd, EXCUSED, HIT), MISS).astype(np.int8)
    return outcomes[matched_objects(rows, boxes, labels, is_crowd, thresholds)]


def matched_objects(
    rows: np.ndarray, boxes: np.ndarray, labels: np.ndarray, is_crowd: np.ndarray, thresholds: Sequence[float]
) -> np.ndarray:
    """`[detections, thresholds]`: the object that each row matches, or -1.

    A real object goes before a crowd, then the best overlap, then the later object.
    """
    near = (rows[:, 5, None] == labels) & (rows[:, 0, None] < boxes[:, 2]) & (rows[:, 2, None] > boxes[:, 0])
    row, gt_idx = np.nonzero(near)
    found, gt_boxes = rows[row, :4], boxes[gt_idx]
    intersection = (
        (np.minimum(found[:, 2:], gt_boxes[:, 2:]) - np.maximum(found[:, :2], gt_boxes[:, :2])).clip(0).prod(1)
    )
    found_area, gt_area = ((pair[:, 2:] - pair[:, :2]).prod(1) for pair in (found, gt_boxes))
    overlap = intersection / np.where(is_crowd[gt_idx], found_area, found_area + gt_area - intersection).clip(1e-12)
    order = np.lexsort((-gt_idx, -overlap, is_crowd[gt_idx], row))

    objects = np.full((len(rows), len(thresholds)), -1)
    for column, threshold in enumerate(thresholds):
        pairs = order[overlap[order] >= threshold]
        taken: set[int] = set()
        matched: dict[int, int] = {}
        for detection, target, crowd in zip(
            row[pairs].tolist(), gt_idx[pairs].tolist(), is_crowd[gt_idx[pairs]].tolist(), strict=True
        ):
            if detection not in matched and (crowd or target not in taken):
                matched[detection] = target
                taken.add(target)
        objects[list(matched), column] = list(matched.values())
    return objects


def precision_envelope(outcomes: np.ndarray) -> np.ndarray:
    """For outcomes in order of score, the best precision at each detection's recall or beyond."""
    precision = (outcomes == HIT).cumsum(0) / np.maximum((outcomes != EXCUSED).cumsum(0), 1)
    return np.maximum.accumulate(precision[::-1])[::-1]


def argsort_by_score(rows: np.ndarray) -> np.ndarray:
    """The order of detections by falling score. Equal scores keep their order."""
    return np.argsort(-rows[:, 4], kind="stable")
