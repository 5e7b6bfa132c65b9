"""Making untrained models do the amount of work that trained ones do, so that timing them is fair."""

import copy

import torch
from torch import Tensor, nn

from drone_ood.models.detectors.base import Detector
from drone_ood.models.detectors.one_stage import OneStage
from drone_ood.models.heads.ceasc import CEASCHead
from drone_ood.models.heads.dense import DenseHead
from drone_ood.models.heads.guided import GuidedHead
from drone_ood.models.necks.fpn import FPN

TYPICAL_CANDIDATES = 2000
"""About how many position and class pairs pass the score threshold in a VisDrone image."""


def shift_bias(conv: nn.Module, values: Tensor, share: float, threshold: float = 0.0) -> None:
    """Move `conv`'s bias so that `share` of its outputs, now `values`, exceed `threshold`."""
    ordered, below = values.flatten().float().sort().values, round((1 - share) * values.numel())
    margin = 100 if share in (0, 1) else 0  # an empty or full mask must stay so on other images
    cut = ordered[0] - margin if below <= 0 else ordered[below - 1] + margin
    conv.get_parameter("bias").data += threshold - cut


@torch.no_grad()
def set_active(model: Detector, images: Tensor, share: float, sampled: bool = False) -> None:
    """Make each mask keep `share` of the positions of `images`: at inference, or under training's noise."""
    if not isinstance(head := model.head, CEASCHead):
        return
    if isinstance(head, GuidedHead):  # its training has no noise, but a threshold that would vary from step to step
        head.guidance.spread, sampled = 0.0, False
    levels = model.pyramid(images)
    for conv in head.mask_convs():
        logits = torch.cat([conv(level).flatten() for level in levels])
        shift_bias(conv, logits + (torch.rand_like(logits).logit(1e-7) if sampled else -head.cut), share)


@torch.no_grad()
def _candidate_logits(model: Detector, images: Tensor) -> Tensor:
    output = model.eval().head(model.pyramid(images))
    return output.outputs[0] if output.masks is None else output.outputs[0][output.masks.all(0)]


def set_candidates(model: Detector, images: Tensor, count: float = TYPICAL_CANDIDATES) -> None:
    """Make `count` candidates an image pass a one-stage detector's threshold, so that NMS has its usual work."""
    if isinstance(model, OneStage) and (logits := _candidate_logits(model, images)).numel():
        threshold = float(torch.tensor(model.min_score).logit(1e-6))
        shift_bias(model.head.tower(0).predictor, logits, count * len(images) / logits.numel(), threshold)


def count_candidates(model: Detector, images: Tensor) -> float:
    """How many candidates an image pass the score threshold."""
    return int((_candidate_logits(model, images).sigmoid() > model.min_score).sum()) / len(images)


def align_masks(model: Detector) -> None:
    """Give an untrained head's branches the same mask. Trained ones largely agree, and only their overlap detects."""
    masks = model.head.mask_convs() if isinstance(model.head, CEASCHead) else []
    for mask in masks[1:]:
        mask.load_state_dict(masks[0].state_dict())


def dense_twin(model: Detector) -> Detector:
    """A copy of `model` with a dense head of the same shape. It is for timing: its detections mean nothing."""
    twin, head = copy.deepcopy(model), model.head
    twin.head = DenseHead(head.width, head.branches, depth=len(head.tower(0).convs))
    twin.head.to(model.stride_table.device).to(memory_format=torch.channels_last)
    twin.head.load_state_dict(head.state_dict(), strict=False)
    if isinstance(head, GuidedHead) and head.neck_output and isinstance(twin.neck, FPN):
        twin.neck.outputs[0] = copy.deepcopy(head.neck_output)
    return twin
