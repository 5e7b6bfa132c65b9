"""YOLO's text rows, which its labels and its result files share: a class, then a box as fractions of the image."""

from pathlib import Path

import numpy as np

from drone_ood.files import read_numbers

_OVERHANG = 0.1


def read_rows(
    path: Path, size: tuple[int, int], num_classes: int, scored: bool = False, keypoints: bool = False
) -> np.ndarray:
    """Each box in pixels with its label, and then its score if `scored`, or else 1. `keypoints` follow the box."""
    rewrite = (lambda row: " ".join(row.split()[:5])) if keypoints else _outline_as_box
    table = read_numbers(path, 6, None) if scored else read_numbers(path, 5, None, rewrite)
    labels, fractions = table.values[:, 0], table.values[:, 1:5]
    table.refuse(~np.isin(labels, range(num_classes)), f"the class must be 0 to {num_classes - 1}")
    outside = (fractions.min(1) < -_OVERHANG) | (fractions.max(1) > 1 + _OVERHANG) | (fractions[:, 2:].min(1) < 0)
    table.refuse(outside, "the centre, width and height must be fractions of the image, from 0 to 1")
    centres, halves = fractions[:, :2] * size, fractions[:, 2:] * size / 2
    return np.column_stack([centres - halves, centres + halves, labels, table.values[:, 5] if scored else labels >= 0])


def _outline_as_box(row: str) -> str:
    """A polygon or a rotated box stands for the upright box around it."""
    label, *cells = row.split()
    if len(cells) == 5 and cells[4].isdecimal():  # CVAT adds the track's id
        return " ".join([label, *cells[:4]])
    if len(cells) < 6:
        return row
    points = np.array(cells, float).reshape(-1, 2)
    return " ".join(map(str, [label, *(points.min(0) + points.max(0)) / 2, *np.ptp(points, axis=0)]))
