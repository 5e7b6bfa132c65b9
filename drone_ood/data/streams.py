"""The frames of an image, a folder, a glob or a video, one at a time."""

import glob
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import cv2
import numpy as np

from drone_ood.data.images import IMAGE_SUFFIXES, read_image
from drone_ood.errors import InputError
from drone_ood.files import walk_files

T = TypeVar("T")

VIDEO_SUFFIXES = (".mp4", ".mov", ".avi", ".mkv", ".m4v", ".webm", ".mpg", ".mpeg")


class Frame(NamedTuple):
    """One picture of a source."""

    name: str
    """Its file's path below the source's folder."""
    number: int | None
    """Its place in a video, from 0."""
    rate: float
    """The video's frames a second."""
    read: Callable[[], np.ndarray]
    """Gives its pixels, or raises `InputError`."""


class Stream:
    """Every image and video that `source` names, in the order of their paths. Files under `skipped` are left out."""

    def __init__(self, source: str, skipped: Path) -> None:
        suffixes = IMAGE_SUFFIXES + VIDEO_SUFFIXES
        if os.path.isfile(source):
            self.files = [source]
        elif os.path.isdir(source):
            self.files = walk_files(source, suffixes)
        else:
            self.files = sorted(path for path in glob.glob(source, recursive=True) if path.lower().endswith(suffixes))
        if source not in self.files:
            self.files = [file for file in self.files if not Path(file).is_relative_to(skipped)]
        if not self.files:
            raise InputError(f"source={source} names no images or videos.")
        self.base = source if os.path.isdir(source) else os.path.commonpath([os.path.dirname(f) for f in self.files])

    def __len__(self) -> int:
        return sum(_frame_count(cv2.VideoCapture(file)) if _is_video(file) else 1 for file in self.files)

    def __iter__(self) -> Iterator[Frame]:
        for file in self.files:
            name = Path(file).relative_to(self.base).as_posix()
            yield from (
                _video(file, name) if _is_video(file) else [Frame(name, None, 0, partial(read_image, Path(file)))]
            )


def _is_video(file: str) -> bool:
    return file.lower().endswith(VIDEO_SUFFIXES)


def _frame_count(capture: cv2.VideoCapture) -> int:
    return max(1, int(capture.get(cv2.CAP_PROP_FRAME_COUNT)))


def _video(file: str, name: str) -> Iterator[Frame]:
    capture, number = cv2.VideoCapture(file), 0
    rate, stated = capture.get(cv2.CAP_PROP_FPS), _frame_count(capture)
    while (frame := capture.read())[0]:
        yield Frame(name, number, rate if rate > 0 else 30, partial(cv2.cvtColor, frame[1], cv2.COLOR_BGR2RGB))
        number += 1

    def fail() -> np.ndarray:
        cause = f"it ends after {number} of its {stated} frames" if number else "it is not a video that can be decoded"
        raise InputError(f"{file}: the video cannot be read: {cause}.")

    # Containers only estimate their length, so a frame or two short is not damage.
    if number == 0 or number < 0.95 * stated - 2:
        yield Frame(name, number, rate, fail)


def ahead(work: Callable[[Frame], T], frames: Iterable[Frame], depth: int) -> Iterator[Future[T]]:
    """`work` on each frame in order, with up to `depth` of them being decoded and prepared in the background."""
    pending: deque[Future[Future[T] | None]] = deque()
    frames = iter(frames)
    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(depth) as workers:

        def advance() -> Future[T] | None:
            frame = next(frames, None)
            return None if frame is None else workers.submit(work, frame)

        pending.extend(reader.submit(advance) for _ in range(depth))
        while (result := pending.popleft().result()) is not None:
            pending.append(reader.submit(advance))
            yield result
