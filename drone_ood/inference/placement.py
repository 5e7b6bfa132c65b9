"""Where a head's masks lie in the image: for drawing them, and for telling which objects they reached."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from drone_ood.data.images import padded
from drone_ood.inference.tiles import tile_windows

_COVERAGE_STRIDE = 4


class LevelMasks(NamedTuple):
    """One level's masks for one window of an image."""

    masks: np.ndarray
    """`[branches, height, width]`."""
    stride: int
    window: tuple[int, int, int, int]


def place(
    masks: Tensor, size: tuple[int, int], strides: Sequence[int], tile: int | None = None
) -> Iterator[LevelMasks]:
    """Split the `[branches, positions]` of an input of `size`, tile by tile and level by level."""
    windows = [(0, 0, *size)] if tile is None else tile_windows(size, tile)
    for window, part in zip(windows, masks.chunk(len(windows), 1), strict=True):
        width, height = padded((window[2] - window[0], window[3] - window[1]))
        shapes = [(-(-height // stride), -(-width // stride)) for stride in strides]
        levels = part.split([rows * columns for rows, columns in shapes], 1)
        for level, shape, stride in zip(levels, shapes, strides, strict=True):
            yield LevelMasks(level.unflatten(1, shape).numpy(), stride, window)


def upsample_mask(mask: np.ndarray, stride: int) -> np.ndarray:
    """Enlarge a `[height, width]` mask. Each pixel takes the nearest position, and those lie at `(x, y) * stride`."""
    rows, columns = (np.minimum((np.arange(side * stride) + stride // 2) // stride, side - 1) for side in mask.shape)
    return mask[rows][:, columns]


def coverage(levels: Iterable[LevelMasks], size: tuple[int, int]) -> np.ndarray:
    """A coarse map of where any branch computed anything."""
    step = _COVERAGE_STRIDE
    covered = np.zeros((-(-size[1] // step), -(-size[0] // step)), bool)
    for masks, stride, (left, top, right, bottom) in levels:
        part = covered[top // step : -(-bottom // step), left // step : -(-right // step)]
        lit = upsample_mask(masks.max(0), stride // step)
        rows, columns = np.minimum(part.shape, lit.shape)
        part[:rows, :columns] |= lit[:rows, :columns]
    return covered


def reached(levels: Sequence[LevelMasks], boxes: np.ndarray) -> np.ndarray:
    """Which of `[n, 4]` boxes hold a position that every branch computed.

    A box that could fall between the finest level's positions is first widened to that level's stride.
    """
    centres, halves = (boxes[:, :2] + boxes[:, 2:]) / 2, np.maximum(boxes[:, 2:] - boxes[:, :2], levels[0].stride) / 2
    found = np.zeros(len(boxes), bool)
    for masks, stride, window in levels:
        counts = np.pad(masks.all(0).cumsum(0).cumsum(1), ((1, 0), (1, 0)))
        first, last = np.ceil((centres - halves - window[:2]) / stride), (centres + halves - window[:2]) // stride
        (left, top), (right, bottom) = (
            np.clip(ends, 0, masks.shape[:0:-1]).astype(int).T for ends in (first, last + 1)
        )
        found |= counts[bottom, right] - counts[top, right] - counts[bottom, left] + counts[top, left] > 0
    return found
