"""The ordinary head: every tower runs at every position."""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from drone_ood.errors import choose
from drone_ood.models.heads.base import Branch, Depth, Head, HeadOutput, Tower, full_conv, groups_for
from drone_ood.sparse import backend
from drone_ood.sparse.conv import Patches
from drone_ood.sparse.dense import dense_conv
from drone_ood.sparse.layout import Layout
from drone_ood.sparse.norm import group_norm_relu_


class _GroupNorm(nn.GroupNorm):
    """Unlike PyTorch's own, it accepts a level of one position in a batch of one image."""

    def __init__(self, width: int) -> None:
        super().__init__(groups_for(width), width)

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            return torch.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)
        # In half-precision inference the weights stay single, and CUDA does not mix the two.
        return torch.group_norm(x, self.num_groups, self.weight.to(x.dtype), self.bias.to(x.dtype), self.eps)


def _separable_conv(width: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(width, width, 3, padding=1, groups=width, bias=False), nn.Conv2d(width, width, 1))


NORMS: dict[str, Callable[[int], nn.Module]] = {"gn": _GroupNorm, "none": nn.Identity}
CONVS = {"full": full_conv, "separable": _separable_conv}


class DenseTower(Tower):
    """Convolution, norm and ReLU, then the predictor."""

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        """Returns `[rows, outputs]`."""
        layout = Layout.of(levels)
        fusable = isinstance(self.convs[0], nn.Conv2d) and isinstance(self.norms[0], nn.GroupNorm)
        if fusable and not torch.is_grad_enabled() and backend.runs_kernels(levels[0]):
            # PyTorch's CUDA group norm leaves channels-last and comes back, which costs as much as the convolution.
            x = layout.pack(levels)
            for conv, norm in zip(self.convs, self.norms, strict=True):
                assert isinstance(conv, nn.Conv2d) and isinstance(norm, nn.GroupNorm)
                x = group_norm_relu_(dense_conv(x, layout, conv), layout, norm)
            return dense_conv(x, layout, self.predictor)
        return self.forward_train(levels)[0]

    def forward_train(self, levels: Sequence[Tensor]) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """`[rows, outputs]`, and a way to get what the predictor read at some rows."""
        layout = Layout.of(levels)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            levels = [norm(conv(x)).relu_() for x in levels]
        outputs = layout.pack([self.predictor(x) for x in levels])
        return outputs, lambda rows: Patches(layout.neighbours[rows]).gather(layout.pack(levels))


def run_densely(towers: nn.ModuleList, levels: Sequence[Tensor], losses: dict[str, Tensor]) -> HeadOutput:
    """The output of a head whose `towers` are all dense."""
    layout = Layout.of(levels)
    if not towers.training:
        return HeadOutput([layout.by_image(tower(levels)) for tower in towers], None, losses)
    outputs, patches = zip(*(cast("DenseTower", tower).forward_train(levels) for tower in towers), strict=True)
    return HeadOutput([layout.by_image(output) for output in outputs], None, losses, patches=patches[0])


class DenseHead(Head):
    """One dense tower for each branch. `norm="auto"` is whatever the detector usually has."""

    is_sparse = False

    def __init__(
        self, width: int, branches: Sequence[Branch], *, depth: Depth = 4, norm: str = "auto", conv: str = "full"
    ) -> None:
        super().__init__(width, branches)
        layer = choose(CONVS, conv, "head.conv")
        norms = [choose(NORMS, branch.norm if norm == "auto" else norm, "head.norm") for branch in branches]
        self.towers = nn.ModuleList(
            DenseTower(width, depth, branch, kind, layer) for branch, kind in zip(branches, norms, strict=True)
        )

    def forward(
        self, levels: Sequence[Tensor], positives: Tensor | None = None, ignored: Tensor | None = None
    ) -> HeadOutput:
        return run_densely(self.towers, levels, {})
