"""A one-stage detector as `torch.export` can follow it, for any input size and without branching on a mask."""

import torch
from torch import Tensor, nn

from drone_ood.models.detectors.base import computed_only
from drone_ood.models.detectors.one_stage import OneStage
from drone_ood.models.heads.masks import mask_policies


class TracedDetector(nn.Module):
    """From one padded image to its candidates for NMS.

    With a `budget`, each branch computes that many positions at most, the likeliest first, so every shape is fixed.
    """

    def __init__(self, model: OneStage, budget: int | None) -> None:
        super().__init__()
        self.model, self.is_capped = model, budget is not None or model.caps["candidates"]
        for policy in mask_policies(model):
            policy.budget = budget

    def forward(self, images: Tensor, sizes: Tensor, min_score: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """`[1, candidates, 6]` rows, `min_score`, the active ratio, and the budget's overflow."""
        levels = self.model.pyramid(images.float())
        output = self.model.head(levels)
        active = sizes.new_ones(()) if output.masks is None else output.masks.float().mean()
        overflow = sizes.new_zeros(()) if output.overflow is None else output.overflow
        if self.is_capped:
            return self.model.decode(output, levels, sizes), min_score + 0, active, overflow.long()
        logits = computed_only(output.outputs[0], output.masks).flatten(1)
        # The first pair is always listed, as runtimes differ on empty tensors. NMS drops it by its score.
        index = torch.cat([sizes.new_zeros(1).long(), (logits[0, 1:].sigmoid() > min_score).nonzero()[:, 0] + 1])[None]
        return (
            self.model.decode_at(logits.gather(1, index), index, output, levels, sizes),
            min_score + 0,
            active,
            overflow.long(),
        )
