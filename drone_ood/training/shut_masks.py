"""Keeping masks from staying shut.

A Gumbel mask can meet its target by noise alone, with every logit under the threshold, and then inference computes
nothing. Or it can overshoot so far that no sample opens it, and then no gradient reaches it either.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from drone_ood.models.detectors.base import Detector, TrainOutput
from drone_ood.models.heads.masks import mask_policies
from drone_ood.sparse.layout import Layout

_STARVED = 0.1
"""A mask whose samples open less than this fraction of its target is past recovering by itself."""
_REOPENED_RECALL = 0.25
_SHUT_RECALL, _OPENED_RECALL = 0.5, 0.9


def positive_positions(output: TrainOutput) -> Tensor:
    """`[batch, positions]`."""
    return (output.matched_gt_idx >= 0).unflatten(1, (-1, output.priors.anchors.count)).any(2)


@torch.no_grad()
def _shortfalls(model: Detector, features: list[Tensor], positives: Tensor, recall: float) -> Tensor:
    """How far each mask's bias must rise to keep the fraction `recall` of the positives."""
    policies, layout = mask_policies(model), Layout.of(features)
    if not positives.any():
        return torch.zeros(len(policies), device=positives.device)
    x, rows = layout.pack(features), layout.by_row(positives)
    lowest = [each.logits(x, layout)[rows].float().quantile(1 - recall) - each.threshold_logit for each in policies]
    return (-torch.stack(lowest)).clamp(min=0)


def _raise_biases(model: Detector, shifts: Tensor) -> None:
    for policy, shift in zip(mask_policies(model), shifts, strict=True):
        policy.get_parameter("bias").data += shift


def reopen_starved(model: Detector, output: TrainOutput, mean_over_ranks: Callable[[Tensor], Tensor]) -> None:
    """Between steps, give a mask that its samples no longer open some positives back."""
    if output.head.masks is not None and output.head.target is not None and (count := len(mask_policies(model))):
        ratios = output.priors.layout.level_means(output.head.masks[:count]).sum(1)
        shifts = _shortfalls(model, output.features, positive_positions(output), _REOPENED_RECALL)
        _raise_biases(model, mean_over_ranks(shifts * (ratios < _STARVED * output.head.target.sum())))


@torch.no_grad()
def open_for_inference(
    model: Detector, images: Tensor, positives: Tensor, mean_over_ranks: Callable[[Tensor], Tensor]
) -> None:
    """In a copy that is to be scored or stored, make a mask that misses most positives keep nine in ten of them."""
    if mask_policies(model):
        features = model.eval().pyramid(images)
        is_shut = _shortfalls(model, features, positives, _SHUT_RECALL) > 0
        _raise_biases(model, mean_over_ranks(_shortfalls(model, features, positives, _OPENED_RECALL) * is_shut))
