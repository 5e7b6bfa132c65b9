"""Mask policies: where a sparse head computes, and how it learns that."""

import copy
import math
from typing import Annotated, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from msgspec import Meta
from torch import Tensor, nn

from drone_ood.settings import NonNegative, Ratio
from drone_ood.sparse.conv import ActiveRows, TracedRows, active_rows
from drone_ood.sparse.dense import thin_conv
from drone_ood.sparse.layout import Layout


class Selection(NamedTuple):
    """The rows of the packed pyramid that one mask keeps at inference."""

    keep: Tensor
    """`[rows]`."""
    rows: ActiveRows
    overflow: Tensor | None = None
    """How many positions over the threshold a budget left out."""


class MaskPolicy(nn.Conv2d):
    """One mask: its logits, which are a 3x3 convolution, their selection at inference, and its sampling and loss."""

    shared = False
    """Whether the first branch's mask serves every branch."""
    straight_through = True
    """Whether `sample` gives a float gate that needs the tower's gradient. Otherwise the gate is boolean."""

    def __init__(self) -> None:
        super().__init__(1, 1, 3, padding=1, device="meta")
        self.threshold_logit = 0.0
        self.budget: int | None = None
        """The most positions of an image that `select` keeps. With one, no shape depends on the image."""

    def for_branch(self, width: int, threshold: float, start: float) -> "MaskPolicy":
        """A copy with weights of its own, whose bias is at the probability `start`."""
        policy, conv = copy.deepcopy(self), nn.Conv2d(width, 1, 3, padding=1)
        conv.get_parameter("bias").data += math.log(start / (1 - start))
        policy.in_channels, policy.weight, policy.bias = width, conv.weight, conv.bias
        policy.threshold_logit = math.log(threshold / (1 - threshold))
        return policy

    def logits(self, x: Tensor, layout: Layout) -> Tensor:
        """`[rows]`, for the packed pyramid `x`."""
        return thin_conv(x, layout, self)

    def select(self, x: Tensor, layout: Layout, crowded: bool = False) -> Selection:
        """The positions at the threshold or over it, or the top `budget` of those."""
        logits = self.logits(x, layout)
        wanted = logits >= self.threshold_logit
        if self.budget is None:
            return Selection(wanted, active_rows(wanted, x, layout, crowded))
        best, positions = layout.by_image(logits).topk(min(self.budget, sum(layout.areas)))
        top = layout.rows_of(torch.arange(layout.batch).repeat_interleave(best.shape[1]), positions.flatten())
        valid = best.flatten() >= self.threshold_logit
        kept = torch.zeros_like(logits).index_put((top,), valid.float()) > 0
        return Selection(kept, TracedRows(top, layout, valid), (wanted & ~kept).long().sum())

    def sample(self, logits: Tensor, layout: Layout, positives: Tensor | None) -> Tensor:
        """A `[rows]` gate to train under. `positives` is `[batch, positions]`, from 0 to 1."""
        raise NotImplementedError

    def loss(
        self, logits: Tensor, gate: Tensor, layout: Layout, positives: Tensor | None, ignored: Tensor | None
    ) -> tuple[dict[str, Tensor], Tensor | None]:
        """Unweighted terms for the sampled `gate`, and the `[levels]` active ratios that they aim at."""
        raise NotImplementedError

    def calibrate(self, logits: Tensor, training: bool) -> Tensor:
        """Values that are positive where a mask would be on, for setting an untrained one to a given active ratio."""
        return logits - self.threshold_logit


class MaskTarget(Protocol):
    """Decides the active ratio of each level. Given as a head's `mask`, it is the target of a `GumbelMask`."""

    def __call__(self, positives: Tensor, layout: Layout) -> Tensor:
        """`[levels]` ratios, given the `[batch, positions]` that are positive."""


class LayerwiseAMM:
    """Adaptive multi-layer masking: each level keeps its own ratio of positive positions."""

    def __call__(self, positives: Tensor, layout: Layout) -> Tensor:
        return layout.level_means(positives)


class GlobalAMM:
    """Every level keeps the whole pyramid's ratio of positive positions."""

    def __call__(self, positives: Tensor, layout: Layout) -> Tensor:
        return positives.mean().expand(len(layout.shapes))


class FixedRatio:
    """Every level skips `ratio` of its positions."""

    def __init__(self, ratio: Ratio = 0.9) -> None:
        self.ratio = ratio

    def __call__(self, positives: Tensor, layout: Layout) -> Tensor:
        return positives.new_full((len(layout.shapes),), 1 - self.ratio)


def _with_gumbel_noise(logits: Tensor) -> Tensor:
    return logits + torch.rand_like(logits).logit(1e-7)  # the difference of two Gumbel variables is logistic


class GumbelMask(MaskPolicy):
    """CEASC's: a hard Gumbel-softmax sample at temperature 1, pulled to `target`'s active ratios."""

    def __init__(self, target: MaskTarget) -> None:
        super().__init__()
        self.target = target

    def sample(self, logits: Tensor, layout: Layout, positives: Tensor | None) -> Tensor:
        soft = _with_gumbel_noise(logits).sigmoid()
        return (soft >= 0.5) + (soft - soft.detach())

    def loss(
        self, logits: Tensor, gate: Tensor, layout: Layout, positives: Tensor | None, ignored: Tensor | None
    ) -> tuple[dict[str, Tensor], Tensor | None]:
        if positives is None and not isinstance(self.target, FixedRatio):
            return {}, None
        target = self.target(layout.by_image(gate) if positives is None else positives.to(gate.dtype), layout)
        return {"amm": (layout.level_means(layout.by_image(gate)) - target).square().mean()}, target

    def calibrate(self, logits: Tensor, training: bool) -> Tensor:
        return _with_gumbel_noise(logits) if training else super().calibrate(logits, training)


class GuidedMask(MaskPolicy):
    """One mask that learns the assigner's positives, so that training too computes nothing at an inactive position.

    A missed positive costs `weight` times as much as a wasted position. In training, each image's threshold drops by a
    random amount of up to `spread` logits. The towers then know masks of every size in that range, and a positive is
    seldom on only because it was forced, which its shape would give away.
    """

    shared, straight_through = True, False

    def __init__(self, weight: Annotated[float, Meta(ge=1)] = 8.0, spread: NonNegative = 2.0) -> None:
        super().__init__()
        self.pos_weight, self.spread = weight, spread

    def sample(self, logits: Tensor, layout: Layout, positives: Tensor | None) -> Tensor:
        if positives is None:
            raise ValueError("A guided mask learns from `positives`, so training must pass them.")
        drops = self.spread * torch.rand(layout.batch, device=logits.device).repeat(len(layout.shapes))
        keep = layout.by_row(positives > 0) | (logits >= (self.threshold_logit - drops)[layout.segments])
        if not torch.is_autocast_enabled("cpu"):
            return keep
        # oneDNN compiles a product anew for each size, so the next likeliest positions make the count a round one.
        count = min(-(-int(keep.sum()) // 256) * 256, len(keep))
        return keep.index_fill(0, logits.detach().masked_fill(keep, torch.inf).topk(count).indices, True)

    def loss(
        self, logits: Tensor, gate: Tensor, layout: Layout, positives: Tensor | None, ignored: Tensor | None
    ) -> tuple[dict[str, Tensor], Tensor | None]:
        assert positives is not None
        wanted, counted = layout.by_row(positives > 0), 1.0 if ignored is None else ~layout.by_row(ignored)
        weights = torch.where(wanted, 1.0, counted / self.pos_weight)
        entropy = F.binary_cross_entropy_with_logits(logits, wanted.to(logits.dtype), weights, reduction="sum")
        return {"mask": entropy / wanted.sum().clamp(min=1)}, layout.level_means(positives > 0)

    def calibrate(self, logits: Tensor, training: bool) -> Tensor:
        self.spread = 0.0  # or the ratio would vary from step to step
        return super().calibrate(logits, training)


def mask_policies(model: nn.Module) -> list[MaskPolicy]:
    """The policies of a model or a head. A dense one has none."""
    return [module for module in model.modules() if isinstance(module, MaskPolicy)]
