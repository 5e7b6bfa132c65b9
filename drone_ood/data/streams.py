"""The frames of an image, a folder, a glob, a video or a live source, one at a time."""

import glob
import logging
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import count, islice
from pathlib import Path

from drone_ood.data.frames import Frame, failed
from drone_ood.data.images import IMAGE_SUFFIXES, read_image
from drone_ood.data.live import LiveSource
from drone_ood.data.video import frame_count, frame_pixels, read_video
from drone_ood.errors import InputError
from drone_ood.files import natural_order, walk_files
from drone_ood.settings import ADDRESS, CAMERA, Decoding

log = logging.getLogger(__name__)


_VIDEO_SUFFIXES = (".mp4", ".mov", ".avi", ".mkv", ".m4v", ".webm", ".mpg", ".mpeg", ".mts", ".flv", ".wmv")
"""A file with one of these that cannot be decoded is damaged. Any other is simply not a video."""


def open_source(
    source: str, holds_results: Callable[[Path], bool], decoding: Decoding, stride: int = 1, timeout: float = 10.0
) -> "Stream | LiveSource":
    """Every `stride`th frame of whatever `source` names."""
    if ADDRESS.fullmatch(source) or (
        CAMERA.fullmatch(source) and not (os.path.isdir(source) or os.path.isfile(source))
    ):
        return LiveSource(source, decoding, stride, timeout)
    return Stream(source, holds_results, decoding, stride)


class Stream:
    """Every image and video that `source` names, in the order of their paths. Folders of results are left out."""

    is_live, dropped = False, 0

    def __init__(self, source: str, holds_results: Callable[[Path], bool], decoding: Decoding, stride: int = 1) -> None:
        if os.path.isfile(source):
            files = [source]
        else:
            files = walk_files(source, ("",)) if os.path.isdir(source) else glob.glob(source, recursive=True)
            folders = {folder for file in files for folder in Path(file).parents}
            skipped = {f for f in folders if not Path(source).is_relative_to(f) and holds_results(f)}
            files = [file for file in files if skipped.isdisjoint(Path(file).parents)]
            for folder in sorted(skipped):
                log.info("%s holds a command's results, and is skipped.", folder)
        files.sort(key=lambda file: [natural_order(part) for part in os.path.split(file)])
        self.decoding, self.stride, lengths = decoding, stride, {}
        for file in filter(os.path.isfile, files):
            length = 1 if _is_image(file) else frame_count(file)
            lengths[file] = length or int(file == source or file.lower().endswith(_VIDEO_SUFFIXES))
        self.files = [file for file, length in lengths.items() if length]
        if not self.files:
            raise InputError(f"source={source} names no images or videos.")
        if others := [file for file, length in lengths.items() if not length]:
            log.info("%d files are neither images nor videos, and are skipped, such as %s.", len(others), others[0])
        self.length = -(-sum(lengths.values()) // stride)
        """About how many frames there are."""
        self.base = source if os.path.isdir(source) else os.path.commonpath([os.path.dirname(f) for f in self.files])

    def close(self) -> None:
        """Nothing stays open between frames."""

    def __iter__(self) -> Iterator[Frame]:
        images = count()
        for file in self.files:
            name = Path(file).relative_to(self.base).as_posix()
            if _is_image(file):
                if next(images) % self.stride == 0:
                    yield Frame(name, None, partial(read_image, Path(file), self.decoding), Path(file))
                continue
            try:
                for timing, frame in islice(read_video(file), None, None, self.stride):
                    yield Frame(name, timing, partial(frame_pixels, frame, self.decoding, file))
            except InputError as error:
                yield failed(name, error)


def _is_image(file: str) -> bool:
    return file.lower().endswith(IMAGE_SUFFIXES)


def ahead[F, T](work: Callable[[F], T], frames: Iterable[F], depth: int) -> Generator[Future[T], None, None]:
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
