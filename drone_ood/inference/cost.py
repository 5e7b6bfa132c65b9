"""Counting multiply-accumulates, which the CEASC paper calls FLOPs."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from drone_ood.models.detectors.base import Detector


def count_macs(model: Detector, images: Tensor, active: Sequence[float] | None = None) -> dict[str, float]:
    """The backbone's, neck's and head's cost for one image, given each branch's active share (default: all).

    It counts the model as trained, before any folding, as the paper does.
    """
    shapes_only = copy.deepcopy(model).to("meta").eval()
    costs, x = {}, torch.empty_like(images[:1], device="meta")
    for part in ("backbone", "neck"):
        with FlopCounterMode(display=False) as counter:
            x = shapes_only.get_submodule(part)(x)
        costs[part] = counter.get_total_flops() / 2
    positions = sum(height * width for height, width in model.level_shapes(images))
    return costs | {"head": positions * model.head.macs(active or [1.0] * len(model.head.branches))}
