"""RetinaNet: Lin et al., "Focal Loss for Dense Object Detection", ICCV 2017.

Each image's loss is divided by its own number of positive anchors, as in torchvision.
"""

from typing import Any

import torch
from torch import Tensor
from torchvision.ops import sigmoid_focal_loss

from drone_ood.models.detectors.anchors import BACKGROUND, Anchors, from_offsets, match_batch, to_offsets
from drone_ood.models.detectors.base import PRIOR_BIAS, Losses
from drone_ood.models.detectors.classified import Observer
from drone_ood.models.detectors.one_stage import OneStage
from drone_ood.models.heads.base import Branch
from drone_ood.sparse.layout import Layout
from drone_ood.structures import Targets


class RetinaNet(OneStage):
    """Nine anchors a position, matched by IoU, with focal and L1 losses."""

    priors_per_position = 9

    def __init__(self, *parts: Any, anchor_side: float = 4.0, **shared: Any) -> None:
        super().__init__(*parts, **shared)
        self.anchors = Anchors([anchor_side * 2 ** (octave / 3) for octave in range(3)])

    @staticmethod
    def branches(classes: int) -> list[Branch]:
        return [Branch("class", 9 * classes, PRIOR_BIAS, inactive=-8.0, norm="none"), Branch("box", 9 * 4, norm="none")]

    def boxes(self, raw: Tensor, priors: Tensor, layout: Layout) -> Tensor:
        return from_offsets(raw, self.anchors(layout, self.stride_table, priors))

    def losses(self, images: Tensor, targets: Targets, observer: Observer | None = None) -> Losses:
        levels = self.pyramid(images)
        layout = Layout.of(levels)
        anchors = self.anchors(layout, self.stride_table)
        matches = match_batch(targets, layout.batch, anchors, low=0.4, high=0.5, rescue=0.0)
        positive = matches >= 0
        ignored = self.ignored_positions(targets, layout)
        counted = positive | ((matches == BACKGROUND) & ~ignored.repeat_interleave(self.priors_per_position, 1))
        image, anchor = positive.nonzero().T
        output = self.head(levels, positive.unflatten(1, (-1, self.priors_per_position)).float().mean(2), ignored)
        output = self.observed(observer, output, layout, matches, targets)

        logits, raw = self.by_prior(output)
        owner, weights = matches[image, anchor], 1 / (layout.batch * positive.sum(1).clamp(min=1))
        wanted = torch.zeros_like(logits, dtype=torch.float32)
        wanted[image, anchor, targets.labels[owner]] = 1
        errors = (raw[image, anchor] - to_offsets(targets.boxes[owner], anchors[anchor])).abs().sum(1)
        terms = {
            "focal": ((sigmoid_focal_loss(logits.float(), wanted).sum(2) * counted).sum(1) * weights).sum(),
            "l1": (errors * weights[image]).sum(),
        }
        return Losses.of(terms, output, layout)
