"""Box arithmetic that torchvision lacks."""

import numpy as np
import torch
from torch import Tensor


def paired_iou(first: Tensor, second: Tensor) -> Tensor:
    """IoU of boxes taken pair by pair. Both are `[..., 4]`, and they broadcast."""
    sides = torch.minimum(first[..., 2:], second[..., 2:]) - torch.maximum(first[..., :2], second[..., :2])
    shared = sides.clamp(min=0).prod(-1)
    return shared / (_area(first) + _area(second) - shared).clamp(min=1e-6)


def _area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2]).prod(-1)


def to_xywh(boxes: np.ndarray) -> np.ndarray:
    """Corners to left, top, width and height, in double precision."""
    boxes = boxes.astype(np.float64)
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])


def to_xyxy(boxes: np.ndarray) -> np.ndarray:
    """Left, top, width and height to corners."""
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
