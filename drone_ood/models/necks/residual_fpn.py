"""A top-down pyramid with residual blocks on each level, for backbones whose fine levels are shallow."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from drone_ood.models.heads.base import Depth


def _conv_bn(in_channels: int, out_channels: int, kernel_size: int, gain: float = 1.0) -> nn.Sequential:
    norm = nn.BatchNorm2d(out_channels, momentum=0.03)
    nn.init.constant_(norm.weight, gain)
    return nn.Sequential(nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False), norm)


class _Bottleneck(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.reduce, self.expand = _conv_bn(width, width // 2, 3), _conv_bn(width // 2, width, 3, gain=0.3)
        self.act = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        y = self.expand(self.act(self.reduce(x)))
        y += x
        return self.act(y)


class ResidualFPN(nn.Module):
    """Each level passes through `depth` blocks before the next finer one reads it. Levels past stride 32 are pooled."""

    def __init__(self, channels: Sequence[int], width: int, strides: list[int], depth: Depth = 2) -> None:
        super().__init__()
        self.num_levels = len(strides)
        self.laterals = nn.ModuleList(_conv_bn(in_channels, width, 1) for in_channels in channels)
        self.stages = nn.ModuleList(nn.Sequential(*(_Bottleneck(width) for _ in range(depth))) for _ in channels)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        levels: list[Tensor] = []
        for at in reversed(range(len(self.stages))):
            x = self.laterals[at](features[at])
            if levels:
                x += F.interpolate(levels[0], scale_factor=2.0)
            levels.insert(0, self.stages[at](x))
        while len(levels) < self.num_levels:
            levels.append(F.max_pool2d(levels[-1], 1, 2))
        return levels[: self.num_levels]
