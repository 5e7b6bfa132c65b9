"""Products and convolutions over every row of a packed pyramid."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drone_ood.sparse.layout import PADDED_TAPS, Layout

_LARGE_PRODUCT = 2**25


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` for `[rows, inputs]`.

    On a CPU a large product runs as a 1x1 convolution: that reaches oneDNN, which is twice as fast as MKL on AMD.
    """
    if x.device.type != "cpu" or torch.compiler.is_exporting() or len(x) * weight.numel() < _LARGE_PRODUCT:
        return F.linear(x, weight, bias)
    image = x.view(1, len(x), 1, -1).permute(0, 3, 1, 2)
    return F.conv2d(image, weight[:, :, None, None], bias).permute(0, 2, 3, 1).flatten(0, 2)


def tap_matrix(weight: Tensor) -> Tensor:
    """A 3x3 kernel as `[outputs, 9 * inputs]`, tap by tap. Free for channels-last weights."""
    return weight.permute(0, 2, 3, 1).flatten(1).contiguous()


@torch.no_grad()
def dense_conv(x: Tensor, layout: Layout, conv: nn.Conv2d) -> Tensor:
    """A 3x3 convolution of every row, with no gradient."""
    assert conv.bias is not None
    weight, bias = conv.weight.to(x.dtype), conv.bias.to(x.dtype)[:, None, None]
    out = x.new_empty(len(x), conv.out_channels)
    for level, part in zip(layout.unpack(x), layout.unpack(out), strict=True):
        torch.add(F.conv2d(level, weight, padding=1), bias, out=part)
    return out


def thin_conv(x: Tensor, layout: Layout, conv: nn.Conv2d) -> Tensor:
    """A 3x3 convolution with one output, as `[rows]` in at least single precision.

    One thin product gives every row's nine tap terms, which are then summed over neighbours. A convolution routine
    would pad the single output to its vector width and do nine times the work.
    """
    assert conv.bias is not None
    taps = F.pad(tap_matrix(conv.weight).view(9, -1), (0, 0, 0, PADDED_TAPS - 9))
    if torch.compiler.is_exporting():  # a graph for any size would build the table for every image
        pick = torch.eye(PADDED_TAPS, 9).view(1, -1, 3, 3)
        levels = layout.unpack(F.linear(x, taps).float())
        return layout.pack([F.conv2d(part, pick, padding=1) for part in levels])[:, 0] + conv.bias
    terms = F.linear(x, taps).flatten().index_select(0, layout.tap_sources)
    return terms.view(-1, 9).sum(1, dtype=torch.promote_types(x.dtype, torch.float32)) + conv.bias
