"""Reading and resizing images. Pixels are `[height, width, 3]` RGB bytes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from drone_ood.errors import InputError, require_count
from drone_ood.structures import SIZE_MULTIPLE, Record

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")

PADDING = (124, 116, 104)
"""ImageNet's mean colour, which is zero after normalisation."""

LARGEST_SIDE = 8192
"""The longest side that a network input may have."""


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        cause = "it is not an image file" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(f"{path}: the image cannot be read: {cause}") from error


def image_size(path: Path) -> tuple[int, int]:
    """Width and height, from the file's header."""
    with _opened(path) as image:
        return image.size


def read_pixels(record: Record) -> np.ndarray:
    """The record's pixels as stored, which is what annotations refer to."""
    if isinstance(record.image, np.ndarray):
        return record.image
    with _opened(record.image) as image:
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


class Fit:
    """Scales an image, keeping its aspect, to fit a long and a short side. One number bounds the long side alone."""

    def __init__(self, bounds: int | Sequence[int]) -> None:
        sides = list(bounds) if isinstance(bounds, list | tuple) and len(bounds) == 2 else [bounds, bounds]
        self.short, self.long = sorted(require_count(side, "data.image_size", SIZE_MULTIPLE) for side in sides)
        if self.long > LARGEST_SIDE:
            raise InputError(f"data.image_size={bounds} is past the limit of {LARGEST_SIDE} pixels a side.")

    def size(self, original: tuple[int, int]) -> tuple[int, int]:
        """The size after fitting."""
        scale = min(self.long / max(original), self.short / min(original))
        return max(1, round(original[0] * scale)), max(1, round(original[1] * scale))

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        original = pixels.shape[1], pixels.shape[0]
        size = self.size(original)
        if size == original:
            return pixels
        # Bilinear sampling skips pixels, and so small objects, once an image shrinks by more than half.
        return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if size[0] * 2 < original[0] else cv2.INTER_LINEAR)


def padded(size: tuple[int, int]) -> tuple[int, int]:
    """The size after padding for the network."""
    return size[0] + -size[0] % SIZE_MULTIPLE, size[1] + -size[1] % SIZE_MULTIPLE
