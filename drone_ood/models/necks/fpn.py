"""Feature pyramid network: Lin et al., CVPR 2017."""

from collections.abc import Sequence
from typing import Any, Literal

import torch.nn.functional as F
from torch import Tensor, nn


class FPN(nn.Module):
    """A map for each of `strides`, with no norm or activation.

    Levels past the coarsest input halve the one before, starting from the last `output` or the last `input` by
    convolution, or by taking every second position with `pool`.
    """

    def __init__(
        self,
        channels: Sequence[int],
        width: int,
        strides: list[int],
        extras: Literal["output", "input", "pool"] = "output",
    ) -> None:
        super().__init__()
        first, levels = {"output": width, "input": channels[-1], "pool": 0}[extras], len(strides)
        self.extras_read_input = extras == "input"
        self.laterals = nn.ModuleList(nn.Conv2d(inputs, width, 1) for inputs in channels)
        self.outputs = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in channels[:levels])
        self.extras = nn.ModuleList(
            nn.Conv2d(width if at else first, width, 3, stride=2, padding=1) if first else nn.MaxPool2d(1, 2)
            for at in range(levels - len(channels))
        )
        for conv in self.modules():
            if isinstance(conv, nn.Conv2d) and conv.bias is not None:
                nn.init.xavier_uniform_(conv.weight)
                nn.init.zeros_(conv.bias)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        levels = self.main_levels(features)
        x = features[-1] if self.extras_read_input else levels[-1]
        return levels + [x := extra(x) for extra in self.extras]

    def main_levels(self, features: Sequence[Tensor]) -> list[Tensor]:
        """The levels that have an input of their own."""
        merged = merge_down([lateral(x) for lateral, x in zip(self.laterals, features, strict=True)])
        return [output(x) for output, x in zip(self.outputs, merged, strict=False)]


class SparseOutputFPN(FPN):
    """An FPN that leaves the output convolution of its finest level to the head."""

    def __init__(self, *args: Any, **shared: Any) -> None:
        super().__init__(*args, **shared)
        self.outputs[0] = nn.Identity()


def merge_down(maps: list[Tensor]) -> list[Tensor]:
    """Add each map, from the coarsest down, to the next finer one after 2x nearest upsampling. Works in place."""
    for fine, coarse in zip(maps[-2::-1], maps[:0:-1], strict=True):
        fine += F.interpolate(coarse, scale_factor=2.0)
    return maps
