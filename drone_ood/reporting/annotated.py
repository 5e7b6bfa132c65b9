"""Annotated pictures and videos, drawn fast enough to keep up with a detector."""

import colorsys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from fractions import Fraction
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from drone_ood.data.video import Timing
from drone_ood.files import replacing, write_all


def annotate(
    pixels: np.ndarray, boxes: np.ndarray, labels: np.ndarray, texts: Sequence[str], mask: np.ndarray | None = None
) -> np.ndarray:
    """A BGR copy of RGB `pixels` with boxes and texts. Where the `mask`, of any size, is false, it is darkened."""
    canvas = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    if mask is not None:
        skipped = cv2.resize((~mask).astype(np.uint8), canvas.shape[1::-1], interpolation=cv2.INTER_NEAREST)
        cv2.copyTo(cv2.convertScaleAbs(canvas, alpha=0.5), skipped, canvas)
    weight = max(1, round(max(canvas.shape) / 1200)) if any(texts) else 1
    for box, label, text in list(zip(boxes.tolist(), labels.tolist(), texts, strict=True))[::-1]:
        left, top, right, bottom = map(round, box)
        colour = [255 * part for part in colorsys.hsv_to_rgb(label * 0.618 % 1, 0.75, 1)]
        cv2.rectangle(canvas, (left, top), (right, bottom), colour, weight)
        place = left, max(top - 3, 9 * weight)
        cv2.putText(canvas, text, place, cv2.FONT_HERSHEY_SIMPLEX, 0.35 * weight, colour, weight, cv2.LINE_AA)
    return canvas


class MediaWriter:
    """Writes frames under `folder`. A file keeps its whole name, so that `a.png` and `a.jpg` stay apart."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._video: tuple[str, _VideoWriter] | None = None
        self._taken: set[Path] = set()

    def _path(self, name: str, suffix: str) -> Path:
        path = self.folder / (name if name.endswith(suffix) else name + suffix)
        while path in self._taken:  # as `a.png` and `a.png.jpg` would be
            path = path.with_name(path.name + suffix)
        self._taken.add(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def write(self, name: str, canvas: np.ndarray, timing: Timing | None) -> None:
        """Add a BGR picture, or with a `timing`, the next frame of a video."""
        if self._video and self._video[0] != name:
            self.close()
        if timing is None:
            with replacing(self._path(name, ".jpg"), durable=False) as partial:
                partial.write_bytes(cv2.imencode(".jpg", canvas, [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes())
            return
        self._video = self._video or (name, _VideoWriter(self._path(name, ".mp4"), canvas.shape[1::-1], timing.rate))
        self._video[1].write(canvas, timing.seconds)

    def close(self) -> None:
        """Finish the open video."""
        video, self._video = self._video, None
        if video:
            video[1].close()


class _VideoWriter:
    """H.264 at the source's timestamps. The file is in fragments until it is closed, so whatever was written plays."""

    def __init__(self, path: Path, size: tuple[int, int], rate: Fraction) -> None:
        import av

        self.file, self.tick = path.open("wb", buffering=0), Fraction(1, 90_000)
        self.writes = _WholeWrites(self.file)
        options = {"movflags": "hybrid_fragmented", "frag_duration": "500000", "flush_packets": "1"}
        self.container = av.open(self.writes, "w", "mp4", options=options)
        encoder = {"preset": "veryfast", "tune": "zerolatency", "crf": "22"}
        self.stream: Any = self.container.add_stream("h264", rate.limit_denominator(1001), encoder)
        codec = self.stream.codec_context
        codec.width, codec.height = (side + side % 2 for side in size)  # as the usual pixel format needs
        codec.pix_fmt, codec.time_base, self.duration = "yuv420p", self.tick, 1 / rate
        self._frame: Any = av.VideoFrame.from_ndarray
        self._last = -1

    def write(self, canvas: np.ndarray, seconds: Fraction) -> None:
        """Add a BGR frame."""
        frame = self._frame(
            cv2.copyMakeBorder(canvas, 0, canvas.shape[0] % 2, 0, canvas.shape[1] % 2, cv2.BORDER_REPLICATE), "bgr24"
        )
        frame.pts = self._last = max(round(seconds / self.tick), self._last + 1)
        frame.time_base = self.tick
        self._mux(frame)

    def _mux(self, frame: Any) -> None:
        for packet in self.stream.encode(frame):
            packet.duration = round(self.duration / packet.time_base)
            self.container.mux(packet)

    def close(self) -> None:
        """Write what is pending, and the index."""
        with self.file, self.writes, self.container:
            self._mux(None)


class _WholeWrites(AbstractContextManager[Any]):
    """A file whose writes fail rather than fall short, as the last one before a full disk would."""

    def __init__(self, file: Any) -> None:
        self.file, self.seek, self.tell = file, file.seek, file.tell
        self.error: OSError | None = None

    def __exit__(self, *_: object) -> None:
        """Raise the failure itself, where FFmpeg would only say that a callback failed."""
        if self.error:
            raise self.error

    def write(self, content: bytes) -> int:
        """Write all of `content`."""
        try:
            return write_all(self.file, content)
        except OSError as error:
            self.error = error
            raise
