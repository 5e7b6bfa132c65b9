"""How a sparse head draws its masks in training, and how many positions it is told to keep."""

from typing import Protocol

import torch
from torch import Tensor

from drone_ood.errors import require_number
from drone_ood.sparse.layout import Layout


def gumbel_gate(logits: Tensor) -> Tensor:
    """Sample zeros and ones that carry the gradient of their Gumbel-softmax relaxation at temperature 1."""
    # The difference of two Gumbel variables is logistic.
    soft = (logits + torch.rand_like(logits).logit(1e-7)).sigmoid()
    return (soft >= 0.5) + (soft - soft.detach())


class MaskTarget(Protocol):
    """Decides what share of each level a mask should keep."""

    def __call__(self, positives: Tensor, layout: Layout) -> Tensor:
        """`[levels]` shares, given the `[batch, positions]` that learn an object."""


class LayerwiseAMM:
    """Adaptive multi-layer masking: each level keeps its own share of positive positions."""

    def __call__(self, positives: Tensor, layout: Layout) -> Tensor:
        return layout.level_means(positives)


class GlobalAMM:
    """Every level keeps the whole pyramid's share of positive positions."""

    def __call__(self, positives: Tensor, layout: Layout) -> Tensor:
        return positives.mean().expand(len(layout.shapes))


class FixedRatio:
    """Every level skips the share `ratio` of its positions."""

    def __init__(self, ratio: float) -> None:
        self.ratio = require_number(ratio, "mask.ratio", 0, 1)

    def __call__(self, positives: Tensor, layout: Layout) -> Tensor:
        return positives.new_full((len(layout.shapes),), 1 - self.ratio)
