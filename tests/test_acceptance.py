"""Long checks of accuracy and packaging. `make acceptance` runs them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import read_json, run

pytestmark = pytest.mark.acceptance

PROJECT = Path(__file__).parents[1]
VISDRONE = ("visdrone/val.tar", "visdrone/train-0.tar", "visdrone/train-1.tar")


def assert_demo_is_learnt(folder):
    scores = read_json(folder / "metrics.json")
    assert scores["coco/AP50"] >= 70 and scores["mask/active"] < 0.2


def test_the_demo_as_typed(tmp_path):
    subprocess.run([sys.executable, PROJECT / "train.py", "detector=gfl", "head=ceasc"], cwd=tmp_path, check=True)
    assert_demo_is_learnt(next((tmp_path / "runs").iterdir()))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_command_trains_anywhere(tmp_path, source):
    pip, requirement = [sys.executable, "-m", "pip", "--quiet"], f"git+{PROJECT.as_uri()}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path / "dist", PROJECT], check=True)
        requirement = next((tmp_path / "dist").glob("*.whl"))
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", requirement], check=True)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([tmp_path / "site/bin/drone-ood", "train", "run_dir=run"], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "site/drone_ood/conf/train.yaml").is_file()
    assert_demo_is_learnt(tmp_path / "run")


@pytest.mark.parametrize("head", ["dense", "ceasc"])
def test_the_small_recipe_learns_real_visdrone(unpack, tmp_path, head):
    data = "data=visdrone", f"data.root={unpack(*VISDRONE)}"
    run("train", *data, "size=small", f"head={head}", "logger=csv", f"run_dir={tmp_path / 'run'}")
    run("eval", f"ckpt={tmp_path / 'run'}", f"run_dir={tmp_path / 'eval'}")
    scores = read_json(tmp_path / "run/metrics.json")
    assert scores["visdrone/AP50"] >= 12 and (head == "dense" or scores["mask/active"] < 0.08)
    assert read_json(tmp_path / "eval/metrics.json") == pytest.approx(scores, abs=0.01)
