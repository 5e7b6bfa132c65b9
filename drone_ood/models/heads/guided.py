"""CEASC's towers under one mask that learns straight from the assigner.

The mask needs no gradient from the towers, and the towers need no L_norm, so nothing is computed at an inactive
position in training either.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drone_ood.errors import require_number
from drone_ood.models.heads.base import Branch, HeadOutput
from drone_ood.models.heads.ceasc import CEASCHead
from drone_ood.sparse.backward import Support
from drone_ood.sparse.conv import ActiveRows
from drone_ood.sparse.layout import Layout


class Guidance:
    """How the mask learns. A missed positive costs `weight` times as much as a wasted position.

    In training, each image's threshold drops by a random amount of up to `spread` logits. The towers then know masks of
    every size in that range, and a positive is seldom on only because it was forced, which its shape would give away.
    """

    def __init__(self, weight: float = 8.0, spread: float = 2.0) -> None:
        self.weight, self.spread = require_number(weight, "mask.weight", 1), require_number(spread, "mask.spread")


def _is_finest(segments: Tensor, layout: Layout) -> Tensor:
    return segments[:, None] < layout.batch


class GuidedHead(CEASCHead):
    """The first tower's mask serves every branch. `beta` weighs its loss.

    With `finishes_neck`, the finest level arrives without the neck's output convolution. The mask reads it as it is,
    and the head applies that convolution at the active positions alone.
    """

    def __init__(
        self, width: int, branches: Sequence[Branch], *, mask: Guidance, finishes_neck: bool = False, **shared: Any
    ) -> None:
        super().__init__(width, branches, **shared)
        self.guidance = mask
        for tower in self.towers[1:]:
            del tower.mask
        self.neck_output = nn.Conv2d(width, width, 3, padding=1) if finishes_neck else None
        if self.neck_output:
            nn.init.xavier_uniform_(self.neck_output.weight)

    def infer(self, x: Tensor, layout: Layout, chosen: list[tuple[Tensor, ActiveRows]]) -> HeadOutput:
        if self.neck_output:
            x = torch.where(_is_finest(layout.segments, layout), chosen[0][1].conv(x, self.neck_output, x.clone()), x)
        return super().infer(x, layout, chosen)

    def _learn(
        self, x: Tensor, layout: Layout, logits: list[Tensor], positives: Tensor | None, ignored: Tensor | None
    ) -> HeadOutput:
        if positives is None:
            raise ValueError("A guided mask learns from `positives`, so training must pass them.")
        (logit,), wanted = logits, layout.by_row(positives > 0)
        lowered = self.cut - self.guidance.spread * torch.rand(layout.batch, device=x.device).repeat(len(layout.shapes))
        keep = wanted | (logit >= lowered[layout.segments])
        support = Support(keep, layout)
        if self.neck_output:
            active, ring = support.take(x)
            finest = _is_finest(layout.segments[support.active], layout)
            x = x.index_copy(0, support.active, support.conv(self.neck_output, active, ring).where(finest, active))
        towers = [self.tower(at).learn_sparsely(x, layout, keep, support) for at in range(len(self.towers))]

        counted = 1.0 if ignored is None else ~layout.by_row(ignored)
        weights = torch.where(wanted, 1.0, counted / self.guidance.weight)
        entropy = F.binary_cross_entropy_with_logits(logit, wanted.to(logit.dtype), weights, reduction="sum")
        return HeadOutput(
            [layout.by_image(output) for output, _ in towers],
            layout.by_image(keep).expand(len(towers), -1, -1),
            {"mask": self.beta * entropy / wanted.sum().clamp(min=1)},
            layout.level_means(layout.by_image(wanted)),
            towers[0][1],
        )
