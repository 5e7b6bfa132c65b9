"""FCOS: Tian et al., ICCV 2019, with its later GIoU loss and distances in strides.

The box branch also predicts how central a position is in its box, and that lowers the scores of boxes from the edges.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import generalized_box_iou_loss, sigmoid_focal_loss

from drone_ood.boxes import around
from drone_ood.models.assigners.base import UNDECIDED
from drone_ood.models.detectors.base import PRIOR_BIAS, TrainOutput
from drone_ood.models.detectors.one_stage import OneStage
from drone_ood.models.heads.base import Branch, HeadOutput
from drone_ood.sparse.layout import Layout


class FCOS(OneStage):
    """Focal, GIoU and centreness losses. A score is the class's probability times the centreness."""

    def __init__(self, *parts: Any, **shared: Any) -> None:
        super().__init__(*parts, **shared)
        self.level_scales = nn.Parameter(torch.ones(len(self.strides)))

    @staticmethod
    def branches(num_classes: int) -> list[Branch]:
        return [
            Branch("class", num_classes, PRIOR_BIAS, inactive=-8.0),
            Branch("box", 5, (1, 1, 1, 1, 0), inactive=1.0),
        ]

    def boxes(self, raw: Tensor, priors: Tensor, layout: Layout) -> Tensor:
        cells = layout.cells[priors]
        reach = (raw[..., :4] * self.level_scales[cells[..., 2:]]).relu()
        return around(cells[..., :2], reach) * self.stride_table[cells[..., 2:]]

    def losses(self, output: TrainOutput) -> dict[str, Tensor]:
        matched, layout = output.matched_gt_idx, output.priors.layout
        image, position = (matched >= 0).nonzero().T
        logits, raw = output.head.outputs[0].float(), output.head.outputs[1][image, position].float()
        gt_idx, cells = matched[image, position], layout.cells[position]
        one_hot, gt_boxes = torch.zeros_like(logits), output.targets.boxes[gt_idx]
        one_hot[image, position, output.targets.labels[gt_idx]] = 1
        points = cells[:, :2] * self.stride_table[cells[:, 2:]]
        near, far = torch.stack([points - gt_boxes[:, :2], gt_boxes[:, 2:] - points]).clamp(min=1e-2).aminmax(dim=0)
        centreness, num_pos = (near / far).prod(1).sqrt(), self.normaliser(logits.new_full((), len(raw)))
        giou = generalized_box_iou_loss(self.boxes(raw, position, layout), gt_boxes)
        return {
            "focal": (sigmoid_focal_loss(logits, one_hot).sum(2) * (matched != UNDECIDED)).sum() / num_pos,
            "giou": (giou * centreness).sum() / self.normaliser(centreness.sum()),
            "centreness": F.binary_cross_entropy_with_logits(raw[:, 4], centreness, reduction="sum") / num_pos,
        }

    def score_logits(self, output: HeadOutput) -> Tensor:
        return (output.outputs[0].float().sigmoid() * output.outputs[1][..., 4:].float().sigmoid()).logit(1e-7)
