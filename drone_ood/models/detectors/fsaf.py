"""FSAF: Zhu et al., "Feature Selective Anchor-Free Module for Single-Shot Object Detection", CVPR 2019.

Only the anchor-free branch is kept, as in CEASC. A box marks the cells at its centre on every level, and then trains
just the level where its loss is lowest.
"""

import torch
from torch import Tensor
from torchvision.ops import sigmoid_focal_loss

from drone_ood.boxes import paired_iou
from drone_ood.models.detectors.base import PRIOR_BIAS, Losses
from drone_ood.models.detectors.classified import Observer
from drone_ood.models.detectors.one_stage import OneStage
from drone_ood.models.heads.base import Branch
from drone_ood.sparse.layout import Layout
from drone_ood.structures import Targets

_CORE = 0.2
_MIN_CELL_SHARE = 0.01
_REACH_STRIDES = 4
_BOXES_AT_ONCE = 128


class FSAF(OneStage):
    """Focal and IoU losses, with each box choosing its level."""

    @staticmethod
    def branches(classes: int) -> list[Branch]:
        return [
            Branch("class", classes, PRIOR_BIAS, inactive=-8.0, norm="none"),
            Branch("box", 4, bias=0.25, inactive=0.5, norm="none"),
        ]

    def boxes(self, raw: Tensor, priors: Tensor, layout: Layout) -> Tensor:
        cells = layout.cells[priors]
        reach = raw.clamp(min=1e-4) * _REACH_STRIDES
        boxes = torch.cat([cells[..., :2] - reach[..., :2], cells[..., :2] + reach[..., 2:]], -1)
        return boxes * self.stride_table[cells[..., 2:]]

    def assign(self, targets: Targets, layout: Layout) -> Tensor:
        """`[batch, positions]`: the smallest box that holds a cell's centre and whose core overlaps the cell, or -1."""
        assigned = torch.full((layout.batch, len(layout.cells)), -1, device=layout.device)
        strides = self.stride_table[layout.cells[:, 2:]]
        for image, (start, end) in zip(assigned, targets.spans(layout.batch), strict=True):
            areas = (targets.boxes[start:end, 2:] - targets.boxes[start:end, :2]).prod(1)
            # Large boxes go first, so that smaller ones overwrite them.
            for group in (
                (areas.argsort(descending=True, stable=True) + start).split(_BOXES_AT_ONCE) if end > start else ()
            ):
                low, high = (targets.boxes[group, None] / strides - layout.cells[:, :2].repeat(1, 2)).chunk(2, -1)
                inset = (high - low) * (1 - _CORE) / 2
                share = ((high - inset).clamp(max=0.5) - (low + inset).clamp(min=-0.5)).clamp(min=0).prod(-1)
                claims = (share > _MIN_CELL_SHARE) & ((low < 0) & (high > 0)).all(-1)
                claimed, last = claims.flip(0).max(0)
                image.copy_(torch.where(claimed, group.flip(0)[last], image))
        return assigned

    def losses(self, images: Tensor, targets: Targets, observer: Observer | None = None) -> Losses:
        levels = self.pyramid(images)
        layout = Layout.of(levels)
        assigned = self.assign(targets, layout)
        positive, ignored = assigned >= 0, self.ignored_positions(targets, layout)
        image, position = positive.nonzero().T
        output = self.observed(observer, self.head(levels, positive, ignored), layout, assigned, targets)

        logits, raw = (x.float() for x in output.outputs)
        owner, level = assigned[image, position], layout.cells[position, 2]
        wanted = torch.zeros_like(logits)
        wanted[image, position, targets.labels[owner]] = 1
        focal = sigmoid_focal_loss(logits, wanted)
        overlap = paired_iou(self.boxes(raw[image, position], position, layout), targets.boxes[owner])
        iou_loss = -overlap.clamp(min=1e-6).log()

        with torch.no_grad():
            costs = focal.new_full((len(targets.boxes) * len(levels),), torch.inf)
            losses = focal[image, position].sum(1) + iou_loss
            costs.scatter_reduce_(0, owner * len(levels) + level, losses, "mean", include_self=False)
            chosen = costs.view(-1, len(levels)).argmin(1)[owner] == level
            # On the levels that a box did not choose, its class is neither positive nor negative.
            weights = (positive | ~ignored)[..., None].expand_as(logits).clone()
            weights[image, position, targets.labels[owner]] = chosen
        count = chosen.sum().clamp(min=1)
        return Losses.of(
            {"focal": (focal * weights).sum() / count, "iou": (iou_loss * chosen).sum() / count}, output, layout
        )
