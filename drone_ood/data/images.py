"""Reading and resizing images. Pixels are `[height, width, 3]` RGB bytes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

from drone_ood.errors import InputError
from drone_ood.settings import DataConfig
from drone_ood.structures import SIZE_MULTIPLE, Record

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")

PADDING = (124, 116, 104)
"""ImageNet's mean colour, which is zero after normalisation."""

LARGEST_SIDE = 8192
"""The longest side that a network input may have."""


LARGEST_IMAGE = 150_000_000
"""The most pixels that an image file may have."""

_ORIENTATION = 0x0112


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    too_large = f"{path}: the image is past the limit of {LARGEST_IMAGE // 10**6} megapixels."
    try:
        with Image.open(path) as image:
            if image.width * image.height > LARGEST_IMAGE:
                raise InputError(too_large)
            yield image
    except Image.DecompressionBombError as error:
        raise InputError(too_large) from error
    except (OSError, SyntaxError, ValueError) as error:
        cause = "it is not an image file" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(f"{path}: the image cannot be read: {cause}") from error


def _orientation(image: Image.Image) -> int:
    return image.getexif().get(_ORIENTATION, 1) if "exif" in image.info else 1


def image_size(path: Path) -> tuple[int, int]:
    """Width and height when upright, from the file's header."""
    with _opened(path) as image:
        return (image.height, image.width) if _orientation(image) in (5, 6, 7, 8) else image.size


def read_image(path: Path) -> np.ndarray:
    """A file's pixels, turned upright as a photo viewer shows them."""
    with _opened(path) as image:
        if _orientation(image) != 1:
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip rather than scale
            return np.dstack([(np.asarray(image) >> 8).astype(np.uint8)] * 3)
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def read_pixels(record: Record) -> np.ndarray:
    """The record's pixels, which must have the size that its boxes refer to."""
    if isinstance(record.image, np.ndarray):
        return record.image
    pixels = read_image(record.image)
    height, width = pixels.shape[:2]
    if (width, height) != record.size:
        turned = " They seem to ignore the photo's EXIF orientation." if (height, width) == record.size else ""
        labelled = "x".join(map(str, record.size))
        raise InputError(f"{record.image}: the image is {width}x{height}, but its labels are for {labelled}.{turned}")
    return pixels


class Resize:
    """Scales an image, keeping its aspect, to fit a long and a short side.

    One number bounds the long side alone. None keeps every image at its own size.
    """

    def __init__(self, bounds: int | Sequence[int] | None) -> None:
        self.native = bounds is None
        self.short, self.long = sorted(bounds) if isinstance(bounds, Sequence) else [bounds or LARGEST_SIDE] * 2

    @staticmethod
    def of(data: DataConfig) -> "Resize":
        """What the `data` settings ask for. Tiles are cut at the image's own size."""
        return Resize(None if data.tile else data.image_size)

    def size(self, original: tuple[int, int]) -> tuple[int, int]:
        """The size after resizing."""
        scale = 1 if self.native else min(self.long / max(original), self.short / min(original))
        return max(1, round(original[0] * scale)), max(1, round(original[1] * scale))

    def scale(self, original: tuple[int, int]) -> np.ndarray:
        """The original size over the resized one."""
        return np.divide(original, self.size(original), dtype=np.float32)

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        return resized(pixels, self.size((pixels.shape[1], pixels.shape[0])))


def resized(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """`pixels` at another size."""
    if size == pixels.shape[1::-1]:
        return pixels
    # Bilinear sampling skips pixels, and so small objects, once an image shrinks by more than half.
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if size[0] * 2 < pixels.shape[1] else cv2.INTER_LINEAR)


def padded(size: tuple[int, int]) -> tuple[int, int]:
    """The size after padding for the network."""
    return size[0] + -size[0] % SIZE_MULTIPLE, size[1] + -size[1] % SIZE_MULTIPLE
