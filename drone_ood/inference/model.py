"""The Python interface: `drone_ood.load`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import overload

import numpy as np
import torch

from drone_ood.data.images import Fit, read_image
from drone_ood.data.samples import single_batch
from drone_ood.errors import InputError
from drone_ood.inference.checkpoint import Checkpoint
from drone_ood.inference.predictor import Found
from drone_ood.structures import Batch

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

    def __init__(self, detect: Callable[[Batch], list[Found]], fit: Fit, classes: Sequence[str]) -> None:
        self._detect, self._fit, self.classes = detect, fit, tuple(classes)

    @overload
    def __call__(self, images: Image) -> Result: ...

    @overload
    def __call__(self, images: list[Image]) -> list[Result]: ...

    def __call__(self, images: Image | list[Image]) -> Result | list[Result]:
        if isinstance(images, list | tuple):
            return [self(image) for image in images]
        boxes, scores, labels = (
            part.numpy() for part in self._detect(single_batch(_pixels(images), self._fit))[0].detections
        )
        return Result(boxes, scores, labels, [self.classes[label] for label in labels])


def load(path: str | Path, device: str | None = None, min_score: float | None = None, tile: int | None = None) -> Model:
    """Load a checkpoint, a run folder or an exported ONNX file. By default it runs on a GPU if there is one.

    `min_score` and `tile` replace the stored ones.
    """
    checkpoint = Checkpoint.read(path)
    settings = checkpoint.settings
    settings["detector"] |= {} if min_score is None else {"min_score": min_score}
    settings["data"] |= {} if tile is None else {"tile": tile}
    kind, _, number = str(device or "auto").partition(":")
    settings["trainer"] = {
        "accelerator": kind,
        "devices": [int(number)] if number.isdecimal() else 1,
        "precision": "auto",
    }
    return Model(checkpoint.predictor(settings), Fit.of(settings["data"]), checkpoint.classes)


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
