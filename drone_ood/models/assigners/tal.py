"""Task-aligned assignment: Feng et al., "TOOD", ICCV 2021.

Two departures suit it to sparse heads and tiny objects. A box's candidates depend on the box alone, so a mask can learn
them before the head runs. And a box too thin to hold a position is widened for that choice.
"""

import torch
from torch import Tensor

from drone_ood.boxes import paired_iou
from drone_ood.models.assigners.atss import nearest_cells, resolve_candidates
from drone_ood.models.assigners.base import Assigner, Predict, Priors
from drone_ood.settings import Count, NonNegative
from drone_ood.structures import Targets

_MIN_SIDE_STRIDES = 2
_LEVEL_SPAN = 3, 12
"""A box has candidates on the levels where its longer side spans this many strides, or else on the nearest level."""


class TaskAligned(Assigner):
    """Of a box's candidates, the `topk` with the best `score ** alpha * IoU ** beta` are its positives."""

    def __init__(self, topk: Count = 9, alpha: NonNegative = 0.5, beta: NonNegative = 6.0) -> None:
        self.topk, self.alpha, self.beta = topk, alpha, beta

    @staticmethod
    def candidates(gt_boxes: Tensor, priors: Priors) -> tuple[Tensor, Tensor]:
        """Each box's `nearest_cells`, and which of them are candidates."""
        centres, sides, strides = (
            (gt_boxes[:, :2] + gt_boxes[:, 2:]) / 2,
            gt_boxes[:, 2:] - gt_boxes[:, :2],
            priors.strides,
        )
        cells, real = nearest_cells(centres, priors.layout, strides)
        reach = sides.clamp(min=_MIN_SIDE_STRIDES * strides[0])[:, None, None] / 2
        inside = ((cells * strides[:, None, None] - centres[:, None, None]).abs() <= reach).all(-1)
        span, (least, most) = sides.amax(1, keepdim=True) / strides, _LEVEL_SPAN
        suits = ((span >= least) | (strides == strides[0])) & ((span < most) | (strides == strides[-1]))
        return cells, real & inside & suits[..., None]

    def __call__(self, targets: Targets, priors: Priors) -> Tensor:
        cells, valid = self.candidates(targets.boxes, priors)
        smallness = 1 / (1 + (targets.boxes[:, 2:] - targets.boxes[:, :2]).prod(1))[:, None, None]
        return priors.per_prior(resolve_candidates(cells, valid, smallness, targets.batch_idx, priors.layout))

    def refine(self, targets: Targets, priors: Priors, predict: Predict) -> tuple[Tensor, Tensor]:
        layout, (cells, valid) = priors.layout, self.candidates(targets.boxes, priors)
        images, positions = targets.batch_idx[:, None], (layout.positions_of(cells) * valid).flatten(1)
        scores, boxes = predict(images, positions, targets.labels[:, None])
        iou, valid = paired_iou(boxes, targets.boxes[:, None]), valid.flatten(1)
        alignment = (scores**self.alpha * iou**self.beta + 1e-30) * valid
        top = torch.zeros_like(valid).scatter_(1, alignment.topk(min(self.topk, valid.shape[1])).indices, True) & valid
        shape = cells.shape[:-1]
        matched_gt_idx = resolve_candidates(cells, top.view(shape), iou.view(shape), targets.batch_idx, layout)

        won = top & (matched_gt_idx[images, positions] == torch.arange(len(top), device=top.device)[:, None])
        best_alignment, best_iou = ((each * won).amax(1, keepdim=True) for each in (alignment, iou))
        quality = alignment * won / best_alignment.clamp(min=1e-30) * best_iou
        return matched_gt_idx, quality.new_zeros(matched_gt_idx.shape).index_put_((images, positions), quality, True)
