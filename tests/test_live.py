"""Addresses and cameras, on servers of our own on loopback."""

import subprocess
import sys
import time
from itertools import islice
from pathlib import Path
from unittest import mock

import av
import cv2
import pytest
from hypothesis import given
from hypothesis import strategies as st

import drone_ood
from drone_ood.data.live import LiveSource
from drone_ood.errors import without_secrets
from drone_ood.settings import Decoding
from tests.servers import SCENE, Http, Rtsp, Silent, serving, stamp_of, stamped
from tests.support import read_json, refusal, run
from tests.test_media import write_video


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.mark.parametrize("kind", [Http, Rtsp])
def test_a_slow_consumer_gets_the_newest_frame(kind):
    with serving(kind) as server:
        source, behind = LiveSource(server.address, Decoding(), 1, 10), []
        for frame in islice(source, 8):
            behind.append(len(server.sent) - stamp_of(frame.read()))
            time.sleep(0.3)  # fifteen frames
    assert min(behind[-3:]) < 10 and source.dropped > 30


@pytest.mark.parametrize("kind", [Http, Rtsp])
def test_it_reconnects_then_gives_up_and_keeps_its_results_and_the_password(kind, trained, tmp_path, capfd):
    with serving(kind, lives=[40, 40]) as server:
        said = refusal(
            "predict",
            f"ckpt={trained}",
            f"source={server.address}",
            "timeout=3",
            "track=true",
            "save=[json,csv]",
            f"run_dir={tmp_path}",
        )
    rows = read_json(tmp_path / "predictions.json")
    assert "no frame came for timeout=3 seconds" in said and max(row["frame"] for row in rows) > 45
    assert (
        rows[0]["received"] < rows[-1]["received"] and sum(read_json(tmp_path / "counts.json").values()) < len(rows) / 3
    )
    with av.open(str(next((tmp_path / "annotated").iterdir()))) as video:
        assert len(list(video.decode(video=0))) >= len({row["frame"] for row in rows})
    printed = "".join(capfd.readouterr())
    written = [file.read_bytes() + bytes(file) for file in tmp_path.rglob("*") if file.is_file()]
    assert (
        "Reconnecting" in printed and "s3cret" not in said + printed and not any(b"s3cret" in each for each in written)
    )


def test_sources_that_give_nothing_are_clear_errors(trained, tmp_path, capsys):
    common = "predict", f"ckpt={trained}", "timeout=0.5", f"run_dir={tmp_path / 'out'}"
    with serving(Silent) as server:
        assert "cannot be read" in refusal(*common, f"source={server.address}")
    with serving(Http) as server:
        said = refusal(*common, f"source={server.address.replace('pilot', 'other')}")
    assert "401" in said and "s3cret" not in said and not (tmp_path / "out").exists()
    assert "file:// is not read" in refusal(*common, f"source=file://{tmp_path}")
    assert "may hold a password" in refusal(*common, "-m", f"source={server.address}")
    assert "s3cret" not in refusal("eval", f"source={server.address}") + refusal("predict", server.address)
    run(*common, f"source={server.address}", "--cfg", "job")
    assert "s3cret" not in capsys.readouterr().out


def test_a_file_at_an_address_loses_no_frame_and_ends(trained, tmp_path):
    video, model = write_video(tmp_path / "a.mkv"), drone_ood.load(trained)
    with serving(Http, file=video.read_bytes()) as server:
        got = list(model.stream(server.address, stride=3))
    assert [(each.frame, each.time, each.names) for each in got] == [
        (x.frame, x.time, x.names) for x in model.stream(video, stride=3)
    ]
    with serving(Http, file=cv2.imencode(".png", SCENE[..., ::-1])[1].tobytes()) as server:
        (still,) = model.stream(server.address)
    assert len(got) == 4 and still.frame is None and still.names == model(SCENE).names


def test_a_camera_by_its_number(trained, tmp_path):
    camera = mock.Mock(
        **{
            "get.return_value": 30.0,
            "read.side_effect": lambda: time.sleep(0.02) or (True, stamped(5)[..., ::-1].copy()),
        }
    )
    with mock.patch.object(cv2, "VideoCapture", return_value=camera) as opened:
        run("predict", f"ckpt={trained}", "source=1", "max_frames=3", f"run_dir={tmp_path}")
    rows = read_json(tmp_path / "predictions.json")
    assert opened.call_args.args == (1,) and camera.release.called and not (tmp_path / "counts.json").exists()
    assert len({row["frame"] for row in rows}) == 3 and rows[0]["file_name"] == "camera_1"


@given(st.text("ab:/@?#&= é%", max_size=8))
def test_no_password_survives(odd):
    for address in (
        f"rtsp://me:{odd}SECRET{odd}@host/x",
        "http://host/x?pwd=SECRET",
        f"http://host/x?user=me@home&pwd={odd.strip()}@SECRET",
        "me:SECRET@host/x",
        "rtsp:/me:SECRET@host",
        "rtsp://host:554/user=a_password=SECRET&b/1.sdp",
    ):
        said = without_secrets(f"source={address} is wrong.")
        assert "SECRET" not in said and said.endswith(" is wrong.")
    assert without_secrets("rtsp://me:p@ss@host:554/live?a=b") == "rtsp://host:554/live"


@pytest.mark.acceptance
def test_an_hours_frames_take_flat_memory_and_bounded_delay(trained, tmp_path):
    """An hour at ten frames a second, sent as fast as the model can nearly take them."""
    with serving(Rtsp, rate=120) as server:
        settings = (
            f"ckpt={trained}",
            f"source={server.address}",
            "track=true",
            "max_frames=36000",
            f"run_dir={tmp_path}",
        )
        process, resident = (
            subprocess.Popen([sys.executable, "-m", "drone_ood", "predict", *settings], stderr=subprocess.DEVNULL),
            [],
        )
        while process.poll() is None:
            resident.append(int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) * 4096 / 1e6)
            time.sleep(1)
        sent = len(server.sent)
    last, fifth = read_json(tmp_path / "predictions.json")[-1], len(resident) // 5
    print(f"MB by fifths: {resident[fifth::fifth]}, and {sent - last['frame']} frames behind")
    assert process.returncode == 0 and max(resident[-fifth:]) < max(resident[fifth : 2 * fifth]) + 30
    assert sent - last["frame"] < 5 * server.rate  # which includes its exit, and our wait for that
