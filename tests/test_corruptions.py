"""Scores under bad light, weather and cameras."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import drone_ood
from drone_ood.data.corruptions import CORRUPTIONS, STRENGTHS, Corrupt
from drone_ood.data.images import Resize
from drone_ood.data.readers.demo import draw_scene
from drone_ood.data.samples import Sample
from tests.support import read_json, refusal


@pytest.mark.parametrize("name", CORRUPTIONS)
@settings(max_examples=4)
@given(seed=st.integers(0, 1000))
def test_each_grows_with_its_strength_and_follows_its_seed(name, seed):
    scene = draw_scene("", np.random.default_rng(seed))
    sample = Sample(scene.image, scene.boxes, scene.labels)
    results = [Corrupt(name, strength, seed)(sample, Resize(None), 0) for strength in STRENGTHS]
    changes = [np.abs(each.pixels.astype(int) - scene.image).mean() for each in results]
    assert 0 < changes[0] < changes[1] < changes[2] and (results[2].boxes == scene.boxes).all()
    assert (Corrupt(name, 3, seed)(sample, Resize(None), 7).pixels == results[2].pixels).all()


def test_darkness_is_stops_of_linear_light():
    grey = Sample(np.full((64, 64, 3), 200, np.uint8), np.zeros((0, 4)), np.zeros(0))
    assert Corrupt("darkness", 2)(grey, Resize(None), 0).pixels.mean() == pytest.approx(200 / 16 ** (1 / 2.2), abs=0.5)


def test_eval_repeats_its_scores_under_them(trained, tmp_path):
    scores = drone_ood.evaluate({"ckpt": trained, "corruptions": "all", "run_dir": tmp_path}).metrics
    means = [scores[f"corruption/{name}/coco/AP"] for name in CORRUPTIONS]
    assert scores["corruption/mean/coco/AP"] == pytest.approx(np.mean(means)) and np.mean(means) < scores["coco/AP"]
    assert scores["coco/AP"] == pytest.approx(read_json(trained / "metrics.json")["coco/AP"])
    assert (
        scores["corruption/fog/strength3/mask/recall"] <= scores["mask/recall"]
        and (tmp_path / "plots/corruptions.png").is_file()
    )
    fog = drone_ood.evaluate(
        {"ckpt": trained, "corruptions": ["fog"], "data.batch_size": 1, "run_dir": tmp_path}
    ).metrics
    assert fog["corruption/mean/coco/AP"] == pytest.approx(scores["corruption/fog/coco/AP"])
    assert "Choose from: darkness" in refusal("eval", f"ckpt={trained}", "corruptions=snow", f"run_dir={tmp_path}")
    assert "no effect without corruptions" in refusal("eval", f"ckpt={trained}", "seed=1")
