"""Bad light, weather and cameras, put on an image at its own size, so that every model is shown the same pixels."""

import zlib
from collections.abc import Callable
from typing import Any

import albumentations as A
import cv2
import numpy as np

from drone_ood.data.images import Resize
from drone_ood.data.samples import Sample

STRENGTHS = 1, 2, 3

_GAMMA = 2.2
_LINEAR = (np.arange(256, dtype=np.float32) / 255) ** _GAMMA


def _encoded(light: np.ndarray) -> np.ndarray:
    return cv2.convertScaleAbs(cv2.pow(light.clip(0, 1), 1 / _GAMMA), alpha=255)


def _applied(transform: Any, pixels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    transform.set_random_seed(int(random.integers(2**32)))
    return np.asarray(transform(image=pixels)["image"])


def _darkness(pixels: np.ndarray, level: int, random: np.random.Generator) -> np.ndarray:
    """Two, four or six stops less light, with the photon noise of a sensor that fills at 10,000."""
    light = _LINEAR[pixels] / 4 ** (level + 1)
    return _encoded(light + np.sqrt(light / 10_000) * random.standard_normal(light.shape, np.float32))


def _noise(pixels: np.ndarray, level: int, random: np.random.Generator) -> np.ndarray:
    return _applied(A.GaussNoise(((0.03, 0.06, 0.12)[level],) * 2, p=1), pixels, random)


def _fog(pixels: np.ndarray, level: int, random: np.random.Generator) -> np.ndarray:
    """Koschmieder's law, with a depth that varies smoothly over the image."""
    depth = cv2.resize(
        random.uniform(0.6, 1.4, (4, 4)).astype(np.float32), pixels.shape[1::-1], interpolation=cv2.INTER_CUBIC
    )
    passed = np.exp(-(0.25, 0.7, 1.4)[level] * depth)[..., None]
    return _encoded(_LINEAR[pixels] * passed + 0.65 * (1 - passed))


def _rain(pixels: np.ndarray, level: int, random: np.random.Generator) -> np.ndarray:
    """Thin slanted streaks under a duller sky."""
    height, width = pixels.shape[:2]
    starts = random.uniform(0, (width, height), ((600, 1800, 4500)[level], 1, 2))
    step = max(width, height) / 50 * np.array([random.uniform(-0.4, 0.4), 1])
    lines = np.hstack([starts, starts + step * random.uniform(0.5, 1.5, (len(starts), 1, 1))]).astype(np.int32)
    streaks = cv2.polylines(np.zeros((height, width), np.uint8), list(lines), False, [255], 1, cv2.LINE_AA)
    cover = streaks[..., None] * np.float32(min(0.6 * max(width, height) / 1333, 0.8) / 255)
    return _encoded(_LINEAR[pixels] * (0.85, 0.7, 0.55)[level] * (1 - cover) + 0.5 * cover)


def _glare(pixels: np.ndarray, level: int, random: np.random.Generator) -> np.ndarray:
    """Warm stray light that spreads from one point."""
    y, x = (
        ((np.arange(side) - random.uniform(0, side)) / max(pixels.shape)).astype(np.float32)
        for side in pixels.shape[:2]
    )
    spread = (0.5, 1.0, 2.0)[level] / (1 + (y[:, None] ** 2 + x**2) / (0.12, 0.17, 0.22)[level] ** 2)
    return _encoded(_LINEAR[pixels] + spread[..., None] * np.array([1, 0.92, 0.75], np.float32))


def _motion_blur(pixels: np.ndarray, level: int, random: np.random.Generator) -> np.ndarray:
    length = max(round((0.004, 0.007, 0.012)[level] * max(pixels.shape)) | 1, 3 + 2 * level)
    return _applied(A.MotionBlur((length, length), allow_shifted=False, direction_range=(0, 0), p=1), pixels, random)


def _compression(pixels: np.ndarray, level: int, random: np.random.Generator) -> np.ndarray:
    return _applied(A.ImageCompression(quality_range=((30, 15, 7)[level],) * 2, p=1), pixels, random)


CORRUPTIONS: dict[str, Callable[[np.ndarray, int, np.random.Generator], np.ndarray]] = {
    "darkness": _darkness,
    "noise": _noise,
    "fog": _fog,
    "rain": _rain,
    "glare": _glare,
    "motion_blur": _motion_blur,
    "compression": _compression,
}


class Corrupt:
    """One of `CORRUPTIONS` at one of `STRENGTHS`. The `seed` and the image alone decide the result."""

    def __init__(self, name: str, strength: int, seed: int = 0) -> None:
        self.name, self.strength, self.seed = name, strength, seed

    def __call__(self, sample: Sample, resize: Resize, _: int) -> Sample:
        random = np.random.default_rng([self.seed, zlib.crc32(sample.pixels[::8, ::8].tobytes())])
        return sample._replace(pixels=CORRUPTIONS[self.name](sample.pixels, self.strength - 1, random)).resized(resize)
