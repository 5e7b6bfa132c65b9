"""Anchor boxes, matching them to objects by IoU, and boxes as offsets from them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchvision.ops import box_iou

from drone_ood.sparse.layout import Layout
from drone_ood.structures import Targets

BACKGROUND, UNDECIDED = -1, -2

_ASPECTS = (0.5, 1.0, 2.0)
_LARGEST_GROWTH = math.log(1000 / 16)
_PAIRS_AT_ONCE = 2**24


class Anchors(nn.Module):
    """Three aspects at each of `sides`, given in strides, centred on `(x, y) * stride`."""

    halves: Tensor

    def __init__(self, sides: Sequence[float]) -> None:
        super().__init__()
        halves = [(side / 2 / aspect**0.5, side / 2 * aspect**0.5) for aspect in _ASPECTS for side in sides]
        self.register_buffer("halves", torch.tensor(halves), persistent=False)

    def forward(self, layout: Layout, strides: Tensor, indices: Tensor | None = None) -> Tensor:
        """`[..., 4]` anchors of one image at `indices`, counted position by position. All of them by default."""
        if indices is None:
            indices = torch.arange(len(layout.cells) * len(self.halves), device=layout.device)
        cells, halves = layout.cells[indices // len(self.halves)], self.halves[indices % len(self.halves)]
        return torch.cat([cells[..., :2] - halves, cells[..., :2] + halves], -1) * strides[cells[..., 2:]]


def match(boxes: Tensor, anchors: Tensor, low: float, high: float, rescue: float | None = None) -> Tensor:
    """Each anchor's best box if their IoU reaches `high`, `BACKGROUND` under `low`, and `UNDECIDED` between.

    A box's best anchors also count as matched if they reach `rescue`. Memory is bounded for any number of boxes.
    """
    best, owner = anchors.new_zeros(len(anchors)), torch.zeros(len(anchors), dtype=torch.long, device=anchors.device)
    rescued = torch.zeros_like(best, dtype=torch.bool)
    step = max(1, _PAIRS_AT_ONCE // max(len(anchors), 1))
    for start in range(0, len(boxes), step):
        iou = box_iou(boxes[start : start + step], anchors)
        value, index = iou.max(0)
        best, owner = torch.maximum(best, value), torch.where(value > best, index + start, owner)
        if rescue is not None:
            rescued |= (iou >= iou.amax(1, keepdim=True).clamp(min=max(rescue, 1e-9))).any(0)
    return torch.where(rescued | (best >= high), owner, torch.where(best < low, BACKGROUND, UNDECIDED))


def match_batch(targets: Targets, batch: int, anchors: Tensor, low: float, high: float, rescue: float) -> Tensor:
    """`[batch, anchors]`: `match` for each image, with boxes numbered over the whole batch."""
    matches = []
    for start, end in targets.spans(batch):
        own = match(targets.boxes[start:end], anchors, low, high, rescue)
        matches.append(torch.where(own >= 0, own + start, own))
    return torch.stack(matches)


def to_offsets(boxes: Tensor, references: Tensor) -> Tensor:
    """The shift of each centre in reference sides, and the log ratio of each side."""
    centres, sides = _centres_and_sides(boxes)
    origins, units = _centres_and_sides(references)
    return torch.cat([(centres - origins) / units, (sides / units).log()], -1)


def from_offsets(offsets: Tensor, references: Tensor) -> Tensor:
    """The inverse of `to_offsets`."""
    origins, units = _centres_and_sides(references)
    centres, halves = origins + offsets[..., :2] * units, offsets[..., 2:].clamp(max=_LARGEST_GROWTH).exp() * units / 2
    return torch.cat([centres - halves, centres + halves], -1)


def _centres_and_sides(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
