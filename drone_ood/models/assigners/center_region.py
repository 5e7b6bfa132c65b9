"""FSAF's assignment, in which a box marks the cells at its centre on every level."""

from collections.abc import Callable

import torch
from torch import Tensor

from drone_ood.models.assigners.base import BACKGROUND, Assigner, Priors
from drone_ood.structures import Targets

_POS_SCALE = 0.2
_MIN_POS_IOF = 0.01
_BOXES_AT_ONCE = 128


class CenterRegion(Assigner):
    """A position learns the smallest box that holds its centre and whose central region overlaps its cell."""

    def __call__(self, targets: Targets, priors: Priors) -> Tensor:
        return assign_smallest(targets, priors, _overlaps_centre)


def _overlaps_centre(low: Tensor, high: Tensor) -> Tensor:
    inset = (high - low) * (1 - _POS_SCALE) / 2
    return ((high - inset).clamp(max=0.5) - (low + inset).clamp(min=-0.5)).clamp(min=0).prod(-1) > _MIN_POS_IOF


def assign_smallest(targets: Targets, priors: Priors, claims: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Give each position the smallest box that holds it and `claims` it.

    That is asked with the `[boxes, positions, 2]` offsets of the boxes' two corners from the positions, in strides.
    """
    layout = priors.layout
    matched_gt_idx = torch.full((layout.batch, len(layout.cells)), BACKGROUND, device=layout.device)
    strides = priors.strides[layout.cells[:, 2:]]
    for image, (start, end) in zip(matched_gt_idx, targets.spans(layout.batch), strict=True):
        areas = (targets.boxes[start:end, 2:] - targets.boxes[start:end, :2]).prod(1)
        order = areas.argsort(descending=True, stable=True) + start  # smaller boxes overwrite larger ones
        for group in order.split(_BOXES_AT_ONCE) if end > start else ():
            low, high = (targets.boxes[group, None] / strides - layout.cells[:, :2].repeat(1, 2)).chunk(2, -1)
            claimed, last = (claims(low, high) & ((low < 0) & (high > 0)).all(-1)).flip(0).max(0)
            image.copy_(torch.where(claimed, group.flip(0)[last], image))
    return priors.per_prior(matched_gt_idx)
