"""FSAF: Zhu et al., "Feature Selective Anchor-Free Module for Single-Shot Object Detection", CVPR 2019.

Only the anchor-free branch is kept, as in CEASC. A box marks the cells at its centre on every level, and then trains
just the level where its loss is lowest.
"""

import torch
from torch import Tensor
from torchvision.ops import sigmoid_focal_loss

from drone_ood.boxes import around, paired_iou
from drone_ood.models.assigners.base import UNDECIDED
from drone_ood.models.detectors.base import PRIOR_BIAS, TrainOutput
from drone_ood.models.detectors.one_stage import OneStage
from drone_ood.models.heads.base import Branch
from drone_ood.sparse.layout import Layout

_REACH_STRIDES = 4


class FSAF(OneStage):
    """Focal and IoU losses, with each box choosing its level."""

    @staticmethod
    def branches(num_classes: int) -> list[Branch]:
        return [
            Branch("class", num_classes, PRIOR_BIAS, inactive=-8.0, norm="none"),
            Branch("box", 4, bias=0.25, inactive=0.5, norm="none"),
        ]

    def boxes(self, raw: Tensor, priors: Tensor, layout: Layout) -> Tensor:
        cells = layout.cells[priors]
        reach = raw.clamp(min=1e-4) * _REACH_STRIDES
        return around(cells[..., :2], reach) * self.stride_table[cells[..., 2:]]

    def losses(self, output: TrainOutput) -> dict[str, Tensor]:
        matched, targets, layout = output.matched_gt_idx, output.targets, output.priors.layout
        image, position = (matched >= 0).nonzero().T
        logits, raw = (x.float() for x in output.head.outputs)
        gt_idx, level, num_levels = matched[image, position], layout.cells[position, 2], len(self.strides)
        one_hot = torch.zeros_like(logits)
        one_hot[image, position, targets.labels[gt_idx]] = 1
        focal = sigmoid_focal_loss(logits, one_hot)
        iou = paired_iou(self.boxes(raw[image, position], position, layout), targets.boxes[gt_idx])
        iou_loss = -iou.clamp(min=1e-6).log()

        with torch.no_grad():
            costs = focal.new_full((len(targets.boxes) * num_levels,), torch.inf)
            losses = focal[image, position].sum(1) + iou_loss
            costs.scatter_reduce_(0, gt_idx * num_levels + level, losses, "mean", include_self=False)
            chosen = costs.view(-1, num_levels).argmin(1)[gt_idx] == level
            # On the levels that a box did not choose, its class is neither positive nor negative.
            weights = (matched != UNDECIDED)[..., None].expand_as(logits).clone()
            weights[image, position, targets.labels[gt_idx]] = chosen
        num_pos = chosen.sum().clamp(min=1)
        return {"focal": (focal * weights).sum() / num_pos, "iou": (iou_loss * chosen).sum() / num_pos}
