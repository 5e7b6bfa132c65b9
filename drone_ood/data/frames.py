"""One picture of a source, and where and when its camera took it."""

import math
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from drone_ood.data.video import Timing
from drone_ood.errors import InputError

_GPS = ExifTags.GPS


class Frame(NamedTuple):
    """One picture of a source."""

    name: str
    """The file's path below the source's folder."""
    timing: Timing | None
    """The frame's place in its video. None for an image."""
    read: Callable[[], np.ndarray]
    """Gives the pixels, or raises `InputError`."""
    path: Path | None = None
    """The file of an image."""
    received: datetime | None = None
    """When a live source's frame arrived."""


def failed(name: str, error: InputError) -> Frame:
    """A frame that stands for the rest of a source, which cannot be read."""

    def read() -> np.ndarray:
        raise error

    return Frame(name, None, read)


def camera_facts(path: Path) -> dict[str, Any]:
    """The `latitude`, `longitude`, `altitude` and `time` in a photo's EXIF, less those that are absent or nonsense."""
    gps: dict[int, Any] = {}
    details: dict[int, Any] = {}
    facts: dict[str, Any] = {}
    unusable = OSError, SyntaxError, LookupError, TypeError, ValueError, ArithmeticError, Image.DecompressionBombError
    with suppress(*unusable), Image.open(path) as image:
        if "exif" in image.info or image.format == "TIFF":
            gps, details = (image.getexif().get_ifd(part) for part in (ExifTags.IFD.GPSInfo, ExifTags.IFD.Exif))
    with suppress(*unusable):
        latitude = _degrees(gps[_GPS.GPSLatitude], gps[_GPS.GPSLatitudeRef])
        longitude = _degrees(gps[_GPS.GPSLongitude], gps[_GPS.GPSLongitudeRef])
        # A receiver without a fix writes zeros, or marks its position void.
        if abs(latitude) <= 90 and abs(longitude) <= 180 and (latitude or longitude) and gps.get(_GPS.GPSStatus) != "V":
            facts |= {"latitude": latitude, "longitude": longitude}
            if math.isfinite(altitude := float(gps[_GPS.GPSAltitude])):
                facts["altitude"] = -altitude if gps.get(_GPS.GPSAltitudeRef) in (1, b"\1") else altitude
    with suppress(*unusable):
        taken = details[ExifTags.Base.DateTimeOriginal].strip("\0 ")
        facts["time"] = datetime.strptime(taken, "%Y:%m:%d %H:%M:%S").isoformat()
        zoned = taken + details[ExifTags.Base.OffsetTimeOriginal].strip("\0 ")
        facts["time"] = datetime.strptime(zoned, "%Y:%m:%d %H:%M:%S%z").isoformat()
    return facts


def _degrees(parts: tuple[float, ...], side: str) -> float:
    value = sum(float(part) / 60**at for at, part in enumerate(parts))
    return round(-value if side[:1] in ("S", "W", "s", "w") else value, 8)
