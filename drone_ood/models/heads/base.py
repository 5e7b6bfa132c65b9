"""What a detector asks of a head, and what it gets back."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

from torch import Tensor, nn

from drone_ood.errors import require_count


class Branch(NamedTuple):
    """One tower that a detector needs."""

    name: str
    outputs: int
    bias: float = 0.0
    """The predictor's initial bias."""
    inactive: float = 0.0
    """The output at positions that a sparse head skips."""


class HeadOutput(NamedTuple):
    """Positions run in the order (level, y, x)."""

    outputs: list[Tensor]
    """`[batch, positions, outputs]` for each branch."""
    masks: Tensor | None
    """`[branches, batch, positions]`, true where a branch was computed. None for a dense head."""
    losses: dict[str, Tensor]
    """The head's own weighted loss terms. Empty outside training."""


class Tower(nn.Module):
    """The weights of a branch: 3x3 convolutions with group norms, then a 3x3 predictor. All levels share them."""

    def __init__(self, width: int, depth: int, branch: Branch) -> None:
        super().__init__()
        require_count(depth, "head.depth")
        self.convs = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(depth))
        self.norms = nn.ModuleList(nn.GroupNorm(math.gcd(32, width), width) for _ in range(depth))
        self.predictor = nn.Conv2d(width, branch.outputs, 3, padding=1)
        for conv in (*(conv for conv, _ in self.layers()), self.predictor):
            assert conv.bias is not None
            nn.init.normal_(conv.weight, std=0.01)
            nn.init.constant_(conv.bias, branch.bias if conv is self.predictor else 0.0)

    def layers(self) -> list[tuple[nn.Conv2d, nn.GroupNorm]]:
        """Each convolution with its norm."""
        return cast("list[tuple[nn.Conv2d, nn.GroupNorm]]", list(zip(self.convs, self.norms, strict=True)))

    def macs(self, active: float) -> float:
        """Multiply-accumulates for an average position, when the share `active` of them is computed."""
        return active * (sum(conv.weight.numel() for conv, _ in self.layers()) + self.predictor.weight.numel())


class Head(nn.Module):
    """Turns pyramid levels into one output for each branch and position."""

    towers: nn.ModuleList

    def __init__(self, width: int, branches: Sequence[Branch]) -> None:
        super().__init__()
        self.width, self.branches = width, tuple(branches)
        self.crowded = False
        """Whether the next input is likely to be too busy for sparsity to pay. It affects speed alone."""

    def macs(self, active: Sequence[float]) -> float:
        """Multiply-accumulates for an average position, given the share of positions that each branch computes."""
        return sum(cast("Tower", tower).macs(share) for tower, share in zip(self.towers, active, strict=True))

    def forward(self, levels: Sequence[Tensor], positives: Tensor | None = None) -> HeadOutput:
        """`levels` are `[batch, channels, h, w]`. In training, `positives` is `[batch, positions]` from 0 to 1."""
        raise NotImplementedError
