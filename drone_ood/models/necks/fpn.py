"""Feature pyramid network: Lin et al., CVPR 2017."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn


class FPN(nn.Module):
    """One level for each input, then `extra` coarser ones from stride-2 convolutions. It has no norm or activation."""

    def __init__(self, channels: Sequence[int], width: int, extra: int) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(nn.Conv2d(inputs, width, 1) for inputs in channels)
        self.outputs = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in channels)
        self.extras = nn.ModuleList(nn.Conv2d(width, width, 3, stride=2, padding=1) for _ in range(extra))
        for conv in self.modules():
            if isinstance(conv, nn.Conv2d) and conv.bias is not None:
                nn.init.xavier_uniform_(conv.weight)
                nn.init.zeros_(conv.bias)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        merged = merge_down([lateral(x) for lateral, x in zip(self.laterals, features, strict=True)])
        levels = [output(x) for output, x in zip(self.outputs, merged, strict=True)]
        for extra in self.extras:
            levels.append(extra(levels[-1]))
        return levels


def merge_down(maps: list[Tensor]) -> list[Tensor]:
    """Add each map, from the coarsest down, to the next finer one after 2x nearest upsampling. Works in place."""
    for fine, coarse in zip(maps[-2::-1], maps[:0:-1], strict=True):
        fine += F.interpolate(coarse, scale_factor=2.0)
    return maps
