"""Frames from an address or a camera. No message of this module holds more of an address than its host."""

import logging
import re
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from datetime import UTC, datetime
from fractions import Fraction
from functools import partial
from time import monotonic
from typing import Any

import cv2

from drone_ood.data.frames import Frame, failed
from drone_ood.data.video import Timing, frame_pixels, frame_rate, frames_of, video_stream
from drone_ood.errors import InputError, without_secrets
from drone_ood.settings import CAMERA, Decoding

log = logging.getLogger(__name__)

_SCHEMES = "rtsp", "rtsps", "http", "https"
_PROTOCOLS = "http,https,httpproxy,tcp,tls,rtp,udp,crypto"
"""What a playlist or a redirection may lead to. Local files are not among them."""
_RETRY_SECONDS = 0.5
_BACKLOG_SECONDS = 1.0


class LiveSource:
    """A thread decodes the source, and keeps only its newest frame. A file at an address loses none.

    It reconnects until no frame has come for `timeout` seconds.
    """

    files: tuple[str, ...] = ()
    length = None

    def __init__(self, source: str, decoding: Decoding, stride: int, timeout: float) -> None:
        self._address, self.decoding, self.stride, self.timeout = source, decoding, stride, timeout
        self._connect: Callable[[], Generator[Frame, None, None]]
        if camera := CAMERA.fullmatch(source):
            self.name, self._connect = f"camera_{camera[1]}", partial(self._camera_frames, int(camera[1]))
        elif source.lower().partition("://")[0] in _SCHEMES:
            host = re.split(r"[/?#]", without_secrets(source).partition("://")[2])[0]
            self.name, self._connect = re.sub(r"[^\w.-]", "_", host).strip(".") or "stream", self._address_frames
        else:
            raise InputError(
                f"source={source.partition('://')[0]}:// is not read. Use {', '.join(_SCHEMES)} or a file."
            )
        self.is_live, self.dropped = True, 0
        self._changed, self._closed = threading.Condition(), threading.Event()
        self._newest: Frame | None = None
        self._cause, self._has_ended, self._count, self._heard_at = "", False, 0, 0.0
        self._reader = threading.Thread(target=self._read, daemon=True)

    def close(self) -> None:
        """Let go of the source."""
        self._closed.set()
        with self._changed:
            self._changed.notify_all()
        if self._reader.is_alive():
            self._reader.join(_RETRY_SECONDS)

    def __iter__(self) -> Iterator[Frame]:
        try:
            self._heard_at = monotonic()
            self._reader.start()
            while self._wait():
                with self._changed:
                    frame, self._newest = self._newest, None
                    self._changed.notify_all()
                assert frame is not None
                yield frame
        except InputError as error:
            yield failed(self.name, error)
        finally:
            self.close()

    def _wait(self) -> bool:
        """Whether there is a frame, or else the source has ended as a file does."""
        with self._changed:
            while not (self._newest or self._has_ended) and (left := self._heard_at + self.timeout - monotonic()) > 0:
                self._changed.wait(left)
            if self._newest or (self._has_ended and not self._cause):
                return self._newest is not None
            state = f"stopped after {self._count} frames" if self._count else "cannot be read"
            silence = "" if self._has_ended else f", as no frame came for timeout={self.timeout:g} seconds"
            raise InputError(f"The source {self.name} {state}{silence}: {self._cause or 'it does not answer'}.")

    def _read(self) -> None:
        start = None
        while not self._closed.is_set():
            try:
                with closing(self._connect()) as frames:
                    for frame in frames:
                        if self.is_live and frame.timing:  # whose own clock starts again with each connection
                            start = start or monotonic()
                            timing = Timing(self._count, Fraction(monotonic() - start), frame.timing.rate)
                            frame = frame._replace(timing=timing, received=datetime.now(UTC))
                        self._offer(frame)
                        if self._closed.is_set():
                            return
                self._cause = "it closed the connection" if self.is_live else ""
            except (
                Exception
            ) as error:  # whatever it is, the consumer must hear of it, and its text may have the address
                self._cause = getattr(error, "strerror", None) or without_secrets(str(error)).rstrip(".")
            if not self._count or not self.is_live:
                break
            if monotonic() - self._heard_at < _RETRY_SECONDS:
                log.warning("The source %s is lost: %s. Reconnecting.", self.name, self._cause)
            self._closed.wait(_RETRY_SECONDS)
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()

    def _offer(self, frame: Frame) -> None:
        with self._changed:
            if self._count % self.stride == 0:
                self._changed.wait_for(lambda: self.is_live or not self._newest or self._closed.is_set())
                self.dropped += self._newest is not None
                self._newest = frame
            self._count, self._heard_at, self._cause = self._count + 1, monotonic(), ""
            self._changed.notify_all()

    def _camera_frames(self, number: int) -> Generator[Frame, None, None]:
        camera = cv2.VideoCapture(number)
        try:
            if not camera.isOpened():
                raise InputError("there is no such camera, or it is in use")
            timing = Timing(0, Fraction(0), Fraction(max(camera.get(cv2.CAP_PROP_FPS), 0) or 30))
            while (image := camera.read()[1]) is not None:
                yield Frame(self.name, timing, partial(cv2.cvtColor, image, cv2.COLOR_BGR2RGB))
        finally:
            camera.release()

    def _address_frames(self) -> Generator[Frame, None, None]:
        import av
        from requests.certs import where

        options = {"protocol_whitelist": _PROTOCOLS, "rtsp_transport": "tcp", "analyzeduration": "500000"}
        options |= {"tls_verify": "1", "ca_file": where()}
        # A connection that falls silent is given up in time to try another.
        with av.open(self._address, "r", options=options, timeout=(self.timeout, self.timeout / 2)) as container:
            stream, kind = video_stream(container, self.name, lists=("hls",)), container.format.name
            has_length = (container.size or 0) > 0 and kind != "hls"
            is_still = has_length and kind.endswith("_pipe")
            self.is_live = not (container.duration or has_length)
            if self.is_live:
                timing = Timing(0, Fraction(0), frame_rate(stream))
                timed = ((timing, frame) for frame in _keeping_up(stream))
            for timing, frame in timed if self.is_live else frames_of(stream, self.name):
                yield Frame(
                    self.name, None if is_still else timing, partial(frame_pixels, frame, self.decoding, self.name)
                )


def _keeping_up(stream: Any) -> Iterator[Any]:
    """Decoded frames. If packets have been waiting for a second, only a key frame is decoded now and then."""
    from av import InvalidDataError

    asked = caught_up = decoded = monotonic()
    is_skipping = False
    for packet in stream.container.demux(stream):
        if (now := monotonic()) - asked > 0.002:  # it had to wait for this one
            caught_up = now
        is_behind = now - caught_up > _BACKLOG_SECONDS
        can_resume = packet.is_keyframe and (not is_behind or now - decoded > _BACKLOG_SECONDS / 2)
        if not (is_skipping := (is_behind or is_skipping) and not can_resume):
            with suppress(InvalidDataError):  # a radio link loses packets
                yield from packet.decode()
            decoded = monotonic()
        asked = monotonic()
