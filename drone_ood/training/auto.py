"""An input size and a schedule that suit a dataset and a device."""

import math
from typing import Any

import numpy as np
import torch

from drone_ood.data.index import Index
from drone_ood.settings import DataConfig
from drone_ood.structures import SIZE_MULTIPLE

_SMALL_OBJECT = 20
"""The side, in input pixels, that three quarters of the objects are to reach."""
_LONG_SIDE = 512, 2048
_TILE = 640
_CROP = 320, 640
_STEPS_FOR_100_IMAGES = {"cpu": 1000, "cuda": 4000}
_MOST_EPOCHS = 300


def _rounded(side: float) -> int:
    return SIZE_MULTIPLE * math.ceil(side / SIZE_MULTIPLE)


def suitable_settings(keys: tuple[str, ...], train: Index, data: DataConfig, device: torch.device) -> dict[str, Any]:
    """A value for each of `keys`. A scale too large for whole images gives `data.tile`."""
    records = [record for record in train[:: len(train) // 2000 + 1] if len(record.boxes) and min(record.size)] or [
        train[0]
    ]
    sides = np.concatenate([(r.boxes[:, 2:] - r.boxes[:, :2]).prod(1) ** 0.5 / max(r.size) for r in records])
    small, large = np.percentile(sides, [25, 90]) if len(sides) else (1, 1)  # as fractions of the long side
    native = max(float(np.median([max(record.size) for record in records])), SIZE_MULTIPLE)
    long = _rounded(min(max(_SMALL_OBJECT / small, _LONG_SIDE[0]), 2 * native))
    if "data.image_size" not in keys:
        long = max(np.atleast_1d(data.image_size))
    # Tiles are at the photos' own resolution, which is wasted on objects that could lose over a third of it.
    tiled = "data.image_size" in keys and long > _LONG_SIDE[1] and (long > 2 * _LONG_SIDE[1] or long > native * 2 / 3)
    tiled &= native > _LONG_SIDE[1]
    long = min(long, max(_LONG_SIDE[1], _rounded(native)), 2 * _LONG_SIDE[1]) if "data.image_size" in keys else long

    steps = _STEPS_FOR_100_IMAGES["cuda" if device.type == "cuda" else "cpu"] * (len(train) / 100) ** 0.6
    epochs = min(math.ceil(steps / math.ceil(len(train) / data.batch_size) / data.repeats), _MOST_EPOCHS)
    crop = min(_rounded(np.clip(3 * large * long, *_CROP)), _rounded(long))
    values = {"data.image_size": int(long), "data.crop": crop, "trainer.max_epochs": epochs}
    return {key: values[key] for key in keys if key in values} | ({"data.tile": data.tile or _TILE} if tiled else {})
