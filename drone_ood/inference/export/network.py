"""A one-stage detector as `torch.export` can follow it, for any input size and without branching on a mask."""

import torch
from torch import Tensor, nn

from drone_ood.models.detectors.base import computed_only
from drone_ood.models.detectors.one_stage import OneStage
from drone_ood.models.heads.masks import mask_policies


class TracedDetector(nn.Module):
    """From padded `[batch, height, width, 3]` images to their candidates for NMS.

    With a `budget`, each branch computes that many positions at most, the likeliest first, so every shape is fixed.
    """

    def __init__(self, model: OneStage, budget: int | None) -> None:
        super().__init__()
        self.model, self.is_capped = model, budget is not None or model.caps["candidates"]
        for policy in mask_policies(model):
            policy.budget = budget

    def forward(self, pixels: Tensor, sizes: Tensor, min_score: Tensor) -> tuple[Tensor, ...]:
        """`[batch, candidates, 6]` rows, `min_score`, each image's cutoff, the active ratio and the overflow."""
        levels = self.model.pyramid(pixels.permute(0, 3, 1, 2).to(self.model.backbone.mean.dtype))
        # The head's shapes come from the input's. OpenVINO drops the bias of an int8 layer whose shape is read.
        sides = [[(side + stride - 1) // stride for side in pixels.shape[1:3]] for stride in self.model.strides]
        levels = [level.reshape(*level.shape[:2], *own) for level, own in zip(levels, sides, strict=True)]
        output = self.model.head(levels)
        active = sizes.new_ones(()) if output.masks is None else output.masks.float().mean()
        overflow = sizes.new_zeros(()) if output.overflow is None else output.overflow
        if self.is_capped:
            rows = self.model.decode(output, levels, sizes)
            cutoffs = rows[:, -1, 4]
        else:
            logits = computed_only(self.model.score_logits(output), output.masks).flatten(1)
            passes = logits[:, 1:].float().sigmoid() > min_score
            # The first pair is always listed, as runtimes differ on empty tensors. NMS drops it by its score.
            found = (passes[0] if len(passes) == 1 else passes.any(0)).nonzero()[:, 0] + 1
            index = torch.cat([found.new_zeros(1), found]).expand(len(logits), -1)
            rows, cutoffs = self.model.decode_at(logits.gather(1, index), index, output, levels, sizes), sizes[:, 0] * 0
        return rows, min_score + 0, cutoffs, active, overflow.long()
