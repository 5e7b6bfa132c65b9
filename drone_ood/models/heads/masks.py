"""How a sparse head draws its masks in training, and how many positions it is told to keep."""

import torch
from torch import Tensor


def gumbel_gate(logits: Tensor) -> Tensor:
    """Sample zeros and ones that carry the gradient of their Gumbel-softmax relaxation at temperature 1."""
    # The difference of two Gumbel variables is logistic.
    soft = (logits + torch.rand_like(logits).logit(1e-7)).sigmoid()
    return (soft >= 0.5) + (soft - soft.detach())


class LayerwiseAMM:
    """Adaptive multi-layer masking: each level's active share is pulled to its share of positive positions."""

    def __call__(self, active: Tensor, positive: Tensor) -> Tensor:
        """The loss for `[branches, levels]` active shares and `[levels]` positive shares."""
        return (active - positive).square().mean()
