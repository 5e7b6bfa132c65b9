"""The cells and operations of NAS-DO's and NAS-OoD's search spaces.

Every operation ends in a group norm without weights, so that its mixing weight alone sets its size.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from timm.models.swin_transformer import SwinTransformerBlock
from torch import Tensor, nn

from drone_ood.nas.genotype import Edge, Space, Stage


def norm(width: int, affine: bool = False) -> nn.Module:
    """Group norm, because the paper trains on one image a device."""
    return nn.GroupNorm(max(1, min(32, width // 8)) if width % 32 == 0 else 4, width, affine=affine)


class SwinOperation(nn.Module):
    """A Swin stage between two convolutions that match its width. The first one carries the stride."""

    def __init__(self, width: int, stride: int, stage: Stage, window: int) -> None:
        super().__init__()
        self.enter = nn.Conv2d(width, stage.width, stride, stride)
        self.blocks = nn.Sequential()
        for at in range(stage.depth):
            shape: dict[str, Any] = {
                "num_heads": stage.heads,
                "window_size": window,
                "shift_size": at % 2 * (window // 2),
            }
            self.blocks.append(
                SwinTransformerBlock(stage.width, (window, window), always_partition=True, dynamic_mask=True, **shape)
            )
        self.leave = nn.Sequential(nn.Conv2d(stage.width, width, 1), norm(width))

    def forward(self, x: Tensor) -> Tensor:
        return self.leave(self.blocks(self.enter(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2))


def _separable(width: int, kernel: int, stride: int, dilation: int = 1) -> nn.Module:
    depthwise = nn.Conv2d(width, width, kernel, stride, dilation * (kernel // 2), dilation, width, bias=False)
    return nn.Sequential(nn.ReLU(), depthwise, nn.Conv2d(width, width, 1, bias=False), norm(width))


def _operation(edge: Edge, width: int, reduces: bool, space: Space) -> nn.Module:
    stride = 2 if reduces and edge.input < 2 else 1
    if edge.operation.startswith("swin"):
        assert space.window is not None
        return SwinOperation(width, stride, getattr(space, edge.operation), space.window)
    if edge.operation.endswith("pool"):
        pool = nn.MaxPool2d if edge.operation == "max_pool" else partial(nn.AvgPool2d, count_include_pad=False)
        return nn.Sequential(pool(3, stride, 1), norm(width))
    if edge.operation.startswith("dilated"):
        return _separable(width, int(edge.operation[-1]), stride, dilation=2)
    if edge.operation.startswith("separable"):  # which DARTS applies twice
        return nn.Sequential(*(_separable(width, int(edge.operation[-1]), each) for each in (stride, 1)))
    return nn.Sequential(nn.Conv2d(width, width, 2, 2), norm(width)) if stride == 2 else norm(width)


def _key(node: int, edge: Edge) -> str:
    return f"{node}_{edge.input}_{edge.operation}"


class Cell(nn.Module):
    """Reads the two cells before it. Its nodes are concatenated and projected to `width`.

    It holds the operations of `edges`, which lists what each node may run.
    """

    def __init__(
        self, inputs: tuple[int, int], width: int, reduces: bool, edges: Sequence[Iterable[Edge]], space: Space
    ) -> None:
        super().__init__()
        inner, lag = width // 2, inputs[1] // inputs[0]  # a narrower input is also a finer one
        self.prepare = nn.ModuleList(
            nn.Sequential(nn.Conv2d(channels, inner, step, step), norm(inner, affine=True), nn.GELU())
            for channels, step in zip(inputs, (lag, 1), strict=True)
        )
        self.operations = nn.ModuleDict(
            {
                _key(node, edge): _operation(edge, inner, reduces, space)
                for node, own in enumerate(edges)
                for edge in own
            }
        )
        self.project = nn.Sequential(nn.Conv2d(len(edges) * inner, width, 1, bias=False), norm(width, affine=True))

    def forward(self, inputs: Sequence[Tensor], edges: Sequence[Sequence[Edge]], weights: Tensor) -> Tensor:
        """Run each node's `edges` and nothing else, mixed by `[nodes, edges]` weights."""
        states = [prepare(x) for prepare, x in zip(self.prepare, inputs, strict=True)]
        for node, (own, mix) in enumerate(zip(edges, weights, strict=True)):
            first, second = (self.operations[_key(node, edge)](states[edge.input]) for edge in own)
            states.append(torch.addcmul(first * mix[0], second, mix[1]))
        return self.project(torch.cat(states[2:], 1))
