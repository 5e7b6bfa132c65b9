"""Making untrained models do the amount of work that trained ones do, so that timing them is fair."""

import copy
from typing import cast

import torch
from torch import Tensor, nn

from drone_ood.models.detectors.base import Detector
from drone_ood.models.heads.base import Tower
from drone_ood.models.heads.ceasc import SparseTower
from drone_ood.models.heads.dense import DenseHead

TYPICAL_CANDIDATES = 2000
"""About how many position and class pairs pass the score threshold in a VisDrone image."""


def shift_bias(conv: nn.Module, values: Tensor, share: float, threshold: float = 0.0) -> None:
    """Move `conv`'s bias so that `share` of its outputs, now `values`, exceed `threshold`."""
    if 0 < share < 1:
        cut = values.flatten().float().kthvalue(max(1, round((1 - share) * values.numel()))).values
    else:
        cut = values.max() + 100 if share <= 0 else values.min() - 100
    conv.get_parameter("bias").data += threshold - cut


@torch.no_grad()
def set_active(model: Detector, images: Tensor, share: float, sampled: bool = False) -> None:
    """Make each mask keep `share` of the positions of `images`: at inference, or under training's noise."""
    levels = model.pyramid(images)
    for tower in model.head.towers:
        if isinstance(tower, SparseTower):
            logits = torch.cat([tower.mask(level).flatten() for level in levels])
            shift_bias(tower.mask, logits + torch.rand_like(logits).logit(1e-7) if sampled else logits, share)


@torch.no_grad()
def set_candidates(model: Detector, images: Tensor, count: float = TYPICAL_CANDIDATES) -> None:
    """Make `count` candidates an image pass the score threshold, so that NMS has its usual work."""
    output = model.eval().head(model.pyramid(images))
    logits = output.outputs[0] if output.masks is None else output.outputs[0][output.masks.all(0)]
    if logits.numel():
        threshold = float(torch.tensor(model.min_score).logit(1e-6))
        share = min(count * len(images) / logits.numel(), 0.5)
        shift_bias(cast("Tower", model.head.towers[0]).predictor, logits, share, threshold)


@torch.no_grad()
def count_candidates(model: Detector, images: Tensor) -> float:
    """How many candidates an image pass the score threshold."""
    scores = model.eval().head(model.pyramid(images)).outputs[0].sigmoid()
    return int((scores > model.min_score).sum()) / len(images)


def dense_twin(model: Detector) -> Detector:
    """A copy of `model` with a dense head of the same shape. It is for timing: its detections mean nothing."""
    twin, head = copy.deepcopy(model), model.head
    twin.head = DenseHead(head.width, head.branches, depth=len(cast("Tower", head.towers[0]).convs))
    twin.head.to(model.stride_table.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    twin.head.load_state_dict(head.state_dict(), strict=False)
    return twin
