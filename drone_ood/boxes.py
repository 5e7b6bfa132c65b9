"""Box arithmetic that torchvision lacks."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import batched_nms

_FEW_BOXES = 10_000
_SAME_OBJECT_IOU = 0.7


def paired_iou(first: Tensor, second: Tensor) -> Tensor:
    """IoU of boxes taken pair by pair. Both are `[..., 4]`, and they broadcast."""
    sides = torch.minimum(first[..., 2:], second[..., 2:]) - torch.maximum(first[..., :2], second[..., :2])
    shared = sides.clamp(min=0).prod(-1)
    return shared / (_area(first) + _area(second) - shared).clamp(min=1e-6)


def around(points: Tensor, distances: Tensor) -> Tensor:
    """Boxes from `[..., 2]` points and the `[..., 4]` distances to their left, top, right and bottom."""
    return torch.cat([points - distances[..., :2], points + distances[..., 2:]], -1)


def _area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2]).prod(-1)


def to_xywh(boxes: np.ndarray) -> np.ndarray:
    """Corners to left, top, width and height, in double precision."""
    boxes = boxes.astype(np.float64)
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])


def to_xyxy(boxes: np.ndarray) -> np.ndarray:
    """Left, top, width and height to corners."""
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def upright_box(box: Sequence[float], degrees: float) -> tuple[float, ...]:
    """The upright box around a box that is turned about its centre."""
    if not degrees:
        return tuple(box)
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    x, y, width, height = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2, box[2] - box[0], box[3] - box[1]
    across, down = (width * cos + height * sin) / 2, (width * sin + height * cos) / 2
    return x - across, y - down, x + across, y + down


def touching_pairs(boxes: Tensor, labels: Tensor) -> Tensor:
    """`[2, n]` pairs of boxes of one label that may overlap, each in both orders. The time follows their number."""
    from scipy.sparse import coo_array

    if not len(boxes):
        return torch.zeros(2, 0, dtype=torch.long)
    sides = (boxes[:, 2:] - boxes[:, :2]).amax(1)
    cells = (boxes // max(float(sides.median()), float(sides.max()) / 32, 1)).long().numpy()
    spans = np.maximum(cells[:, 2:] - cells[:, :2] + 1, 1)
    box = np.repeat(np.arange(len(boxes)), spans.prod(1))
    down, across = np.divmod(np.arange(len(box)) - np.searchsorted(box, box), spans[box, 0])
    keys = labels.long().numpy()[box] << 42 | (cells[box, 0] + across) << 21 | cells[box, 1] + down
    occupied = coo_array((np.ones(len(box), bool), (box, np.unique(keys, return_inverse=True)[1]))).tocsr()
    pairs = torch.from_numpy(np.array((occupied @ occupied.T).nonzero())).long()
    return pairs[:, pairs[0] != pairs[1]]


def one_for_each_object(boxes: Tensor, scores: Tensor, iou: float = 0.0) -> Tensor:
    """The boxes that stay, best first, when each object keeps only that of its likeliest class."""
    return nms(boxes, scores, torch.zeros_like(scores), max(_SAME_OBJECT_IOU, iou))


def nms(boxes: Tensor, scores: Tensor, labels: Tensor, iou: float) -> Tensor:
    """torchvision's `batched_nms`, which on a CPU takes linear time for the many boxes of a large photo."""
    if len(boxes) < _FEW_BOXES or not boxes.is_cpu:
        return batched_nms(boxes, scores, labels, iou)
    order = scores.argsort(descending=True, stable=True)
    pairs = touching_pairs(boxes := boxes[order], labels[order])
    pairs = pairs[:, pairs[0] < pairs[1]]
    kept = np.ones(len(boxes), bool)
    for better, worse in pairs[:, paired_iou(boxes[pairs[0]], boxes[pairs[1]]) > iou].T.tolist():  # by `better`
        kept[worse] &= not kept[better]
    return order[kept]
