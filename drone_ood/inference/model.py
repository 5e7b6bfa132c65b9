"""What `drone_ood.load` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import overload

import numpy as np
import torch

from drone_ood.data.images import read_image, to_rgb
from drone_ood.data.samples import single_batch
from drone_ood.errors import InputError
from drone_ood.inference.predictor import Predictor
from drone_ood.settings import Decoding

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

    RGB is bytes, or floats from 0 to 1. A sensor's values are stretched as they are from a file.
    """

    def __init__(self, predictor: Predictor, class_names: Sequence[str], decoding: Decoding) -> None:
        self._predictor, self.classes, self._decoding = predictor, tuple(class_names), decoding

    @overload
    def __call__(self, images: Image) -> Result: ...

    @overload
    def __call__(self, images: list[Image]) -> list[Result]: ...

    def __call__(self, images: Image | list[Image]) -> Result | list[Result]:
        if isinstance(images, list | tuple):
            return [self(image) for image in images]
        prediction = self._predictor.objects(single_batch(_pixels(images, self._decoding), self._predictor.resize))
        boxes, scores, labels = (part.numpy() for part in prediction.detections)
        return Result(boxes, scores, labels, [self.classes[label] for label in labels])


def _pixels(image: Image, decoding: Decoding) -> np.ndarray:
    if isinstance(image, str | Path):
        return read_image(Path(image), decoding)
    pixels = (
        image.detach().cpu().movedim(0, -1).numpy()
        if isinstance(image, torch.Tensor) and image.ndim == 3
        else np.asarray(image)
    )
    if (
        pixels.ndim not in (2, 3)
        or not pixels.size
        or pixels.dtype.kind not in "uif"
        or np.atleast_3d(pixels).shape[2] > 255
    ):
        raise InputError(f"An image must be an [h, w, 3] array or a [3, h, w] tensor, not {list(np.shape(image))}.")
    if pixels.shape[2:] == (3,) and (pixels.dtype.kind == "f" or pixels.itemsize > 2):  # a photo in another type
        if pixels.dtype.kind != "f" or not 0 <= pixels.min() <= pixels.max() <= 1:
            raise InputError(
                f"RGB must be bytes, 16-bit or floats from 0 to 1, not {pixels.dtype} up to {pixels.max():g}."
            )
        pixels = (pixels * 255).round().astype(np.uint8)
    return to_rgb(pixels, decoding, "The array")
