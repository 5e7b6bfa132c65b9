"""What a sparse head's masks cost, and what they miss."""

import numpy as np

from drone_ood.structures import MaskUse

_SIZES = ("small", "medium", "large")
_AREAS = (32**2, 96**2)
"""COCO's bounds between those sizes, in the image's own pixels."""

TALLY_WIDTH = 1 + 2 * len(_SIZES)


def tally(use: MaskUse | None, boxes: np.ndarray) -> np.ndarray:
    """One image's active ratio, then its objects that the mask reached and all its objects, by size."""
    row = np.zeros(TALLY_WIDTH)
    row[0] = np.nan if use is None else use.active
    if use is not None and use.reached is not None:
        sizes = np.digitize((boxes[:, 2:] - boxes[:, :2]).prod(1), _AREAS)
        row[1:] = [count for weights in (use.reached, None) for count in np.bincount(sizes, weights, len(_SIZES))]
    return row


def mask_scores(tallies: np.ndarray) -> dict[str, float]:
    """Fractions for `[images, TALLY_WIDTH]`. What is not known, and a size with no objects, has none."""
    if not len(tallies) or np.isnan(tallies).any():
        return {}
    reached, objects = tallies[:, 1:].sum(0).reshape(2, -1)
    names = ["mask/recall", *(f"mask/recall_{size}" for size in _SIZES)]
    recalls = zip(names, [reached.sum(), *reached], [objects.sum(), *objects], strict=True)
    return {"mask/active": float(tallies[:, 0].mean())} | {
        name: float(part / whole) for name, part, whole in recalls if whole
    }
