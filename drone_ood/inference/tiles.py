"""Detecting in a large photo tile by tile, at its own resolution."""

from itertools import product

import numpy as np
import torch
from torch import Tensor

from drone_ood.boxes import nms, one_for_each_object, paired_iou, touching_pairs
from drone_ood.structures import Detections

_OVERLAP = 0.2
_AGREEMENT = 0.5
_LOOSE_AGREEMENT = 0.3
_EDGE = 2.0
"""A box this close to a tile's inner edge may have been cut by it."""


def tile_windows(size: tuple[int, int], tile: int) -> list[tuple[int, int, int, int]]:
    """Equal windows that cover an image and overlap by at least a fifth."""
    spans = []
    for length in size:
        side = min(tile, length)
        count = 1 + int(np.ceil((length - side) / (side * (1 - _OVERLAP))))
        spans.append(
            [(start, start + side) for start in np.linspace(0, length - side, count).round().astype(int).tolist()]
        )
    return [(left, top, right, bottom) for (top, bottom), (left, right) in product(spans[1], spans[0])]


def merge_tiles(
    parts: list[Detections],
    windows: list[tuple[int, int, int, int]],
    size: tuple[int, int],
    iou: float,
    by_class: bool = True,
) -> Detections:
    """Join each window's detections in the image's pixels, best first.

    A box that a tile cut is dropped if another tile saw the object whole. Otherwise it is joined with its other pieces.
    Unless it goes `by_class`, each object keeps one box, whichever classes the tiles gave it.
    """
    (boxes, scores, labels), frames = _gathered(parts, windows)
    truncated = (cut := _cut_sides(boxes, frames, size)).any(1)
    if not by_class:  # a piece that another tile saw more of is no object, whatever it was taken for
        kept = ~_is_seen_better(boxes, cut, torch.tensor(windows), size)
        boxes, scores, labels, frames, truncated = (each[kept] for each in (boxes, scores, labels, frames, truncated))

    objects = _objects(boxes, frames, labels if by_class else torch.zeros_like(labels), truncated, not by_class)
    seen_whole = torch.zeros_like(truncated).index_fill_(0, objects[~truncated], True)[objects]
    hulls = _over_objects(boxes[:, :2], objects, "amin"), _over_objects(boxes[:, 2:], objects, "amax")
    boxes = torch.where(seen_whole[:, None], boxes, torch.cat(hulls, 1))
    # The best whole box inherits its pieces' score, so that a doubtful view does not hide a confident one.
    whole = scores.masked_fill(truncated, 0)
    scores = torch.where(whole == _over_objects(whole, objects, "amax"), _over_objects(scores, objects, "amax"), scores)
    kept = (~(truncated & seen_whole)).nonzero()[:, 0]
    if by_class:
        return Detections(boxes, scores, labels).take(kept[nms(boxes[kept], scores[kept], labels[kept], iou)])
    kept = kept[scores[kept].argsort(descending=True, stable=True)]
    kept = kept[np.unique(objects[kept], return_index=True)[1]]
    return Detections(boxes, scores, labels).take(kept[one_for_each_object(boxes[kept], scores[kept], iou)])


def _over_objects(values: Tensor, objects: Tensor, how: str) -> Tensor:
    """For each box, the least or greatest of `values` among the boxes of its object."""
    index = objects[:, None].expand_as(values) if values.ndim > 1 else objects
    return values.scatter_reduce(0, index, values, how, include_self=False)[objects]


def _gathered(parts: list[Detections], windows: list[tuple[int, int, int, int]]) -> tuple[Detections, Tensor]:
    """All detections in the image's pixels, and each one's window."""
    frames = torch.tensor(windows).repeat_interleave(torch.tensor([len(part.scores) for part in parts]), 0)
    boxes, scores, labels = (torch.cat(each) for each in zip(*parts, strict=True))
    return Detections(boxes + frames[:, :2].repeat(1, 2), scores, labels), frames


def _cut_sides(boxes: Tensor, frames: Tensor, size: tuple[int, int], margin: float = _EDGE) -> Tensor:
    """`[n, 4]`: which sides of each box are within `margin` of an edge of its frame that is not the image's."""
    return ((boxes - frames) * torch.tensor([1, 1, -1, -1]) < margin) & (frames != torch.tensor([0, 0, *size]))


def _is_seen_better(boxes: Tensor, cut: Tensor, windows: Tensor, size: tuple[int, int]) -> Tensor:
    """Which boxes lie in some window that cuts only some of their `cut` sides, or none."""
    pieces = cut.any(1).nonzero()[:, 0]
    pairs = touching_pairs(torch.cat([boxes[pieces], windows]), torch.zeros(len(pieces) + len(windows)))
    first, second = pairs[:, (pairs[0] < len(pieces)) & (pairs[1] >= len(pieces))]
    piece, window = pieces[first], windows[second - len(pieces)]
    there, is_outside = _cut_sides(boxes[piece], window, size), _cut_sides(boxes[piece], window, size, -_EDGE).any(1)
    is_better = (there <= cut[piece]).all(1) & (there < cut[piece]).any(1) & ~is_outside
    return torch.zeros(len(boxes), dtype=torch.bool).index_fill_(0, piece[is_better], True)


def _objects(boxes: Tensor, frames: Tensor, labels: Tensor, truncated: Tensor, joins_whole: bool) -> Tensor:
    """A number for each box. A truncated one shares it with its best match in each other tile, on ground both see.

    With `joins_whole`, so do two whole ones that are each other's best match.
    """
    from scipy.sparse import coo_array, csgraph

    pairs = touching_pairs(boxes, labels)
    piece, other = pairs[:, (truncated[pairs[0]] | joins_whole) & (frames[pairs[0]] != frames[pairs[1]]).any(1)]
    low = torch.maximum(frames[piece, :2], frames[other, :2]).repeat(1, 2)
    high = torch.minimum(frames[piece, 2:], frames[other, 2:]).repeat(1, 2)
    agreement = paired_iou(boxes[piece].clamp(low, high), boxes[other].clamp(low, high))
    order = agreement.argsort(descending=True, stable=True)[
        : int((agreement > (_LOOSE_AGREEMENT if joins_whole else _AGREEMENT)).sum())
    ]
    best = order[np.unique(torch.column_stack([piece, frames[other]])[order], return_index=True, axis=0)[1]]
    is_mutual = np.isin(piece[best] * len(boxes) + other[best], other[best] * len(boxes) + piece[best])
    best = best[truncated[piece[best]] | torch.from_numpy(is_mutual)]
    links = coo_array((np.ones(len(best)), (piece[best].numpy(), other[best].numpy())), shape=(len(boxes),) * 2)
    return torch.from_numpy(csgraph.connected_components(links, directed=False)[1]).long()
