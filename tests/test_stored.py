"""What earlier releases stored. `stored/make_format1.sh` wrote the files."""

import shutil
from pathlib import Path

import pytest
import torch

import drone_ood
from drone_ood.api.run_folder import RunFolder
from tests.support import read_json, refusal, run
from tests.test_sweeps import read_report

pytestmark = pytest.mark.usefixtures("undrawn")


@pytest.fixture
def format1(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "stored/format1.zip", tmp_path / "old")
    return tmp_path / "old"


@pytest.mark.parametrize("name", ["run", "guided", "nas", "onnx"])
def test_checkpoints_and_exports_give_their_scores(format1, tmp_path, name):
    if name == "onnx":
        pytest.importorskip("onnxruntime")
    got = drone_ood.evaluate(
        {"ckpt": format1 / name, "run_dir": tmp_path / "new", "trainer.accelerator": "cpu"}
    ).metrics
    want = {key: value for key, value in read_json(format1 / name / "metrics.json").items() if key[:4] != "val/"}
    assert got == pytest.approx(want, abs=0.01)


def test_a_run_resumes_as_it_would_have(format1):
    more = "trainer.max_epochs=13", "trainer.limit_train_batches=3", "trainer.accelerator=cpu"
    drone_ood.train({"resume": format1 / "run"}, *more)
    got, want = (
        RunFolder.read_model(format1 / "run/checkpoints/last.ckpt").entries,
        torch.load(format1 / "resumed_head.pt"),
    )
    assert got["global_step"] == 12 * 25 + 3
    torch.testing.assert_close({name: got["state_dict"][name] for name in want}, want, atol=1e-5, rtol=1e-4)


def test_a_genotype_retrains(format1, tmp_path):
    brief = "logger=csv", "width=8", "data.scenes.train=8", "data.scenes.val=4", "trainer.max_steps=1", "ood=erm"
    new = drone_ood.train("task=retrain", *brief, {"genotype": format1 / "nas/search", "run_dir": tmp_path / "new"})
    cells = RunFolder.read_model(new.dir).metadata.settings["backbone"]["cells"]
    assert cells == read_json(format1 / "nas/search/genotype.json")


def test_a_sweep_skips_its_finished_jobs_and_reports_them_with_new_ones(format1):
    same = "logger=csv backbone.name=test_efficientnet width=16 head.depth=1 data.scenes.train=8 data.scenes.val=4"
    run(
        "train", "-m", *same.split(), "trainer.max_epochs=1", "seed=0,1", "head=dense,ceasc", f"run_dir={format1}/sweep"
    )
    assert sorted(path.parent.name for path in format1.glob("sweep/*/checkpoints")) == ["2", "3"]
    run("report", format1 / "sweep")
    assert [(row["head"], row["runs"]) for row in read_report(format1 / "sweep")] == [
        ("dense", "2"),
        ("ceasc", "1; 1 failed, with a shut mask"),
    ]


@pytest.mark.parametrize("setting", ["detector.nms_iou=0.3", "detector.max_detections=5", "detector.min_score=0.01"])
def test_an_export_refuses_what_it_has_built_in(format1, setting):
    pytest.importorskip("onnxruntime")
    assert f"another {setting.partition('=')[0]} built in" in refusal("eval", f"ckpt={format1 / 'onnx'}", setting)
