"""The interface between a detector and its head."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple, cast

import torch
from msgspec import Meta
from torch import Tensor, nn

from drone_ood.errors import InputError


class Branch(NamedTuple):
    """One tower that a detector needs. A number stands for the same value at every output."""

    name: str
    outputs: int
    bias: float | tuple[float, ...] = 0.0
    """The predictor's initial bias."""
    inactive: float | tuple[float, ...] = 0.0
    """The output at positions that a sparse head skips."""
    norm: str = "gn"
    """The norm of this detector's usual dense tower: `gn` or `none`."""


class HeadOutput(NamedTuple):
    """Positions run in the order (level, y, x)."""

    outputs: list[Tensor]
    """`[batch, positions, outputs]` for each branch."""
    masks: Tensor | None
    """`[branches, batch, positions]`, true where a branch was computed. None if all of them were."""
    losses: dict[str, Tensor]
    """The head's own weighted loss terms. Empty outside training."""
    target: Tensor | None = None
    """`[levels]`: the active ratio that training pulls the masks to."""
    patches: Callable[[Tensor], Tensor] | None = None
    """In training: what the first branch's predictor read at computed rows of the layout, as `[n, 9 * channels]`."""
    overflow: Tensor | None = None
    """How many positions over the threshold a mask's budget left out."""


Depth = Annotated[int, Meta(ge=1, le=32)]


def groups_for(width: int) -> int:
    """32 groups, or the most that divide `width`."""
    return math.gcd(32, width)


def full_conv(width: int) -> nn.Module:
    """The usual layer of a tower."""
    conv = nn.Conv2d(width, width, 3, padding=1)
    nn.init.normal_(conv.weight, std=0.01)
    nn.init.zeros_(conv.get_parameter("bias"))
    return conv


class Tower(nn.Module):
    """The weights of a branch: convolutions with norms, then a 3x3 predictor. All levels share them."""

    inactive: Tensor

    def __init__(
        self,
        width: int,
        depth: int,
        branch: Branch,
        norm: Callable[[int], nn.Module],
        conv: Callable[[int], nn.Module] = full_conv,
    ) -> None:
        super().__init__()
        self.convs = nn.ModuleList(conv(width) for _ in range(depth))
        self.norms = nn.ModuleList(norm(width) for _ in range(depth))
        self.predictor = nn.Conv2d(width, branch.outputs, 3, padding=1)
        nn.init.normal_(self.predictor.weight, std=0.01)
        self.predictor.get_parameter("bias").data[:] = torch.tensor(branch.bias)
        self.register_buffer("inactive", torch.zeros(branch.outputs) + torch.tensor(branch.inactive), persistent=False)

    def inactive_outputs(self, x: Tensor) -> Tensor:
        """`[rows, outputs]` as if every row of `x` were skipped."""
        return self.inactive.to(x.dtype).expand(x.shape[0], -1).clone(memory_format=torch.contiguous_format)


class Head(nn.Module):
    """Turns pyramid levels into one output for each branch and position."""

    towers: nn.ModuleList
    is_sparse = True

    def __init__(self, width: int, branches: Sequence[Branch]) -> None:
        super().__init__()
        self.width, self.branches = width, tuple(branches)
        self.crowded = False
        """Whether the next input is likely to be too busy for sparsity to pay. It affects speed alone."""

    def tower(self, branch: int) -> Tower:
        """The weights of a branch. The first is the one that classifies."""
        return cast("Tower", self.towers[branch])

    def check_levels(self, count: int) -> None:
        """Refuse a pyramid of `count` levels if this head cannot use it."""

    def finish_neck(self) -> None:
        """Take over the output convolution of the neck's finest level."""
        raise InputError("neck=sparse_p2 leaves a convolution to the head, which takes head=ceasc mask=guided.")

    def similarity(self, level: Tensor) -> Tensor | None:
        """`[layers, batch, h, w]` cosines between sparse and dense features, if the head trains them to be alike."""
        return None

    def forward(
        self, levels: Sequence[Tensor], positives: Tensor | None = None, ignored: Tensor | None = None
    ) -> HeadOutput:
        """`levels` are `[batch, channels, h, w]`.

        In training, `positives` is `[batch, positions]` from 0 to 1, and `ignored` marks what is not known to be empty.
        """
        raise NotImplementedError
