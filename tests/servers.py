"""Live sources on loopback: motion JPEG or a file over HTTP, and H.264 over RTSP."""

import base64
import re
import socketserver
import struct
import threading
import time
from contextlib import contextmanager, suppress
from itertools import count

import av
import cv2
import numpy as np

from drone_ood.data.readers.demo import draw_scene

LOGIN = "pilot:s3cret"
SCENE = draw_scene("", np.random.default_rng(1)).image


def stamped(number):
    """The scene, with a number written in its top rows as sixteen black or white blocks."""
    pixels = SCENE.copy()
    pixels[:16] = np.repeat(255 * (number >> np.arange(16) & 1), 20)[:, None]
    return pixels


def stamp_of(pixels):
    return int((pixels[8, 10::20, 1] > 128) @ (1 << np.arange(16)))


class Camera(socketserver.StreamRequestHandler):
    """Each connection sends as many frames as the next of `server.lives`, and is then cut."""

    def request_lines(self):
        return "".join(iter(lambda: self.rfile.readline().decode().strip("\r\n") + "\n", "\n"))

    def is_known(self, request):
        return base64.b64encode(LOGIN.encode()).decode() in request

    def frames(self):
        for _ in range(next(self.server.lives, 0)):
            time.sleep(1 / self.server.rate)
            self.server.sent.append(time.monotonic())
            yield stamped((len(self.server.sent) - 1) % 2**16)

    def handle(self):
        with suppress(OSError):
            self.serve()


class Silent(Camera):
    def serve(self):
        self.rfile.read()


class Http(Camera):
    def serve(self):
        if not self.is_known(self.request_lines()):
            self.wfile.write(b'HTTP/1.0 401 Unauthorized\r\nWWW-Authenticate: Basic realm="camera"\r\n\r\n')
        elif self.server.file:
            self.wfile.write(
                b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(self.server.file), self.server.file)
            )
        else:
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace;boundary=frame\r\n\r\n")
            for pixels in self.frames():
                jpeg = cv2.imencode(".jpg", pixels[..., ::-1])[1].tobytes()
                self.wfile.write(
                    b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n" % (len(jpeg), jpeg)
                )


class Rtsp(Camera):
    """RTP is interleaved in the connection, with one NAL unit a packet."""

    SDP = "v=0\r\ns=camera\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:video\r\n"

    def serve(self):
        while request := self.request_lines():
            status, body, more = "200 OK", "", "Session: 1\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n"
            if not self.is_known(request):
                status, more = "401 Unauthorized", 'WWW-Authenticate: Basic realm="camera"\r\n'
            elif request.startswith("DESCRIBE"):
                body, more = self.SDP, f"Content-Type: application/sdp\r\nContent-Length: {len(self.SDP)}\r\n"
            self.wfile.write(f"RTSP/1.0 {status}\r\n{re.search('CSeq: .*', request)[0]}\r\n{more}\r\n{body}".encode())
            if request.startswith("PLAY"):
                return self.play()
        return None

    def play(self):
        encoder, sequence = av.CodecContext.create("h264", "w"), count()
        encoder.width, encoder.height, encoder.pix_fmt, encoder.gop_size = 320, 256, "yuv420p", 10
        encoder.options = {"preset": "ultrafast", "tune": "zerolatency", "x264-params": "slice-max-size=1200"}
        for at, pixels in enumerate(self.frames()):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = at
            units = [unit for packet in encoder.encode(frame) for unit in re.split(b"\0?\0\0\1", bytes(packet))[1:]]
            for unit in units:
                clock, kind = at * 90000 // self.server.rate % 2**32, 96 + 128 * (unit is units[-1])
                self.wfile.write(
                    struct.pack(">cBHBBHII", b"$", 0, 12 + len(unit), 128, kind, next(sequence) % 2**16, clock, 1)
                    + unit
                )


@contextmanager
def serving(kind, lives=(10**9,), rate=50, file=None):
    """Yields the server, whose `address` has the login."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), kind) as server:
        server.daemon_threads, server.block_on_close = True, False
        server.lives, server.rate, server.file, server.sent = iter(lives), rate, file, []
        scheme = "rtsp" if kind is Rtsp else "http"
        server.address = f"{scheme}://{LOGIN}@127.0.0.1:{server.server_address[1]}/live?token=s3cret"
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
