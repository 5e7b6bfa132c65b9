"""Ways to compute the context G from the pyramid (CEASC's Tables 5 and C)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drone_ood.sparse.dense import linear
from drone_ood.sparse.layout import Layout


class Context(nn.Module):
    """The pyramid itself. A subclass changes `level`, which sees one level at a time."""

    def __init__(self, width: int) -> None:
        super().__init__()

    def forward(self, x: Tensor, layout: Layout, mask: Tensor) -> Tensor:
        """`[rows, channels]` for packed features and a `[rows]` mask."""
        levels = zip(layout.unpack(x), layout.unpack(mask[:, None].to(x.dtype)), strict=True)
        return layout.pack([self.level(*pair) for pair in levels]).to(x.dtype)

    def level(self, x: Tensor, mask: Tensor) -> Tensor:
        """G for one `[batch, channels, h, w]` level, whose mask is `[batch, 1, h, w]`."""
        return x


class Pointwise(Context):
    """A 1x1 convolution, which is the paper's choice."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.conv = nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor, layout: Layout, mask: Tensor) -> Tensor:
        return linear(x, self.conv.weight.flatten(1), self.conv.bias)

    def level(self, x: Tensor, mask: Tensor) -> Tensor:
        return self.conv(x)


class Conv3x3(Context):
    """A 3x3 convolution."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.conv = nn.Conv2d(width, width, 3, padding=1)

    def level(self, x: Tensor, mask: Tensor) -> Tensor:
        return self.conv(x)


class Ghost(Context):
    """Han et al., CVPR 2020: half the channels from a 3x3 convolution, and the rest depth-wise from those."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        half = (width + 1) // 2
        self.primary, self.cheap = (
            nn.Conv2d(width, half, 3, padding=1),
            nn.Conv2d(half, half, 3, padding=1, groups=half),
        )

    def level(self, x: Tensor, mask: Tensor) -> Tensor:
        primary = self.primary(x)
        return torch.cat([primary, self.cheap(primary)], 1)[:, : x.shape[1]]


class CBAM(Context):
    """Woo et al., ECCV 2018: channel attention, then spatial attention."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        hidden = max(width // 16, 4)
        self.channels = nn.Sequential(nn.Conv2d(width, hidden, 1), nn.ReLU(), nn.Conv2d(hidden, width, 1))
        self.space = nn.Conv2d(2, 1, 7, padding=3)

    def level(self, x: Tensor, mask: Tensor) -> Tensor:
        x = x * (self.channels(x.mean((2, 3), keepdim=True)) + self.channels(x.amax((2, 3), keepdim=True))).sigmoid()
        return x * self.space(torch.cat([x.mean(1, keepdim=True), x.amax(1, keepdim=True)], 1)).sigmoid()


class CrissCross(Context):
    """Huang et al., ICCV 2019: each position attends to its own row and column."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.sizes = [width // 8, width // 8, width]
        self.project = nn.Conv2d(width, sum(self.sizes), 1)
        self.gain = nn.Parameter(torch.zeros(1))

    def level(self, x: Tensor, mask: Tensor) -> Tensor:
        query, key, value = self.project(x).split(self.sizes, 1)
        height, width = x.shape[2:]
        itself = torch.eye(height, dtype=torch.bool, device=x.device)[:, None]  # its row already counts it
        column = torch.einsum("bcyx,bcvx->byxv", query, key).masked_fill(itself, -torch.inf)
        weights = torch.cat([column, torch.einsum("bcyx,bcyu->byxu", query, key)], 3).softmax(3)
        column, row = weights.split([height, width], 3)
        gathered = torch.einsum("byxv,bcvx->bcyx", column, value) + torch.einsum("byxu,bcyu->bcyx", row, value)
        return x + self.gain * gathered


class Interpolation(Context):
    """Xie et al., ECCV 2020: a skipped position is a Gaussian-weighted mean of the active ones within seven cells."""

    RADIUS = 7

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.sharpness = nn.Parameter(torch.full((1,), 0.5))

    def level(self, x: Tensor, mask: Tensor) -> Tensor:
        offsets = torch.arange(-self.RADIUS, self.RADIUS + 1, device=x.device)
        spread = torch.cat([x * mask, mask], 1)
        taps = (-(self.sharpness * offsets).square()).exp().to(x.dtype).expand(spread.shape[1], 1, 1, -1)
        spread = F.conv2d(spread, taps, padding=(0, self.RADIUS), groups=len(taps))
        spread = F.conv2d(spread, taps.mT, padding=(self.RADIUS, 0), groups=len(taps))
        return torch.lerp(spread[:, :-1] / (spread[:, -1:] + 1e-3), x, mask)


CONTEXTS: dict[str, type[Context]] = {
    "pointwise": Pointwise,
    "conv3x3": Conv3x3,
    "ghost": Ghost,
    "cbam": CBAM,
    "criss_cross": CrissCross,
    "interpolation": Interpolation,
}
