"""Decoding video with PyAV: whatever FFmpeg reads, upright and with its own timestamps."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from drone_ood.data.images import LARGEST_IMAGE, to_rgb
from drone_ood.errors import InputError
from drone_ood.settings import Decoding

if TYPE_CHECKING:
    from av import VideoFrame

_NOT_VIDEO = ("tty", "bin", "xbin", "adf", "idf", "image2", "concat", "hls", "dash")
"""FFmpeg's formats that render text, or that are lists of other files."""


class Timing(NamedTuple):
    """A frame's place in its video."""

    number: int
    seconds: Fraction
    rate: Fraction
    """The video's usual frames a second."""


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    import av

    try:
        # Given a file object and no protocols, FFmpeg can open nothing that the file names.
        with (
            open(path, "rb") as file,
            av.open(_Nameless(file), "r", options={"protocol_whitelist": "none"}) as container,
        ):
            yield video_stream(container, path)
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"{path}: the video cannot be read: {error.strerror}.") from error


def video_stream(container: Any, name: str, lists: tuple[str, ...] = ()) -> Any:
    """The stream that a player would show. Of the formats that list other files, only `lists` are taken."""
    from av.stream import Disposition

    streams = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
    if not streams or container.format.name in {*_NOT_VIDEO} - {*lists} or streams[0].codec_context is None:
        raise InputError(f"{name}: the video cannot be read: it has no pictures that can be decoded.")
    if streams[0].codec_context.width * streams[0].codec_context.height > LARGEST_IMAGE:
        raise InputError(f"{name}: the video is past the limit of {LARGEST_IMAGE // 10**6} megapixels.")
    return streams[0]


def frame_rate(stream: Any) -> Fraction:
    """The usual frames a second. PyAV has a rational type of its own."""
    rate = stream.guessed_rate or stream.average_rate or 25
    return Fraction(rate.numerator, rate.denominator)


class _Nameless:
    """A file without its name, which need not be valid text. FFmpeg then goes by the content alone."""

    def __init__(self, file: Any) -> None:
        self.read, self.seek, self.tell = file.read, file.seek, file.tell


def frame_count(path: str) -> int:
    """About how many frames a video has. It is 0 for a file that is none."""
    try:
        with _opened(path) as stream:
            if stream.container.format.name.endswith("_pipe") and len([*islice(stream.container.demux(), 3)]) < 3:
                return 0  # one still, such as a thumbnail or a raw photo, and the packet that ends every stream
            seconds = (stream.container.duration or 0) / 1e6
            return max(1, round(seconds * (stream.guessed_rate or 0)) or stream.frames)
    except InputError:
        return 0


def read_video(path: str) -> Iterator[tuple[Timing, "VideoFrame"]]:
    """Every frame that a player shows. Damage raises `InputError` after the frames before it."""
    with _opened(path) as stream:
        yield from frames_of(stream, path)


def frames_of(stream: Any, path: str) -> Iterator[tuple[Timing, "VideoFrame"]]:
    """`read_video` for a stream that is open."""
    rate, number, seconds = frame_rate(stream), -1, Fraction(0)
    stream.codec_context.thread_type, first, reached = "AUTO", None, 0.0

    def frames() -> Iterator[Any]:
        nonlocal reached
        for packet in stream.container.demux():
            reached = max(reached, float(((packet.pts or 0) + (packet.duration or 0)) * (packet.time_base or 0)))
            yield from packet.decode() if packet.stream is stream else ()

    for number, frame in enumerate(frames()):
        stamp: Any = None if frame.pts is None else frame.pts * frame.time_base
        first = stamp if first is None else first
        # A raw stream has no timestamps, and a spliced one may go back in time.
        is_stamped = stamp is not None and (stamp - first > seconds or not number)
        seconds = stamp - first if is_stamped else seconds + (1 / rate if number else 0)
        yield Timing(number, seconds, rate), frame
    length = max(
        (stream.duration or 0) * (stream.time_base or 0),
        stream.frames / rate * (stream.container.format.name == "avi"),
    )
    is_cut = seconds < 0.95 * length - 3 / rate and number + 1 < stream.frames
    if stream.container.format.name.startswith(("matroska", "flv")):  # which state only their longest stream's end
        length = (stream.container.duration or 0) / 1e6
        is_cut = reached < 0.95 * length - 3 / rate
    if number < 0 or is_cut:
        cause = f"it ends after {float(seconds):.1f} of {float(length):.1f} seconds" if number >= 0 else "no frames"
        raise InputError(f"{path}: the video cannot be read: {cause}.")


def frame_pixels(frame: "VideoFrame", decoding: Decoding, path: str) -> np.ndarray:
    """A frame's RGB bytes, turned as a player shows them. Deep grey frames are a sensor's counts."""
    bands = frame.format.components
    pixels = frame.to_ndarray(format="gray16le" if len(bands) == 1 and bands[0].bits > 8 else "rgb24")
    return to_rgb(np.rot90(pixels, round(frame.rotation / 90)), decoding, path)
