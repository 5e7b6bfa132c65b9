"""Anchor boxes, and boxes as deltas from them."""

import math
from collections.abc import Sequence
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor, nn

from drone_ood.sparse.layout import Layout

AnchorSide = Annotated[float, Meta(ge=0.1, le=1000)]

_LARGEST_GROWTH = math.log(1000 / 16)


class Anchors(nn.Module):
    """Each aspect ratio at each of `sides`, given in strides, centred on `(x, y) * stride`."""

    halves: Tensor

    def __init__(self, sides: Sequence[float], aspects: Sequence[float] = (0.5, 1.0, 2.0)) -> None:
        super().__init__()
        halves = [(side / 2 / aspect**0.5, side / 2 * aspect**0.5) for aspect in aspects for side in sides]
        self.count = len(halves)
        self.register_buffer("halves", torch.tensor(halves), persistent=False)

    def forward(self, layout: Layout, strides: Tensor, indices: Tensor | None = None) -> Tensor:
        """`[..., 4]` anchors of one image at `indices`, counted position by position. All of them by default."""
        if indices is None:
            indices = torch.arange(len(layout.cells) * self.count, device=layout.device)
        cells, halves = layout.cells[indices // self.count], self.halves[indices % self.count]
        return torch.cat([cells[..., :2] - halves, cells[..., :2] + halves], -1) * strides[cells[..., 2:]]


def encode_deltas(boxes: Tensor, references: Tensor) -> Tensor:
    """The shift of each centre in reference sides, and the log ratio of each side."""
    centres, sides = _centres_and_sides(boxes)
    origins, units = _centres_and_sides(references)
    return torch.cat([(centres - origins) / units, (sides / units).log()], -1)


def decode_deltas(deltas: Tensor, references: Tensor) -> Tensor:
    """The inverse of `encode_deltas`."""
    origins, units = _centres_and_sides(references)
    centres, halves = origins + deltas[..., :2] * units, deltas[..., 2:].clamp(max=_LARGEST_GROWTH).exp() * units / 2
    return torch.cat([centres - halves, centres + halves], -1)


def _centres_and_sides(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
