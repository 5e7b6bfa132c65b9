"""Reading and resizing images. Pixels are `[height, width, 3]` RGB bytes."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageOps
from PIL.PngImagePlugin import PngImageFile

from drone_ood.errors import InputError
from drone_ood.settings import DataConfig, Decoding
from drone_ood.structures import SIZE_MULTIPLE, Record

IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".png",
    ".bmp",
    ".webp",
    ".tif",
    ".tiff",
    ".avif",
    ".jp2",
    ".jfif",
    ".jpe",
    ".pgm",
    ".ppm",
)

LARGEST_SIDE = 8192
"""The longest side that a network input may have."""


LARGEST_IMAGE = 150_000_000
"""The most pixels that an image file may have."""

_ORIENTATION = 0x0112
_NO_DATA = (-9999, -10000, -32767, -32768)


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


@contextmanager
def _opened_tiff(path: Path) -> Iterator[Any]:
    """The bands of a TIFF file that is more than Pillow's one page of bytes, or else None."""
    if path.suffix.lower() not in (".tif", ".tiff"):
        yield None
        return
    import tifffile

    try:
        with tifffile.TiffFile(path) as file:
            series, page = file.series[0], file.pages.first
            if page.imagewidth * page.imagelength > LARGEST_IMAGE or series.nbytes > 16 * LARGEST_IMAGE:
                raise InputError(
                    f"{path}: the image is past the limit of {LARGEST_IMAGE // 10**6} megapixels or 2.4 GB."
                )
            colours = page.samplesperpixel - sum(map(bool, page.extrasamples))  # an extra sample of 0 is not alpha
            is_plain = len(series.pages) == 1 and series.dtype in (np.uint8, bool) and colours in (1, 3)
            yield None if (is_plain and page.photometric != 1) or page.photometric in (3, 5) else series
    except InputError:
        raise
    except Exception as error:  # the codecs' errors share no narrower base class
        raise InputError(f"{path}: the image cannot be read: {error}") from error


def image_size(path: Path) -> tuple[int, int]:
    """Width and height when upright, from the file's header."""
    with _opened_tiff(path) as series:
        if series is not None:
            return series.keyframe.imagewidth, series.keyframe.imagelength
    with _opened(path) as image:
        return (image.height, image.width) if _orientation(image) in (5, 6, 7, 8) else image.size


def image_digest(path: Path) -> str:
    """Identifies a file by its content. A JPEG's or PNG's header is left out, as geotagging and the like rewrite it."""
    with path.open("rb") as file:
        start = 0
        with suppress(OSError, Image.DecompressionBombError):
            Image.open(file, formats=["JPEG", "PNG"])
            start = file.tell()
        file.seek(start)
        return hashlib.blake2b(file.read(), digest_size=8).hexdigest()


def read_image(path: Path, decoding: Decoding | None = None, draft_side: int | None = None) -> np.ndarray:
    """A file's pixels, turned upright as a photo viewer shows them. A JPEG may come as small as `draft_side`."""
    decoding = decoding or Decoding()
    with _opened_tiff(path) as series:
        if series is not None:
            values = np.moveaxis(series.asarray(), [series.axes.index(axis) for axis in "YX"], [0, 1])
            alphas = sum(map(bool, series.keyframe.extrasamples))
            values = values.reshape(*values.shape[:2], -1)
            return to_rgb(values[..., : values.shape[2] - alphas], decoding, path, series.keyframe.nodata)
    with _opened(path) as image:
        is_deep_png = isinstance(image, PngImageFile) and str(image.tile[0].args).endswith(("RGB;16B", "A;16B"))
        if is_deep_png or (image.format in ("PPM", "JPEG2000") and image.mode == "RGB"):  # Pillow keeps eight bits
            if (values := cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)) is None:
                raise ValueError("it is damaged")
            return to_rgb(values[..., 2::-1], decoding, path)
        if draft_side:
            image.draft(
                None, (draft_side * image.width // max(image.size), draft_side * image.height // max(image.size))
            )
        if _orientation(image) != 1:
            ImageOps.exif_transpose(image, in_place=True)
        is_raw = image.mode == "RGB" or image.mode.startswith(("I", "F"))
        return to_rgb(np.asarray(image if is_raw else image.convert("RGB")), decoding, path)


def to_rgb(values: np.ndarray, decoding: Decoding, origin: object, no_data: float = 0) -> np.ndarray:
    """`[height, width]` or `[height, width, bands]` numbers of any type as RGB bytes.

    Bytes stay as they are. Other values are stretched over a fixed range, or between the image's own 0.05th and 99.95th
    percentiles, which a few dead pixels do not move. Values that stand for no data are black. Those, zero and an
    integer type's maximum, which fill the borders of mosaics, have no say in the percentiles.
    """
    values = np.atleast_3d(values)
    if (bands := chosen_bands(values.shape[2], decoding, origin)) != list(range(values.shape[2])):
        values = values[..., bands]
    if values.dtype != np.uint8:
        numbers, known = _known(values, no_data)
        low, high = contrast_range(values, no_data) if isinstance(decoding.contrast, str) else decoding.contrast
        values = ((np.where(known, numbers, low) - low) * (256 / ((high - low) or 1))).clip(0, 255).astype(np.uint8)
    return np.ascontiguousarray(values if values.shape[2] == 3 else values[..., np.arange(3) % values.shape[2]])


def chosen_bands(count: int, decoding: Decoding, origin: object) -> list[int]:
    """Which of an image's `count` bands to read, counted from 0."""
    if max(decoding.bands) > count if decoding.bands else count not in (1, 3):
        raise InputError(f"{origin}: the image has {count} bands. Choose up to three, as in data.bands=[1,2,3].")
    return [band - 1 for band in decoding.bands] if decoding.bands else list(range(count))


def _known(values: np.ndarray, no_data: float) -> tuple[np.ndarray, np.ndarray]:
    numbers = values.astype(np.float32 if values.itemsize < 4 else np.float64)
    return numbers, (np.abs(numbers) < 1e30) & ~np.isin(numbers, (*_NO_DATA, no_data or np.nan))


def contrast_range(values: np.ndarray, no_data: float = 0) -> tuple[float, float]:
    """The values that become black and white under `data.contrast=auto`."""
    numbers, known = _known(values, no_data)
    sample = numbers[known][:: 1 + numbers.size // 2**21] if known.any() else np.zeros(1)
    inner = sample[~np.isin(sample, (0, np.iinfo(values.dtype).max if values.dtype.kind in "ui" else 0))]
    low, high = np.percentile(inner if inner.size else sample, [0.05, 99.95], method="nearest")
    return (low, high) if high > low else (sample.min(), sample.max())


def read_pixels(record: Record) -> np.ndarray:
    """The record's pixels, which must have the size that its boxes refer to."""
    if isinstance(record.image, np.ndarray):
        return record.image
    pixels = read_image(record.image, record.decoding)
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
