"""NAS-FPN: Ghiasi et al., CVPR 2019. Its norms are group norms, so that it trains on one image a device."""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from drone_ood.errors import InputError
from drone_ood.models.heads.base import Depth


def _conv(inputs: int, width: int, size: int) -> list[nn.Module]:
    # Groups of several channels keep the statistics defined on a level of one position.
    return [nn.Conv2d(inputs, width, size, padding=size // 2, bias=False), nn.GroupNorm(math.gcd(8, width // 2), width)]


def _resized(x: Tensor, like: Tensor) -> Tensor:
    if x.shape[2] * x.shape[3] > like.shape[2] * like.shape[3]:
        return F.adaptive_max_pool2d(x, list(like.shape[2:]))
    return x if x.shape == like.shape else F.interpolate(x, like.shape[2:])


def _attend(x: Tensor, guide: Tensor, like: Tensor) -> Tensor:
    """The paper's global pooling: `guide` plus `x` weighted by `guide`'s mean."""
    x, guide = _resized(x, like), _resized(guide, like)
    return guide + guide.mean((2, 3), keepdim=True).sigmoid() * x


class _Stack(nn.ModuleList):
    """The seven merging cells that the search found."""

    def __init__(self, width: int) -> None:
        super().__init__(nn.Sequential(nn.ReLU(), *_conv(width, width, 3)) for _ in range(7))

    def forward(self, levels: Sequence[Tensor]) -> list[Tensor]:
        p3, p4, p5, p6, p7 = levels
        middle = self[1](self[0](_attend(p6, p4, p4)) + p4)
        p3 = self[2](_resized(middle, p3) + p3)
        p4 = self[3](_resized(p3, p4) + middle)
        p5 = self[4](p5 + _attend(p4, p3, p5))
        p7 = self[5](p7 + _attend(p5, middle, p7))
        return [p3, p4, p5, self[6](_attend(p7, p5, p6)), p7]


class NASFPN(nn.Module):
    """Five levels from three inputs, merged `stacks` times."""

    def __init__(self, channels: Sequence[int], width: int, strides: list[int], stacks: Depth = 7) -> None:
        super().__init__()
        if (len(channels), len(strides)) != (3, 5):
            raise InputError("neck=nas_fpn was searched for neck.strides=[8,16,32,64,128], and has no other form.")
        self.laterals = nn.ModuleList(nn.Sequential(*_conv(inputs, width, 1)) for inputs in channels)
        self.extras = nn.ModuleList(
            nn.Sequential(*_conv(width, width, 1), nn.MaxPool2d(2, ceil_mode=True)) for _ in "67"
        )
        self.stacks = nn.Sequential(*(_Stack(width) for _ in range(stacks)))

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        levels = [lateral(x) for lateral, x in zip(self.laterals, features, strict=True)]
        for extra in self.extras:
            levels.append(extra(levels[-1]))
        return self.stacks(levels)
