"""Long checks of accuracy, packaging, memory and kills. `make acceptance` runs them."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from random import Random

import cv2
import numpy as np
import pytest
import torch

from drone_ood.data.images import Resize
from drone_ood.data.index import IndexBuilder
from drone_ood.data.loading import TrainBatchSampler, make_loader
from drone_ood.data.readers.demo import draw_scene
from drone_ood.data.samples import DetectionDataset
from drone_ood.reporting.plots import read_history
from tests.support import QUICK, peak_megabytes, read_json, run, write_image
from tests.test_resume import last_weights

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


def test_the_oldest_releases_that_we_allow_work(tmp_path):
    floors = re.findall(r'^    "([\w-]+)>=([\d.]+)', (PROJECT / "pyproject.toml").read_text(), re.MULTILINE)
    oldest = [f"{name}=={floor}" for name, floor in floors if name not in ("torch", "torchvision")]
    pip = [sys.executable, "-m", "pip", "--quiet", "install", "--no-deps", "--only-binary", ":all:"]
    subprocess.run([*pip, "--target", tmp_path, *oldest], check=True)
    tests = [f"tests/test_{name}.py" for name in ("media", "holdout", "metrics", "strangers", "stored", "recipe")]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", *tests], cwd=PROJECT, env=environment, check=True
    )
    assert len(oldest) > 10


@pytest.mark.parametrize("head", ["dense", "ceasc"])
def test_the_small_recipe_learns_real_visdrone(unpack, tmp_path, head):
    data = "data=visdrone", f"data.root={unpack(*VISDRONE)}"
    run("train", *data, "size=small", f"head={head}", "logger=csv", f"run_dir={tmp_path / 'run'}")
    run("eval", f"ckpt={tmp_path / 'run'}", f"run_dir={tmp_path / 'eval'}")
    scores = read_json(tmp_path / "run/metrics.json")
    assert scores["visdrone/AP50"] >= 12 and (head == "dense" or scores["mask/active"] < 0.08)
    assert read_json(tmp_path / "eval/metrics.json") == pytest.approx(scores, abs=0.01)


@pytest.mark.parametrize("head", ["dense", "ceasc"])
@pytest.mark.parametrize("detector", ["gfl", "retinanet", "fsaf", "faster_rcnn"])
def test_every_detector_learns_the_demo(tmp_path, detector, head):
    run("train", f"detector={detector}", f"head={head}", "logger=csv", f"run_dir={tmp_path}")
    assert read_json(tmp_path / "metrics.json")["coco/AP50"] >= 60


def test_a_search_changes_settles_and_retrains(tmp_path):
    run("train", "task=search_retrain", "shift=time", "logger=csv", f"run_dir={tmp_path}")
    history = read_history(tmp_path / "search/metrics.csv")
    assert any(len(set(values)) > 1 for name, (_, values) in history.items() if name.startswith("search_choice"))
    assert history["search/open_nodes"][1][-1] == 0
    assert read_json(tmp_path / "metrics.json")["coco/AP50"] >= 50


def test_no_method_costs_a_tenth_of_erms_accuracy(tmp_path):
    scores = {}
    for method in ("erm", "feat_orth", "irm", "vrex", "rsc"):
        run("train", "shift=time", "head=dense", f"ood={method}", "logger=csv", f"run_dir={tmp_path / method}")
        scores[method] = read_json(tmp_path / method / "metrics.json")["iid/coco/AP50"]
    assert min(scores.values()) > 0.9 * scores["erm"] > 60, scores
    assert read_history(tmp_path / "feat_orth/metrics.csv")["feat_orth/context_accuracy"][1][-1] > 0.8


def test_a_run_killed_twenty_times_ends_as_an_unbroken_one(tmp_path):
    settings = (
        *QUICK,
        "data.scenes.train=64",
        "trainer.max_epochs=12",
        "checkpoint_minutes=0",
        "trainer.accelerator=cpu",
    )
    command, folder, random = [sys.executable, PROJECT / "train.py"], tmp_path / "killed", Random(0)
    subprocess.run([*command, *settings, f"run_dir={tmp_path / 'whole'}"], check=True)
    partial, during_writes = folder / "checkpoints/.last.ckpt.partial", 0
    for attempt in range(20):
        partial.unlink(missing_ok=True)
        with subprocess.Popen(
            [*command, f"resume={folder}"] if attempt else [*command, *settings, f"run_dir={folder}"]
        ) as job:
            for pause in (random.uniform(0, 0.8), 0)[: 1 + attempt % 2]:  # every other kill aims at a write
                while not partial.exists() and job.poll() is None:
                    time.sleep(0.001)
                time.sleep(pause)
            job.kill()
        assert job.returncode == -signal.SIGKILL
        during_writes += partial.exists()
    subprocess.run([*command, f"resume={folder}"], check=True)
    assert during_writes >= 3
    torch.testing.assert_close(last_weights(folder), last_weights(tmp_path / "whole"), atol=0, rtol=0)


def test_predict_needs_no_more_memory_for_a_long_video(trained, tmp_path):
    peaks = []
    for count in (200, 2000):
        video = cv2.VideoWriter(str(tmp_path / f"{count}.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 30, (640, 512))
        for at in range(count):
            video.write(draw_scene("", np.random.default_rng(at), (640, 512)).image)
        video.release()
        peaks.append(
            peak_megabytes("predict", f"ckpt={trained}", f"source={tmp_path}/{count}.avi", f"run_dir={tmp_path}")
        )
    assert peaks[1] < peaks[0] + 50


def test_a_48_megapixel_photo_fits_in_4_gb(trained, tmp_path):
    cv2.imwrite(
        str(tmp_path / "a.jpg"), np.tile(draw_scene("", np.random.default_rng(0), (1000, 750)).image, (8, 8, 1))
    )
    arguments = f"ckpt={trained}", f"source={tmp_path / 'a.jpg'}", "data.tile=1024", "masks=true", f"run_dir={tmp_path}"
    assert peak_megabytes("predict", *arguments) < 4000
    assert max(row["bbox"][0] for row in read_json(tmp_path / "predictions.json")) > 7500


def test_loader_workers_do_not_grow_over_an_epoch(tmp_path):
    builder, image = IndexBuilder(), write_image(tmp_path / "a.jpg", (32, 32))
    for at in range(70_000):
        builder.add(str(at), image, (32, 32), [[1, 1, 9, 9, 0, 1]] * 18, "")
    order = TrainBatchSampler([(32, 32)] * 70_000, 64, 1, 0)
    loader, private = make_loader(DetectionDataset(builder.finish(), Resize(32)), order, 1, torch.device("cpu")), []
    for at, _ in enumerate(loader):
        if at in (50, len(order) - 1):
            report = Path(f"/proc/{loader._iterator._workers[0].pid}/smaps_rollup").read_text()
            private.append(int(report.split("Private_Dirty:")[1].split()[0]) / 1e3)
    assert private[1] - private[0] < 5


def test_compiling_changes_no_loss(tmp_path):
    for compiled in ("false", "true"):
        run("train", *QUICK, "head=dense", f"compile={compiled}", f"run_dir={tmp_path / compiled}")
    eager, compiled = (read_history(tmp_path / name / "metrics.csv")["loss/total"][1] for name in ("false", "true"))
    assert compiled == pytest.approx(eager, rel=0.02)
