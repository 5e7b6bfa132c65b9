"""Runs that are stopped, broken or spread over ranks."""

import errno
import multiprocessing
import os
import subprocess

import pytest
import torch

from drone_ood.api.run_folder import RunFolder
from drone_ood.reporting.plots import read_history
from drone_ood.training.detect import DetectionTask
from tests.support import OPEN, QUICK, read_json, refusal, run

pytestmark = pytest.mark.usefixtures("undrawn")

STEPS = (*QUICK, "data.scenes.train=24", "data.repeats=1", "trainer.max_epochs=3", "trainer.accelerator=cpu")
SEARCH = "task=search", "search.min_epochs=3"


class Crash(Exception):
    pass


def at_step(monkeypatch, step, action):
    """Call `action` on the loss of one step, once."""
    original, pending = DetectionTask.training_step, [step]

    def training_step(task, batch, index):
        loss = original(task, batch, index)
        return action(loss) if task.global_step in pending and pending.pop() else loss

    monkeypatch.setattr(DetectionTask, "training_step", training_step)


def crash(_):
    raise Crash


def last_weights(folder):
    return RunFolder.read_model(folder / "checkpoints/last.ckpt").entries["state_dict"]


@pytest.mark.parametrize(
    ("step", "extra"),
    [
        (1, ()),
        (6, ("average=0.9",)),
        (5, ("checkpoint_minutes=0",)),
        pytest.param(4, SEARCH, marks=pytest.mark.acceptance),
    ],
    ids=["before any checkpoint", "after an epoch", "within an epoch", "search"],
)
def test_a_resumed_run_ends_where_an_unbroken_one_does(tmp_path, monkeypatch, step, extra):
    run("train", *STEPS, *extra, f"run_dir={tmp_path / 'whole'}")
    at_step(monkeypatch, step, crash)
    with pytest.raises(Crash):
        run("train", *STEPS, *extra, f"run_dir={tmp_path / 'broken'}")
    run("train", f"resume={tmp_path / 'broken'}")
    torch.testing.assert_close(last_weights(tmp_path / "broken"), last_weights(tmp_path / "whole"), atol=0, rtol=0)
    whole, broken = (read_history(tmp_path / name / "metrics.csv") for name in ("whole", "broken"))
    assert whole["loss/total"] == broken["loss/total"] and whole["coco/AP"] == broken["coco/AP"]


def terminate_the_job(loss):
    """As a scheduler does it: from outside, and to the loader's workers too."""
    pids = [os.getpid(), *(worker.pid for worker in multiprocessing.active_children())]
    subprocess.run(["sh", "-c", 'kill "$@" && sleep 0.5', "sh", *map(str, pids)], check=True)
    return loss


@pytest.mark.parametrize("step", [4, pytest.param(5, marks=pytest.mark.acceptance)])
def test_sigterm_saves_and_the_run_carries_on(tmp_path, monkeypatch, step):
    run("train", *STEPS, f"run_dir={tmp_path / 'whole'}")
    at_step(monkeypatch, step, terminate_the_job)
    with pytest.raises(SystemExit, match="143"):
        run("train", *STEPS, "data.workers=1", f"run_dir={tmp_path / 'stopped'}")
    assert RunFolder.read_model(tmp_path / "stopped/checkpoints/last.ckpt").entries["global_step"] == step + 1
    run("train", f"resume={tmp_path / 'stopped'}")
    torch.testing.assert_close(last_weights(tmp_path / "stopped"), last_weights(tmp_path / "whole"), atol=0, rtol=0)


def test_resuming_keeps_the_wandb_run_and_the_best_score(tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    learning = "data.scenes.train=200", "data.scenes.val=6", "head.depth=1", "head=dense", "logger=wandb"
    run("train", *learning, "trainer.max_epochs=1", f"run_dir={tmp_path}")
    first = read_json(tmp_path / "metrics.json")
    run("train", f"resume={tmp_path}", "trainer.max_epochs=2", "trainer.limit_train_batches=2", "optimizer.lr=1")
    best, ruined = read_history(tmp_path / "metrics.csv")["coco/AP"][1]
    assert best == first["coco/AP"] > ruined
    assert read_json(tmp_path / "metrics.json") == first
    assert len({path.name.rsplit("-", 1)[1] for path in tmp_path.glob("wandb/offline-run-*")}) == 1

    run("train", f"resume={tmp_path}", "trainer.max_epochs=3", "detector.min_score=1", "optimizer.lr=0")
    assert read_json(tmp_path / "metrics.json")["coco/AP"] == 0, "a score under another threshold was kept"


def test_resuming_takes_a_new_rate_but_not_a_new_optimizer(tmp_path):
    run("train", *STEPS, "trainer.max_epochs=1", f"run_dir={tmp_path}")
    before = last_weights(tmp_path)["model.level_scales"]
    assert "Use init=" in refusal("train", f"resume={tmp_path}", "optimizer=sgd")
    run("train", f"resume={tmp_path / 'checkpoints/last.ckpt'}", "optimizer.lr=0", "trainer.max_epochs=2")
    assert RunFolder.read_model(tmp_path / "checkpoints/last.ckpt").entries["global_step"] == 6
    assert torch.equal(last_weights(tmp_path)["model.level_scales"], before)


def test_a_loss_that_is_not_finite_names_its_images_and_spares_the_checkpoint(tmp_path, monkeypatch):
    original = DetectionTask.training_step

    def poison(task, batch, index):
        if task.global_step == 4:
            task.model.level_scales.data.fill_(torch.nan)
        return original(task, batch, index)

    monkeypatch.setattr(DetectionTask, "training_step", poison)
    assert refusal("train", *STEPS, f"run_dir={tmp_path}").count("train_00") == 8
    assert all(weight.isfinite().all() for weight in last_weights(tmp_path).values())


def test_a_full_disk_spares_the_previous_checkpoint(tmp_path, monkeypatch):
    def fill(content, file):
        file.write(b"half a checkpoint")
        raise OSError(errno.ENOSPC, "No space left on device")

    at_step(monkeypatch, 4, lambda loss: monkeypatch.setattr(torch, "save", fill) or loss)
    assert "No space left" in refusal("train", *STEPS, f"run_dir={tmp_path}")
    assert RunFolder.read_model(tmp_path / "checkpoints/last.ckpt").entries["global_step"] == 3
    assert os.listdir(tmp_path / "checkpoints") == ["last.ckpt"]


def test_the_average_warms_up_and_is_what_gets_scored(tmp_path):
    run("train", *STEPS, "average=0.9999", "trainer.check_val_every_n_epoch=3", f"run_dir={tmp_path / 'run'}")
    run("train", *STEPS, "optimizer.lr=0", "trainer.max_steps=1", f"run_dir={tmp_path / 'start'}")
    name, weights = "head.towers.0.convs.0.weight", last_weights(tmp_path / "run")
    average, live, initial = (
        weights[f"average.{name}"],
        weights[f"model.{name}"],
        last_weights(tmp_path / "start")[f"model.{name}"],
    )
    assert 0 < (average - live).norm() < (average - initial).norm()
    assert torch.equal(RunFolder.read_model(tmp_path / "run").weights[name], average)


def test_two_ranks_inside_a_multirun_score_as_one_process_does(tmp_path):
    ranks = "trainer.devices=2", "data.scenes.val=1", "detector.min_score=0", OPEN, "ood=vrex", "trainer.max_epochs=1"
    run("train", "-m", "seed=0,1", *STEPS, *ranks, f"run_dir={tmp_path / 'sweep'}")
    assert [read_json(path)["state"] for path in tmp_path.glob("sweep/*/status.json")] == ["finished"] * 2
    run("eval", f"ckpt={tmp_path / 'sweep/1'}", "trainer.accelerator=cpu", f"run_dir={tmp_path / 'eval'}")
    assert read_json(tmp_path / "eval/metrics.json") == pytest.approx(read_json(tmp_path / "sweep/1/metrics.json"))
