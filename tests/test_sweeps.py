"""Multiruns and their reports."""

import csv
import gc
import json
import subprocess
import sys

import pytest

from drone_ood.cli import main
from drone_ood.models.detectors.base import Detector
from drone_ood.reporting import formats
from drone_ood.training.detect import DetectionTask
from tests.support import OPEN, QUICK, read_json, refusal, run

pytestmark = pytest.mark.usefixtures("undrawn")


def read_report(folder):
    with (folder / "report.csv").open() as file:
        return list(csv.DictReader(file))


def test_a_table_from_one_command(tmp_path):
    run("train", "experiment=ceasc_table3", *QUICK, f"run_dir={tmp_path}")
    run("report", tmp_path)
    rows = read_report(tmp_path)
    assert [(row["head"], row["head.norm"], row["loss.alpha"]) for row in rows] == [
        ("dense", "auto", ""),
        ("ceasc", "none", "0.0"),
        ("ceasc", "ce_gn", "0.0"),
        ("ceasc", "ce_gn", "1.0"),
    ]
    assert list(rows[0])[3] == "coco/AP" and all(float(row["gmac"]) > 0 and float(row["fps"]) > 0 for row in rows)
    assert all((tmp_path / name).stat().st_size for name in ("report.md", "report.tex", "accuracy_latency.png"))


def test_equal_jobs_run_once(tmp_path):
    run("train", "-m", "head=dense", "mask=amm,fixed", *QUICK, f"run_dir={tmp_path}")
    assert read_json(tmp_path / "1/status.json")["of"] == "0" and not (tmp_path / "1/checkpoints").exists()


def test_a_sweep_that_grows_runs_only_its_new_jobs(tmp_path):
    run("train", "-m", "seed=1", *QUICK, f"run_dir={tmp_path}")
    first = (tmp_path / "0/checkpoints/last.ckpt").stat().st_mtime_ns
    run("train", "-m", "seed=0,1", *QUICK, f"run_dir={tmp_path}")
    run("report", tmp_path)
    assert [row["runs"] for row in read_report(tmp_path)] == ["2"]
    assert (tmp_path / "0/checkpoints/last.ckpt").stat().st_mtime_ns == first


def test_a_failed_job_loses_no_others_and_each_has_its_own_wandb_run(tmp_path, monkeypatch):
    wandb, closed, step = pytest.importorskip("wandb"), [], DetectionTask.training_step
    finish = wandb.Run.finish

    def record(run, exit_code):
        closed.append((run.group, run.name, exit_code))
        finish(run, exit_code)

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setattr(wandb.Run, "finish", record)
    monkeypatch.setattr(DetectionTask, "training_step", lambda s, b, i: 1 / 0 if s.config.seed == 1 else step(s, b, i))
    gc.collect()
    models = sum(type(x).__name__ == "GFL" for x in gc.get_objects())
    message = refusal("train", "-m", "seed=0,1,2", *QUICK[:4], "logger=wandb", f"run_dir={tmp_path / 'sweep'}")
    assert "Job 1 (seed=1) failed: ZeroDivisionError" in message
    assert closed == [("sweep", "seed=0", 0), ("sweep", "seed=1", 1), ("sweep", "seed=2", 0)]
    assert sum(issubclass(type(x), Detector) for x in gc.get_objects()) <= models
    run("report", tmp_path / "sweep")
    assert [row["runs"] for row in read_report(tmp_path / "sweep")] == ["2; 1 failed"]


def test_training_returns_its_score_to_the_sweeper(tmp_path, monkeypatch):
    returned, original = [], main._call
    monkeypatch.setattr(main, "_call", lambda *job: returned.append(original(*job)))
    run("train", "-m", *QUICK, OPEN, "detector.min_score=0", f"run_dir={tmp_path}")
    assert returned == [read_json(tmp_path / "0/metrics.json")["coco/AP"]]


@pytest.mark.acceptance
def test_a_sweep_on_the_submitit_launcher(tmp_path):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    arguments = "-m", "hydra/launcher=submitit_local", "head=dense,ceasc", *QUICK, f"run_dir={tmp_path}"
    subprocess.run([sys.executable, "-m", "drone_ood", "train", *arguments], check=True)
    run("report", tmp_path)
    assert [(row["head"], row["runs"]) for row in read_report(tmp_path)] == [("dense", "1"), ("ceasc", "1")]


def test_mean_and_spread_over_seeds(tmp_path):
    for job, (lr, seed, ap) in enumerate([(0.1, 0, 10), (0.1, 1, 14), (0.2, 0, 7), (0.3, 0, None)]):
        status = {"state": "finished" if ap else "failed", "settings": {"seed": seed, "optimizer": {"lr": lr}}}
        (tmp_path / str(job)).mkdir()
        for name, content in {"status": status, "metrics": {"coco/AP": ap}, "cost": {"gmac": 2, "ms": 5}}.items():
            (tmp_path / str(job) / f"{name}.json").write_text(json.dumps(content))
    run("report", tmp_path, f"run_dir={tmp_path / 'out'}")
    assert (tmp_path / "out/report.md").read_text(encoding="utf-8").splitlines()[2:] == [
        "| 0.1 | 12.00 ± 2.83 |  |  | 2.0 ± 0.0 |  |  | 2 |",
        "| 0.2 | 7.00 |  |  | 2.0 |  |  | 1 |",
        "| 0.3 |  |  |  |  |  |  | 1 failed |",
    ]
    assert "holds no runs" in refusal("report", tmp_path / "out")


def test_text_stays_text():
    cells = [["a"], ["=1+1"], ["-0.5"], ["x|<b>_%\\"]]
    assert formats.spreadsheet(cells).splitlines()[1:3] == ["'=1+1", "-0.5"]
    assert formats.markdown(cells).splitlines()[-1] == r"| x\|\<b>\_%\\ |"
    assert r"x\textbar{}\textless{}b\textgreater{}\_\%\textbackslash{} \\" in formats.latex(cells)
