"""The frames of an image, a folder, a glob or a video, one at a time."""

import glob
import logging
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from drone_ood.data.images import IMAGE_SUFFIXES, read_image
from drone_ood.data.video import Timing, frame_count, frame_pixels, read_video
from drone_ood.errors import InputError
from drone_ood.files import walk_files
from drone_ood.settings import Decoding

log = logging.getLogger(__name__)

T = TypeVar("T")

_VIDEO_SUFFIXES = (".mp4", ".mov", ".avi", ".mkv", ".m4v", ".webm", ".mpg", ".mpeg", ".mts", ".flv", ".wmv")
"""A file with one of these that cannot be decoded is damaged. Any other is simply not a video."""


class Frame(NamedTuple):
    """One picture of a source."""

    name: str
    """The file's path below the source's folder."""
    timing: Timing | None
    """The frame's place in its video. None for an image."""
    read: Callable[[], np.ndarray]
    """Gives the pixels, or raises `InputError`."""


class Stream:
    """Every image and video that `source` names, in the order of their paths. Folders of results are left out."""

    def __init__(self, source: str, holds_results: Callable[[Path], bool], decoding: Decoding) -> None:
        if os.path.isfile(source):
            files = [source]
        else:
            files = walk_files(source, ("",)) if os.path.isdir(source) else sorted(glob.glob(source, recursive=True))
            folders = {folder for file in files for folder in Path(file).parents}
            skipped = [f for f in folders if not Path(source).is_relative_to(f) and holds_results(f)]
            files = [file for file in files if not any(map(Path(file).is_relative_to, skipped))]
            for folder in skipped:
                log.info("%s holds a command's results, and is skipped.", folder)
        self.decoding, self.lengths = decoding, {}
        for file in filter(os.path.isfile, files):
            length = 1 if _is_image(file) else frame_count(file)
            self.lengths[file] = length or int(file == source or file.lower().endswith(_VIDEO_SUFFIXES))
        self.files = [file for file, length in self.lengths.items() if length]
        if not self.files:
            raise InputError(f"source={source} names no images or videos.")
        if others := [file for file, length in self.lengths.items() if not length]:
            log.info("%d files are neither images nor videos, and are skipped, such as %s.", len(others), others[0])
        self.base = source if os.path.isdir(source) else os.path.commonpath([os.path.dirname(f) for f in self.files])

    def check(self) -> None:
        """Raise the first file's error if no frame at all can be read."""
        errors = []
        for frame in self:
            try:
                frame.read()
                return
            except InputError as error:
                errors.append(error)
        raise errors[0]

    def __len__(self) -> int:
        return sum(self.lengths.values())

    def __iter__(self) -> Iterator[Frame]:
        for file in self.files:
            name = Path(file).relative_to(self.base).as_posix()
            if _is_image(file):
                yield Frame(name, None, partial(read_image, Path(file), self.decoding))
                continue
            try:
                for timing, frame in read_video(file):
                    yield Frame(name, timing, partial(frame_pixels, frame, self.decoding, file))
            except InputError as error:
                yield Frame(name, None, partial(_raise, error))


def _is_image(file: str) -> bool:
    return file.lower().endswith(IMAGE_SUFFIXES)


def _raise(error: InputError) -> np.ndarray:
    raise error


def ahead(work: Callable[[Frame], T], frames: Iterable[Frame], depth: int) -> Generator[Future[T], None, None]:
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
