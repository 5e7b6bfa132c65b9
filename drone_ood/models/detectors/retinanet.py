"""RetinaNet: Lin et al., "Focal Loss for Dense Object Detection", ICCV 2017.

Each image's loss is divided by its own number of positive anchors, as in torchvision.
"""

from typing import Any

import torch
from torch import Tensor
from torchvision.ops import sigmoid_focal_loss

from drone_ood.models.assigners.base import UNDECIDED
from drone_ood.models.detectors.anchors import Anchors, AnchorSide, decode_deltas, encode_deltas
from drone_ood.models.detectors.base import PRIOR_BIAS, TrainOutput
from drone_ood.models.detectors.one_stage import OneStage
from drone_ood.models.heads.base import Branch
from drone_ood.sparse.layout import Layout


class RetinaNet(OneStage):
    """Nine anchors a position, with focal and L1 losses. The smallest are `anchor_side` strides across."""

    def __init__(self, *parts: Any, anchor_side: AnchorSide = 4.0, **shared: Any) -> None:
        super().__init__(*parts, **shared)
        self.anchors = Anchors([anchor_side * 2 ** (octave / 3) for octave in range(3)])

    @staticmethod
    def branches(num_classes: int) -> list[Branch]:
        return [
            Branch("class", 9 * num_classes, PRIOR_BIAS, inactive=-8.0, norm="none"),
            Branch("box", 9 * 4, norm="none"),
        ]

    def boxes(self, raw: Tensor, priors: Tensor, layout: Layout) -> Tensor:
        return decode_deltas(raw, self.anchors(layout, self.stride_table, priors))

    def losses(self, output: TrainOutput) -> dict[str, Tensor]:
        matched, targets = output.matched_gt_idx, output.targets
        image, anchor = (matched >= 0).nonzero().T
        logits, deltas = self.by_prior(output.head)
        gt_idx, weights = matched[image, anchor], 1 / (len(matched) * (matched >= 0).sum(1).clamp(min=1))
        one_hot = torch.zeros_like(logits, dtype=torch.float32)
        one_hot[image, anchor, targets.labels[gt_idx]] = 1
        focal = sigmoid_focal_loss(logits.float(), one_hot).sum(2) * (matched != UNDECIDED)
        errors = (
            (deltas[image, anchor] - encode_deltas(targets.boxes[gt_idx], output.priors.boxes(anchor))).abs().sum(1)
        )
        return {"focal": (focal.sum(1) * weights).sum(), "l1": (errors * weights[image]).sum()}
