"""Making untrained models do the amount of work that trained ones do, so that timing them is fair."""

import copy
from itertools import pairwise

import torch
from torch import Tensor, nn

from drone_ood.models.detectors.base import Detector
from drone_ood.models.detectors.one_stage import OneStage
from drone_ood.models.heads.dense import DenseHead
from drone_ood.models.heads.masks import mask_policies
from drone_ood.models.necks.fpn import SparseOutputFPN

TYPICAL_CANDIDATES = 2000
"""About how many position and class pairs pass the score threshold in a VisDrone image."""


def shift_bias(conv: nn.Module, values: Tensor, ratio: float, threshold: float = 0.0) -> None:
    """Move `conv`'s bias so that `ratio` of its outputs, now `values`, exceed `threshold`."""
    ordered, below = values.flatten().float().sort().values, round((1 - ratio) * values.numel())
    margin = 100 if ratio in (0, 1) else 0  # an empty or full mask must stay so on other images
    boundary = ordered[0] - margin if below <= 0 else ordered[below - 1] + margin
    conv.get_parameter("bias").data += threshold - boundary


@torch.no_grad()
def set_active(model: Detector, images: Tensor, ratio: float, training: bool = False) -> None:
    """Make each mask keep `ratio` of the positions of `images`: at inference, or under training's noise."""
    levels = model.pyramid(images)
    for policy in mask_policies(model):
        shift_bias(policy, policy.calibrate(torch.cat([policy(level).flatten() for level in levels]), training), ratio)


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
    for previous, policy in pairwise(mask_policies(model)):
        policy.load_state_dict(previous.state_dict())


def dense_twin(model: Detector) -> Detector:
    """A copy of `model` with a dense head of the same shape. It is for timing: its detections mean nothing."""
    twin, head = copy.deepcopy(model), model.head
    twin.head = DenseHead(head.width, head.branches, depth=len(head.tower(0).convs))
    twin.head.to(model.stride_table.device).to(memory_format=torch.channels_last)
    twin.head.load_state_dict(head.state_dict(), strict=False)
    if isinstance(twin.neck, SparseOutputFPN):
        twin.neck.outputs[0] = copy.deepcopy(head.get_submodule("neck_output"))
    return twin


def with_dense_twin(model: Detector) -> dict[str, Detector]:
    """The models that a benchmark compares, by name."""
    return {"dense": dense_twin(model), "sparse": model} if model.head.is_sparse else {"dense": model}
