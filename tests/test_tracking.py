"""Tracks and counts."""

from collections import Counter
from itertools import count

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import drone_ood
from benchmarks import tracking
from drone_ood.data.readers.demo import draw_scene
from drone_ood.inference.camera_motion import CameraMotion
from drone_ood.inference.tracking import Tracker
from tests.support import read_json, refusal, run, write_pixels

GROUND = np.hstack([draw_scene("", np.random.default_rng(seed)).image for seed in (1, 2)])


def follow(frames, pictures=None):
    """Frames of rows of box, score and label."""
    tracker, done = Tracker(count(1)), []
    for at, rows in enumerate(np.reshape(each, (-1, 6)) for each in frames):
        done += tracker.update(
            rows[:, :4], rows[:, 4], rows[:, 5].astype(int), rows[:, 4] > 0.5, pictures and pictures[at]
        )
    return done + tracker.finish()


@given(st.integers(0, 10**6))
def test_an_object_keeps_its_id_and_class_through_gaps_and_flickers_get_none(seed):
    random = np.random.default_rng(seed)
    speed, frames = random.uniform(-4, 4, 2), []
    for at in range(40):
        own = [*np.tile(200 + at * speed + random.normal(0, 0.5, 2), 2) + np.array([0, 0, 30, 20]), 0.9, at % 5 == 0]
        flicker = [1000 + 50 * at, 0, 1030 + 50 * at, 20, 0.9, 0]
        frames.append([flicker] if 15 <= at < 23 else [own, flicker])
    done = follow(frames)
    assert [each.ids.tolist() for each in done] == [[] if 15 <= at < 23 else [1] for at in range(40)]
    assert not any(each.labels.any() for each in done)


def test_doubtful_boxes_continue_a_track_but_start_none():
    frames = [[[0, 0, 20, 20, 0.9 if at < 4 else 0.2, 0], [50, 0, 70, 20, 0.2, 0]] for at in range(12)]
    assert [each.kept.tolist() for each in follow(frames)] == [[0]] * 12


@given(st.integers(-40, 40), st.sampled_from([1, 3]))
def test_the_cameras_motion_is_found(shift, scale):
    motion, ground = CameraMotion(), GROUND.repeat(scale, 0).repeat(scale, 1)
    found = [motion(np.ascontiguousarray(ground[:, left : left + 320 * scale])) for left in (100, 100 + shift)][1]
    assert found @ [160 * scale, 128 * scale, 1] == pytest.approx([160 * scale - shift, 128 * scale], abs=1)


def test_ids_survive_a_camera_that_jerks_further_than_an_object_is_wide():
    lefts = [100, 130, 95, 128, 90, 120, 92, 125]
    frames = [[[x - left, 50, x - left + 12, 62, 0.9, 0] for x in (200, 232, 264)] for left in lefts]
    pictures = [np.ascontiguousarray(GROUND[:, left : left + 320]) for left in lefts]
    assert [each.ids.tolist() for each in follow(frames, pictures)] == [[1, 2, 3]] * 8
    assert [each.ids.tolist() for each in follow(frames)] != [[1, 2, 3]] * 8


def test_real_tracks_are_counted_within_a_tenth(unpack):
    sequences = [each[::2] for each in tracking.real_tracks(unpack("uavdt/sample.tar.gz"))]
    totals = sum(
        tracking.identity_counts(each, tracking.ours(tracking.spoiled(each, 0.05, 0.15))) for each in sequences
    )
    assert totals[0] / totals[1] > 0.88 and totals[2] == pytest.approx(totals[3], rel=0.1)


def test_predict_and_stream_count_each_object_of_each_flight_once(trained, tmp_path, capsys):
    for flight in ("a", "b"):
        for at in range(12):
            write_pixels(tmp_path / f"in/{flight}/{at:02}.png", GROUND[:, 4 * at : 4 * at + 320])
    run("predict", f"ckpt={trained}", f"source={tmp_path / 'in'}", "track=true", f"run_dir={tmp_path / 'out'}")
    rows, counts = read_json(tmp_path / "out/predictions.json"), read_json(tmp_path / "out/counts.json")
    tracks = {(row["track_id"], row["category"], row["file_name"][0]) for row in rows}
    assert len(tracks) == max(row["track_id"] for row in rows) < len(rows) / 6
    assert Counter(name for _, name, _ in tracks) == +Counter(counts) and "objects" in capsys.readouterr().out

    model = drone_ood.load(trained)
    results = list(model.stream(tmp_path / "in", track=True))
    assert [row for each in results for row in each.rows()] == [
        {k: v for k, v in r.items() if k != "image_id"} for r in rows
    ]
    assert results[3].plot().shape == (256, 320, 3) and (results[3].plot() != results[3].image).any()
    converted = pytest.importorskip("supervision") and results[3].to_supervision()
    assert (
        converted.tracker_id.tolist() == results[3].track_ids.tolist()
        and [*converted["class_name"]] == results[3].names
    )

    name = results[0].names[0]
    chosen = list(model.stream(tmp_path / "in/a", stride=5, classes=name.upper()))
    assert [each.file_name for each in chosen] == ["00.png", "05.png", "10.png"] and set(chosen[0].names) == {name}
    assert "classes=[cow] is not known" in refusal(
        "predict", f"ckpt={trained}", f"source={tmp_path / 'in'}", "classes=[cow]"
    )
