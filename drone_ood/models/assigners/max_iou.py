"""Matching anchors to ground-truth boxes by IoU, as RetinaNet and Faster R-CNN do."""

import torch
from torch import Tensor
from torchvision.ops import box_iou

from drone_ood.models.assigners.base import BACKGROUND, UNDECIDED, Assigner, Priors
from drone_ood.settings import Ratio
from drone_ood.structures import Targets

_PAIRS_AT_ONCE = 2**24


def match(
    gt_boxes: Tensor, anchors: Tensor, neg_iou: float, pos_iou: float, min_pos_iou: float | None = None
) -> Tensor:
    """Each anchor's best box if their IoU reaches `pos_iou`, `BACKGROUND` under `neg_iou`, and `UNDECIDED` between.

    A box's best anchors also count as matched if they reach `min_pos_iou`. Memory is bounded for any number of boxes.
    """
    best, gt_idx = anchors.new_zeros(len(anchors)), torch.zeros(len(anchors), dtype=torch.long, device=anchors.device)
    low_quality = torch.zeros_like(best, dtype=torch.bool)
    step = max(1, _PAIRS_AT_ONCE // max(len(anchors), 1))
    for start in range(0, len(gt_boxes), step):
        iou = box_iou(gt_boxes[start : start + step], anchors)
        value, index = iou.max(0)
        best, gt_idx = torch.maximum(best, value), torch.where(value > best, index + start, gt_idx)
        if min_pos_iou is not None:
            low_quality |= (iou >= iou.amax(1, keepdim=True).clamp(min=max(min_pos_iou, 1e-9))).any(0)
    return torch.where(low_quality | (best >= pos_iou), gt_idx, torch.where(best < neg_iou, BACKGROUND, UNDECIDED))


class MaxIoU(Assigner):
    """`match` for each image."""

    def __init__(self, neg_iou: Ratio = 0.4, pos_iou: Ratio = 0.5, min_pos_iou: Ratio = 0.0) -> None:
        self.thresholds = neg_iou, pos_iou, min_pos_iou

    def __call__(self, targets: Targets, priors: Priors) -> Tensor:
        anchors, matches = priors.boxes(), []
        for start, end in targets.spans(priors.layout.batch):
            own = match(targets.boxes[start:end], anchors, *self.thresholds)
            matches.append(torch.where(own >= 0, own + start, own))
        return torch.stack(matches)
