"""A GeoTIFF of any size, read window by window, and the place on Earth of its pixels."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from drone_ood.data.images import chosen_bands, contrast_range, to_rgb
from drone_ood.errors import InputError
from drone_ood.imports import require
from drone_ood.settings import Decoding
from drone_ood.structures import PADDING

log = logging.getLogger(__name__)

_CACHE_BYTES = 2**28
"""GDAL's own default grows with the machine's memory."""
_LARGEST_SIDE = 2_000_000
_CONTRAST_SIDE = 1024
_METRES_A_DEGREE = 111_320


def is_geotiff(path: Path) -> bool:
    """Whether it is a TIFF file that states a coordinate system. A damaged one is left to its reader to report."""
    if path.suffix.lower() in (".tif", ".tiff"):
        import tifffile

        with suppress(Exception), tifffile.TiffFile(path) as file:
            return bool(file.is_geotiff)
    return False


class Mosaic:
    """With `gsd`, it is resampled to that many metres a pixel. Its `size` and windows are in those pixels."""

    def __init__(self, path: Path, decoding: Decoding, gsd: float | None = None) -> None:
        require("maps", f"{path} is a GeoTIFF, which")
        import rasterio

        self.path = path
        with self._reading():
            # The driver is fixed, as others would follow a file to further files and addresses.
            self._file = file = rasterio.open(path.absolute(), driver="GTiff")
            colours = [at for at, kind in enumerate(file.colorinterp, 1) if kind.name != "alpha" or decoding.bands]
            self._bands = [colours[at] for at in chosen_bands(len(colours), decoding, path)]
            self._palette = None
            if file.colorinterp[0].name == "palette":
                self._palette = np.array(list(file.colormap(1).values()), np.uint8)[:, :3]
            self._no_data, contrast = file.nodata or 0, decoding.contrast
            if isinstance(contrast, str) and file.dtypes[0] != "uint8":  # one range for all windows
                shape = len(self._bands), min(file.height, _CONTRAST_SIDE), min(file.width, _CONTRAST_SIDE)
                contrast = contrast_range(file.read(self._bands, out_shape=shape), self._no_data)
        self._decoding, self.file_size = Decoding(None, contrast), (file.width, file.height)
        self.is_placed = (
            bool(file.crs and (file.crs.is_geographic or file.crs.is_projected)) and not file.transform.is_identity
        )
        if self.is_placed and not self._is_on_earth():
            raise InputError(f"{path}: its coordinates lie outside its coordinate system, {file.crs.to_string()[:60]}.")
        if not self.is_placed and gsd:
            raise InputError(f"gsd={gsd} needs a place on Earth, and {path} states none.")
        if not self.is_placed:
            log.warning("%s states no place on Earth, so its objects get no coordinates.", path)
        steps = self._pixel_metres() / gsd if gsd else (1, 1)
        self.size = max(1, round(file.width * steps[0])), max(1, round(file.height * steps[1]))
        if max(self.size) > _LARGEST_SIDE or max(steps) > 16:
            raise InputError(f"{path} is past the limit of {_LARGEST_SIDE:,} pixels a side, or of enlarging 16 times.")
        self.scale = np.divide(self.file_size, self.size)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        import rasterio

        try:
            with rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES):
                yield
        except rasterio.errors.RasterioError as error:
            raise InputError(f"{self.path}: the mosaic cannot be read: {error.__cause__ or error}") from error

    def _is_on_earth(self) -> bool:
        with suppress(Exception):  # PROJ's errors have no public class
            return bool((np.abs(self.degrees(np.array([(0, 0), self.file_size]))) <= (360, 90)).all())
        return False

    def _pixel_metres(self) -> np.ndarray:
        """The ground that the middle pixel spans, across and down."""
        middle, *ends = self.degrees(np.divide(self.file_size, 2) + np.array([[0, 0], [1, 0], [0, 1]]))
        return np.linalg.norm((ends - middle) * [math.cos(math.radians(middle[1])), 1], axis=1) * _METRES_A_DEGREE

    def degrees(self, points: np.ndarray) -> np.ndarray:
        """Longitude and latitude in WGS 84, for `[..., 2]` points in the file's own pixels."""
        from rasterio.warp import transform

        grid = np.reshape(self._file.transform[:6], (2, 3))
        x, y = (points.reshape(-1, 2).astype(np.float64) @ grid[:, :2].T + grid[:, 2]).T
        return np.transpose(transform(self._file.crs, "EPSG:4326", x, y)).reshape(points.shape)

    def read(self, window: tuple[int, int, int, int]) -> tuple[np.ndarray, np.ndarray] | None:
        """A window's RGB pixels, and a mask of those that hold data. None if it has none, or is all one colour."""
        from rasterio.enums import Resampling
        from rasterio.windows import Window

        left, top, right, bottom = window
        place, shape = (
            Window(*self.scale * (left, top), *self.scale * (right - left, bottom - top)),
            (bottom - top, right - left),
        )
        how = "nearest" if self._palette is not None else "average" if self.scale.min() > 2 else "bilinear"
        with self._reading():
            if not (valid := self._file.dataset_mask(window=place, out_shape=shape) > 0).any():
                return None
            planes = self._file.read(
                self._bands, window=place, out_shape=(len(self._bands), *shape), resampling=Resampling[how]
            )
        if (planes == planes[:, :1, :1]).all():
            return None
        values = np.dstack(list(planes)) if self._palette is None else self._palette[planes[0]]
        pixels = to_rgb(values, self._decoding, self.path, self._no_data)
        if not valid.all():
            pixels[~valid] = PADDING
        return pixels, valid

    def close(self) -> None:
        """Let go of the file."""
        self._file.close()
