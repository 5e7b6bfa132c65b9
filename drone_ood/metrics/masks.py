"""The active ratio and the recall of a sparse head's masks."""

import numpy as np

from drone_ood.structures import MaskStats

_SIZES = ("small", "medium", "large")
_AREAS = (32**2, 96**2)
"""COCO's bounds between those sizes, in the image's own pixels."""

NUM_MASK_COUNTS = 1 + 2 * len(_SIZES)


def mask_counts(stats: MaskStats | None, boxes: np.ndarray) -> np.ndarray:
    """One image's active ratio, then its objects that the mask reached and all its objects, by size."""
    row = np.zeros(NUM_MASK_COUNTS)
    row[0] = np.nan if stats is None else stats.active
    if stats is not None and stats.recalled is not None:
        sizes = np.digitize((boxes[:, 2:] - boxes[:, :2]).prod(1), _AREAS)
        row[1:] = [count for weights in (stats.recalled, None) for count in np.bincount(sizes, weights, len(_SIZES))]
    return row


def mask_scores(mask_rows: np.ndarray) -> dict[str, float]:
    """Fractions for `[images, NUM_MASK_COUNTS]`. What is not known, and a size with no objects, has none."""
    if not len(mask_rows) or np.isnan(mask_rows).any():
        return {}
    reached, objects = mask_rows[:, 1:].sum(0).reshape(2, -1)
    names = ["mask/recall", *(f"mask/recall_{size}" for size in _SIZES)]
    recalls = zip(names, [reached.sum(), *reached], [objects.sum(), *objects], strict=True)
    return {"mask/active": float(mask_rows[:, 0].mean())} | {
        name: float(part / whole) for name, part, whole in recalls if whole
    }
