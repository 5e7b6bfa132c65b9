"""Sensor images of any depth, and video as people have it."""

import os
import struct
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

import drone_ood
from drone_ood.data.images import image_size, read_image, to_rgb
from drone_ood.data.readers.demo import draw_scene
from drone_ood.data.video import frame_pixels, read_video
from drone_ood.errors import InputError
from drone_ood.settings import Decoding
from tests.support import read_json, refusal, run, write_image, write_text


def write_video(path, milliseconds=range(0, 400, 40), codec="mpeg4", rate=25, audio=0, scenes=1000, **options):
    """Demo scenes at the given times, with `audio` seconds of sound."""
    pictures = [draw_scene("", np.random.default_rng(at + 1)).image for at in range(min(scenes, len(milliseconds)))]
    with av.open(str(path), "w", **options) as container:
        stream = container.add_stream(codec, rate, width=320, height=256, bit_rate=4_000_000)
        stream.codec_context.time_base = Fraction(1, 1000) if rate == 25 else 1 / Fraction(rate)
        sound = container.add_stream("pcm_s16le", 8000, layout="mono") if audio else None
        for at, time in enumerate(milliseconds):
            frame = av.VideoFrame.from_ndarray(pictures[at % len(pictures)], "rgb24")
            frame.pts, frame.time_base = time if rate == 25 else at, stream.codec_context.time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * audio), np.int16), "s16", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux(sound.encode(silence))
    return path


def annotated_times(trained, source, folder):
    run("predict", f"ckpt={trained}", f"source={source}", f"run_dir={folder}")
    with next((folder / "annotated").iterdir()).open("rb") as file, av.open(file) as container:
        assert container.streams.video[0].codec_context.name == "h264"
        return [frame.time for frame in container.decode(video=0)]


def thermal(random, ground, rise):
    """Ground with a little noise and two dead pixels, and an animal that is `rise` warmer."""
    frame = random.normal(ground, rise / 15, (128, 160))
    frame[40:54, 60:78] += rise
    frame[0, :2] = 0, 2 * ground
    return frame


@pytest.mark.parametrize(
    ("kind", "suffix", "ground", "rise"),
    [
        ("u2", ".tif", 7480, 120),
        ("u2", ".png", 7480, 120),
        ("i2", ".tif", -900, 120),
        ("u4", ".tif", 2e9, 400),
        ("i4", ".tif", 70_000, 120),
        ("f2", ".tif", 21, 4),
        ("f4", ".TIFF", 0.02, 0.003),
        ("f8", ".tif", 290, 0.5),
    ],
)
@pytest.mark.parametrize("bands", [1, 3])
def test_contrast_survives_at_any_depth(tmp_path, kind, suffix, ground, rise, bands):
    frame, path = (
        np.dstack([thermal(np.random.default_rng(0), ground, rise)] * bands).astype(kind),
        tmp_path / f"a{suffix}",
    )
    if suffix == ".png":
        cv2.imwrite(str(path), frame)
    else:
        tifffile.imwrite(path, frame.squeeze(), compression="lzw", photometric="rgb" if bands == 3 else "minisblack")
    pixels = read_image(path)
    assert image_size(path) == (160, 128) and pixels.shape == (128, 160, 3)
    assert pixels[42:52, 62:76].mean() - pixels[70:].mean() > 150


@given(st.floats(0.01, 1000), st.floats(-1000, 1000))
def test_the_stretch_ignores_gain_offset_and_missing_values(gain, offset):
    frame = thermal(np.random.default_rng(0), 20, 5)
    changed = frame * gain + offset
    frame[100:110], changed[100:105], changed[105:110] = np.nan, -9999, np.inf
    assert np.abs(to_rgb(changed, Decoding(), "").astype(int) - to_rgb(frame, Decoding(), "")).max() <= 1


def test_a_fixed_range_is_the_same_for_every_image():
    assert to_rgb(np.array([[10.0, 20, 25, 40]]), Decoding(None, (20, 30)), "")[0, :, 0].tolist() == [0, 0, 128, 255]


@pytest.mark.parametrize("layout", ["pages", "interleaved", "planes", "rgb and infrared"])
def test_bands_are_chosen_and_never_dropped(tmp_path, layout):
    bands, path = (
        np.random.default_rng(0).integers(0, 256, (4 if "rgb" in layout else 5, 20, 30), np.uint8),
        tmp_path / "a.tif",
    )
    if layout == "pages":
        cv2.imwritemulti(str(path), list(bands))
    elif layout == "planes":
        tifffile.imwrite(path, bands, photometric="minisblack", planarconfig="separate")
    else:
        kind = {"photometric": "rgb", "extrasamples": [0]} if "rgb" in layout else {"photometric": "minisblack"}
        tifffile.imwrite(path, np.moveaxis(bands, 0, 2), planarconfig="contig", **kind)
    with pytest.raises(InputError, match=f"has {len(bands)} bands.*data.bands="):
        read_image(path)
    assert image_size(path) == (30, 20) and np.array_equal(
        read_image(path, Decoding((4, 1, 3))), np.dstack(bands[[3, 0, 2]])
    )


def test_a_model_keeps_its_bands_and_contrast(trained, tmp_path):
    pixels = draw_scene("", np.random.default_rng(1)).image
    cube = np.dstack([pixels[..., 2], pixels[..., 0] * 0, pixels[..., 0], pixels[..., 1]]).astype(np.uint16) * 4 + 1000
    tifffile.imwrite(tmp_path / "a.tif", cube, photometric="minisblack", planarconfig="contig")
    rule = "data.bands=[3,4,1]", "data.contrast=[1000,2024]"
    model = drone_ood.load(drone_ood.export({"ckpt": trained, "run_dir": tmp_path}, "format=weights", *rule))
    want = drone_ood.load(trained)(pixels).boxes
    assert len(want) and all(np.array_equal(model(image).boxes, want) for image in (tmp_path / "a.tif", cube))


@pytest.mark.parametrize(
    ("name", "times", "options"),
    [
        ("variable.mkv", [0, 40, 80, 700, 1500, 3370], {}),
        ("longer sound.mkv", range(0, 400, 40), {"audio": 3}),
        ("fast.mkv", [at * 1000 / 119.877 for at in range(10)], {"rate": Fraction(119877, 1000), "codec": "h264"}),
        ("raw.h264", range(0, 400, 40), {"codec": "h264"}),
    ],
)
def test_an_annotated_video_has_the_sources_timing(trained, tmp_path, name, times, options):
    source = write_video(tmp_path / name, times, **options)
    if name == "raw.h264":  # its header gives the rate
        times = [1000 * float(timing.seconds) for timing, _ in read_video(str(source))]
    want = [time / 1000 for time in times]
    assert annotated_times(trained, source, tmp_path) == pytest.approx(want, abs=2e-3) and len(want) > 5
    assert {round(row["time"], 2) for row in read_json(tmp_path / "predictions.json")} <= {
        round(t + d, 2) for t in want for d in (-1e-3, 1e-3)
    }


def test_a_trimmed_video_is_whole_and_a_cut_one_is_not(trained, tmp_path):
    content = bytearray(
        write_video(tmp_path / "a.mp4", range(0, 1600, 40), options={"movflags": "faststart"}).read_bytes()
    )
    (tmp_path / "cut.mp4").write_bytes(content[: len(content) // 2])
    ticks = struct.unpack_from(">I", content, content.index(b"mdhd") + 16)[0]
    struct.pack_into(">II", content, content.index(b"elst") + 12, 1200, ticks * 400 // 1000)
    (tmp_path / "a.mp4").write_bytes(content)
    assert len(annotated_times(trained, tmp_path / "a.mp4", tmp_path / "out")) == 30
    assert "could not be read" in refusal(
        "predict", f"ckpt={trained}", f"source={tmp_path / 'cut.mp4'}", f"run_dir={tmp_path}"
    )
    assert read_json(tmp_path / "predictions.json")


def test_a_rotated_video_is_upright(tmp_path):
    content = bytearray(write_video(tmp_path / "a.mp4").read_bytes())
    plain = frame_pixels(next(read_video(str(tmp_path / "a.mp4")))[1], Decoding(), "")
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, 0, 2**16, 0, -(2**16), 0)  # a quarter turn clockwise
    (tmp_path / "b.mp4").write_bytes(content)
    turned = frame_pixels(next(read_video(str(tmp_path / "b.mp4")))[1], Decoding(), "")
    assert np.array_equal(turned, np.rot90(plain, -1))
    assert np.abs(cv2.VideoCapture(str(tmp_path / "b.mp4")).read()[1][..., ::-1] - turned.astype(int)).mean() < 3


def test_a_folder_gives_every_video_and_counts_the_rest(trained, tmp_path, capsys):
    write_image(tmp_path / os.fsdecode(b"in/caf\xe9.jpg"))
    write_video(tmp_path / "in/a.nut").rename(tmp_path / os.fsdecode(b"in/vid\xe9o.dat"))
    write_text(tmp_path / "in/notes.txt", "Flown at noon. " * 500)
    write_text(tmp_path / "in/list.ffconcat", f"ffconcat version 1.0\nfile {write_video(tmp_path / 'private.mp4')}")
    run("predict", f"ckpt={trained}", f"source={tmp_path / 'in'}", f"run_dir={tmp_path / 'out'}")
    assert sorted(os.listdir(os.fsencode(tmp_path / "out/annotated"))) == [b"caf\xe9.jpg", b"vid\xe9o.dat.mp4"]
    assert "2 files are neither images nor videos" in capsys.readouterr().out


@pytest.mark.parametrize(("border", "tag"), [(0, None), (65535, None), (1, "1")])
def test_a_border_without_data_takes_no_contrast(tmp_path, border, tag):
    frame = thermal(np.random.default_rng(0), 7480, 120).astype("u2")
    frame[:, :10] = border
    tifffile.imwrite(tmp_path / "a.tif", frame, extratags=[(42113, "s", 0, tag)] if tag else [])
    pixels = read_image(tmp_path / "a.tif")
    assert np.median(pixels[40:54, 60:78]) - np.median(pixels[80:, 20:]) > 150


@pytest.mark.parametrize("suffix", [".ppm", ".jp2"])
def test_deep_colour_keeps_its_contrast(tmp_path, suffix):
    cv2.imwrite(
        str(tmp_path / f"a{suffix}"), np.dstack([thermal(np.random.default_rng(0), 7480, 120)] * 3).astype("u2")
    )
    pixels = read_image(tmp_path / f"a{suffix}")
    assert np.median(pixels[40:54, 60:78]) - np.median(pixels[80:]) > 100


def test_a_cut_matroska_file_is_reported(tmp_path):
    path = write_video(tmp_path / "a.mkv", range(0, 2000, 40))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=r"it ends after .* of 2\.0 seconds"):
        list(read_video(str(path)))
