"""What `drone_ood.load` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import overload

import numpy as np
import torch

from drone_ood.data.images import read_image
from drone_ood.data.samples import single_batch
from drone_ood.errors import InputError
from drone_ood.inference.predictor import Predictor

Image = str | Path | np.ndarray | torch.Tensor


@dataclass(frozen=True)
class Result:
    """One image's detections, best first."""

    boxes: np.ndarray
    """`[n, 4]`: left, top, right and bottom, in the image's own pixels."""
    scores: np.ndarray
    labels: np.ndarray
    """Positions in `Model.classes`."""
    names: list[str]


class Model:
    """A trained detector. Call it on a path, an `[h, w, 3]` RGB array, a `[3, h, w]` tensor, or a list of them.

    Pixels are bytes, or floats from 0 to 1.
    """

    def __init__(self, predictor: Predictor, class_names: Sequence[str]) -> None:
        self._predictor, self.classes = predictor, tuple(class_names)

    @overload
    def __call__(self, images: Image) -> Result: ...

    @overload
    def __call__(self, images: list[Image]) -> list[Result]: ...

    def __call__(self, images: Image | list[Image]) -> Result | list[Result]:
        if isinstance(images, list | tuple):
            return [self(image) for image in images]
        prediction = self._predictor(single_batch(_pixels(images), self._predictor.resize))[0]
        boxes, scores, labels = (part.numpy() for part in prediction.detections)
        return Result(boxes, scores, labels, [self.classes[label] for label in labels])


def _pixels(image: Image) -> np.ndarray:
    if isinstance(image, str | Path):
        return read_image(Path(image))
    pixels = image.detach().cpu().movedim(0, -1).numpy() if isinstance(image, torch.Tensor) else np.asarray(image)
    if pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
        raise InputError(f"An image must be an [h, w, 3] array or a [3, h, w] tensor, not {list(np.shape(image))}.")
    if pixels.dtype.kind == "f" and 0 <= pixels.min() <= pixels.max() <= 1:
        pixels = (pixels * 255).round().astype(np.uint8)
    if pixels.dtype != np.uint8:
        raise InputError(f"Pixels must be bytes, or floats from 0 to 1, not {pixels.dtype} up to {pixels.max():g}.")
    return np.ascontiguousarray(pixels)
