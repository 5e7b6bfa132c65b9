"""Generalized Focal Loss: Li et al., NeurIPS 2020.

A position predicts a score for each class, trained to be the IoU of its box, and a distribution over the distance to
each side of that box, in strides.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import generalized_box_iou_loss

from drone_ood.boxes import paired_iou
from drone_ood.models.assigners.base import UNDECIDED
from drone_ood.models.detectors.base import PRIOR_BIAS, TrainOutput
from drone_ood.models.detectors.one_stage import OneStage
from drone_ood.models.heads.base import Branch
from drone_ood.sparse.layout import Layout

BINS = 17
_GIOU_WEIGHT = 2.0
_DFL_WEIGHT = 0.25


class GFL(OneStage):
    """Quality focal, distribution focal and GIoU losses."""

    def __init__(self, *parts: Any, **shared: Any) -> None:
        super().__init__(*parts, **shared)
        self.level_scales = nn.Parameter(torch.ones(len(self.strides)))

    @staticmethod
    def branches(num_classes: int) -> list[Branch]:
        return [Branch("class", num_classes, PRIOR_BIAS, inactive=-5.0), Branch("box", 4 * BINS)]

    def _boxes(self, raw: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Boxes in strides, and their `[..., 4, BINS]` logits, for raw outputs at the given `Layout.cells`."""
        scales = self.level_scales.index_select(0, cells[..., 2].flatten()).view_as(cells[..., 2:])
        logits = (raw * scales).unflatten(-1, (4, BINS))
        distances = (logits.softmax(-1) * torch.arange(BINS, device=raw.device)).sum(-1)
        return torch.cat([cells[..., :2] - distances[..., :2], cells[..., :2] + distances[..., 2:]], -1), logits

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
            quality = torch.zeros_like(logits).index_put_((slots, targets.labels[gt_idx]), paired_iou(boxes, gt_boxes))
            weights = logits[slots].amax(1).sigmoid()
            weights /= weights.sum().clamp(min=1)

        distances = torch.cat([cells[:, :2] - gt_boxes[:, :2], gt_boxes[:, 2:] - cells[:, :2]], 1)
        return {
            "qfl": (quality_focal_loss(logits, quality).sum(1) * (matched != UNDECIDED)).sum() / max(len(slots), 1),
            "giou": _GIOU_WEIGHT * (generalized_box_iou_loss(boxes, gt_boxes) * weights).sum(),
            "dfl": _DFL_WEIGHT * (distribution_focal_loss(side_logits, distances).mean(1) * weights).sum(),
        }


def quality_focal_loss(logits: Tensor, quality: Tensor) -> Tensor:
    """Cross-entropy against a soft target, weighted by the squared error."""
    return F.binary_cross_entropy_with_logits(logits, quality, reduction="none") * (logits.sigmoid() - quality).square()


def distribution_focal_loss(logits: Tensor, distances: Tensor) -> Tensor:
    """Cross-entropy of `[..., BINS]` logits against the two bins on either side of each distance."""
    offsets = distances.clamp(0, BINS - 1.1)[..., None] - torch.arange(BINS, device=logits.device)
    return -((1 - offsets.abs()).clamp(min=0) * logits.log_softmax(-1)).sum(-1)
