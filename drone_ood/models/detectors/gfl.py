"""Generalized Focal Loss: Li et al., NeurIPS 2020.

A position predicts a score for each class, trained to be the IoU of its box, and a distribution over the distance to
each side of that box, in strides.
"""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import generalized_box_iou_loss

from drone_ood.boxes import around, paired_iou
from drone_ood.models.assigners.base import UNDECIDED
from drone_ood.models.detectors.base import PRIOR_BIAS, TrainOutput
from drone_ood.models.detectors.one_stage import OneStage
from drone_ood.models.heads.base import Branch
from drone_ood.sparse.layout import Layout

BINS = 17
_BIN_VALUES = {"uniform": range(BINS), "fine": (-1, -0.5, 0, 0.5, 1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10, 12, 16, 20)}
_GIOU_WEIGHT = 2.0
_DFL_WEIGHT = 0.25


class GFL(OneStage):
    """Quality focal, distribution focal and GIoU losses.

    The paper's `bins` are `uniform`. The `fine` ones suit tiny boxes: they are closer at short distances, and go below
    zero, so that a position just outside a box can give it.
    """

    bins: Tensor

    def __init__(self, *parts: Any, bins: Literal["uniform", "fine"] = "uniform", **shared: Any) -> None:
        super().__init__(*parts, **shared)
        self.register_buffer("bins", torch.tensor(_BIN_VALUES[bins], dtype=torch.float32), persistent=False)
        self.level_scales = nn.Parameter(torch.ones(len(self.strides)))

    @staticmethod
    def branches(num_classes: int) -> list[Branch]:
        return [Branch("class", num_classes, PRIOR_BIAS, inactive=-5.0), Branch("box", 4 * BINS)]

    def _boxes(self, raw: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Boxes in strides, and their `[..., 4, BINS]` logits, for raw outputs at the given `Layout.cells`."""
        scales = self.level_scales.index_select(0, cells[..., 2].flatten()).view_as(cells[..., 2:])
        logits = (raw * scales).unflatten(-1, (4, BINS))
        return around(cells[..., :2], (logits.softmax(-1) * self.bins).sum(-1)), logits

    def boxes(self, raw: Tensor, priors: Tensor, layout: Layout) -> Tensor:
        cells = layout.cells[priors]
        return self._boxes(raw, cells)[0] * self.stride_table[cells[..., 2:]]

    def losses(self, output: TrainOutput) -> dict[str, Tensor]:
        matched, targets, layout = output.matched_gt_idx.flatten(), output.targets, output.priors.layout
        slots = (matched >= 0).nonzero()[:, 0]
        gt_idx, cells = matched[slots], layout.cells[slots % len(layout.cells)]
        gt_boxes = targets.boxes[gt_idx] / self.stride_table[cells[:, 2:]]
        logits = output.head.outputs[0].flatten(0, 1).to(self.level_scales.dtype)
        boxes, side_logits = self._boxes(output.head.outputs[1].flatten(0, 1).index_select(0, slots), cells)
        with torch.no_grad():
            if output.quality is None:
                scores, weights = paired_iou(boxes, gt_boxes), logits[slots].amax(1).sigmoid()
            else:
                scores = weights = output.quality.flatten()[slots].to(logits.dtype)
            num_pos = self.normaliser(scores.new_full((), len(slots)) if output.quality is None else scores.sum())
            quality = torch.zeros_like(logits).index_put_((slots, targets.labels[gt_idx]), scores)
            weights = weights / self.normaliser(weights.sum())

        distances = torch.cat([cells[:, :2] - gt_boxes[:, :2], gt_boxes[:, 2:] - cells[:, :2]], 1)
        return {
            "qfl": (quality_focal_loss(logits, quality).sum(1) * (matched != UNDECIDED)).sum() / num_pos,
            "giou": _GIOU_WEIGHT * (generalized_box_iou_loss(boxes, gt_boxes) * weights).sum(),
            "dfl": _DFL_WEIGHT * (distribution_focal_loss(side_logits, distances, self.bins).mean(1) * weights).sum(),
        }


def quality_focal_loss(logits: Tensor, quality: Tensor) -> Tensor:
    """Cross-entropy against a soft target, weighted by the squared error."""
    return F.binary_cross_entropy_with_logits(logits, quality, reduction="none") * (logits.sigmoid() - quality).square()


def distribution_focal_loss(logits: Tensor, distances: Tensor, bins: Tensor) -> Tensor:
    """Cross-entropy of `[..., BINS]` logits against the two `bins` on either side of each distance."""
    offsets, gaps = distances.clamp(bins[0], bins[-1].to(distances) - 0.1)[..., None] - bins, bins.diff()
    reach = torch.where(offsets > 0, torch.cat([gaps, gaps[-1:]]), torch.cat([gaps[:1], gaps]))
    return -((1 - offsets.abs() / reach).clamp(min=0) * logits.log_softmax(-1)).sum(-1)
