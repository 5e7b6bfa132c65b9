"""The commands from end to end, for a few steps each."""

import subprocess
import sys

import pytest
import torch

from drone_ood.api.run_folder import SCORE_PLOTS, RunFolder
from drone_ood.reporting.plots import read_history
from tests.support import QUICK, read_json, refusal, run, write_visdrone

CROWD = "".join(f"{at % 30 * 5},{at // 30 * 3},9,9,1,{at % 10 + 1},0,0\n" for at in range(900))


@pytest.fixture
def visdrone(tmp_path):
    """Arguments for a tiny VisDrone with an empty image, a flat box, an ignored region and a crowd."""
    files = {"empty": "", "flat": "61,15,4,0,1,4,0,0\n5,5,40,40,0,0,0,0\n", "crowd": CROWD, "one": "9,9,30,30,1,4,0,0"}
    for split in ("train", "val", "test-challenge"):
        write_visdrone(tmp_path / "data", split, files)
    model = "backbone=tiny", "data.image_size=160", "data.batch_size=1", "data.repeats=1", "data.workers=0"
    return "data=visdrone", f"data.root={tmp_path / 'data'}", *model, *QUICK[2:], f"run_dir={tmp_path / 'run'}"


def test_a_run_learns_and_fills_its_folder(trained):
    assert read_json(trained / "metrics.json")["coco/AP50"] > 10
    plots = {path.stem for path in (trained / "plots").iterdir()}
    assert plots == {"predictions", "masks", "losses", "active", "ap", *SCORE_PLOTS}
    history = read_history(trained / "metrics.csv")
    assert {f"loss/{term}" for term in ("total", "qfl", "giou", "dfl", "mask")} <= history.keys()
    assert (trained / "config.yaml").is_file()
    for name in ("best", "last"):
        content = torch.load(trained / "checkpoints" / f"{name}.ckpt", weights_only=True)
        assert content["drone_ood"]["classes"] == ["car", "truck", "boat", "tent"]


def test_eval_repeats_the_runs_scores_at_any_batch_size_and_from_its_files(trained, tmp_path):
    run("eval", f"ckpt={trained / 'checkpoints/best.ckpt'}", f"run_dir={tmp_path / 'same'}")
    run("eval", f"ckpt={trained}", "data=demo", "data.batch_size=1", f"run_dir={tmp_path / 'single'}")
    run("eval", f"predictions={tmp_path / 'same/results.zip'}", "data.scenes.val=6", f"run_dir={tmp_path / 'files'}")
    want = read_json(trained / "metrics.json")
    same, single, files = (read_json(tmp_path / name / "metrics.json") for name in ("same", "single", "files"))
    assert same == pytest.approx(want, abs=1e-4)
    assert single == pytest.approx(want, abs=1 if torch.cuda.is_available() else 0.01)
    assert files == pytest.approx({name: want[name] for name in files}, abs=0.01)


def test_a_users_own_config_is_never_overwritten(tmp_path):
    (tmp_path / "config.yaml").write_text("my: settings")
    assert "would be lost" in refusal("train", *QUICK, f"run_dir={tmp_path}")
    assert (tmp_path / "config.yaml").read_text() == "my: settings"


def test_two_runs_cannot_share_a_folder(tmp_path):
    with RunFolder(tmp_path).occupied():
        assert "Another run is at work" in refusal("train", *QUICK, f"run_dir={tmp_path}")


def test_a_finished_run_is_never_overwritten(trained):
    before = {path: path.stat().st_mtime_ns for path in trained.rglob("*")}
    assert "already holds a run" in refusal("train", *QUICK, f"run_dir={trained}")
    assert "holds a training run" in refusal("eval", f"ckpt={trained}", f"run_dir={trained}")
    assert before == {path: path.stat().st_mtime_ns for path in trained.rglob("*")}


@pytest.mark.parametrize("head", ["dense", "ceasc"])
def test_awkward_visdrone_trains_and_writes_server_files(visdrone, tmp_path, head):
    before = sorted((tmp_path / "data").rglob("*"))
    run("train", f"head={head}", "trainer.log_every_n_steps=1", *visdrone)
    history = read_history(tmp_path / "run/metrics.csv")
    losses = torch.tensor(history["loss/total"][1])
    assert len(losses) == 4 and losses.isfinite().all()
    ratios = {f"mask_P{level}/{name}" for level in range(3, 8) for name in ("class", "box", "target")}
    assert ({"loss/norm", "loss/amm", *ratios} <= history.keys()) == (head == "ceasc")
    assert {"visdrone/AP", "visdrone/AR500", "coco/AP50"} <= read_json(tmp_path / "run/metrics.json").keys()
    run("eval", f"ckpt={tmp_path / 'run'}", "data.split=test-challenge", f"run_dir={tmp_path / 'test'}")
    assert {path.stem for path in (tmp_path / "test/results").iterdir()} == {"empty", "flat", "crowd", "one"}
    assert sorted((tmp_path / "data").rglob("*")) == before


@pytest.mark.parametrize("limit", ["trainer.max_steps=1", "trainer.limit_val_batches=0"])
def test_a_run_cut_short_still_has_its_files(tmp_path, limit):
    run("train", *QUICK, limit, f"run_dir={tmp_path}")
    assert {path.name for path in (tmp_path / "checkpoints").iterdir()} == {"best.ckpt", "last.ckpt"}
    assert ("coco/AP" in read_json(tmp_path / "metrics.json")) == ("steps" in limit)


@pytest.mark.parametrize(
    ("logger", "pattern"), [("wandb", "wandb/offline-run-*/**/*.png"), ("tensorboard", "*/events*")]
)
def test_loggers_work_without_an_account(tmp_path, monkeypatch, logger, pattern):
    pytest.importorskip(logger)
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "none"))
    run("train", *QUICK, f"logger={logger}", f"run_dir={tmp_path}")
    assert len(list(tmp_path.glob(pattern))) >= 1


def test_a_seed_repeats_its_run(tmp_path):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        run("train", *QUICK, f"seed={seed}", "trainer.accelerator=cpu", f"run_dir={tmp_path / name}")
    a, b, c = (RunFolder.read_model(tmp_path / name).weights["head.towers.0.mask.weight"] for name in "abc")
    assert torch.equal(a, b) and not torch.equal(a, c)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train head=sparse", "head=sparse is not known. Choose from: ceasc, dense, querydet"),
        ("train widht=64", "widht is not a setting of train. Did you mean width?"),
        ("train epochs=3", "Did you mean trainer.max_epochs?"),
        ("train backbone.pretrained=no", "must be true or false"),
        ("train width", "key=value"),
        ("train width=wide", "width=wide must be a whole number"),
        ("train data.batch_size=0", "data.batch_size=0 must be"),
        ("train data.image_size=99999", "data.image_size=99999 must be a whole number from 32 to 8192"),
        ("train optimizer.lr=fast", "optimizer.lr=fast must be a number"),
        ("train +trainer.speed=1", "trainer.speed is not a setting"),
        ("train +head.colour=1", "colour"),
        ("train trainer.max_epochs=many", "trainer.max_epochs=many must be"),
        ("train backbone.name=resnet19", "not a timm model. Close: resnet18"),
        ("train data.root=.", "Name its format too"),
        ("train data=visdrone data.root=missing", "missing is not a folder"),
        ("train data=visdrone data.root=.", "has no train split"),
        ("eval", "Give one of"),
        ("eval ckpt=missing.ckpt", "missing.ckpt does not exist"),
        ("eval ckpt=junk.ckpt", "junk.ckpt is not a whole zip archive"),
        ("eval predictions=.", "holds no .json result files"),
        ("benchmark active=2", "active=2 must be a number from 0 to 1"),
        ("fly", "fly is not a command"),
    ],
)
def test_bad_input_gets_one_message(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "junk.ckpt").write_text("not a checkpoint")
    extra = ["logger=csv"] if " " in arguments else []
    command, *settings = arguments.split()
    assert message in refusal(command, *extra, *settings)


@pytest.mark.parametrize(("keep", "workers"), [(5, 0), (2000, 0), (2000, 1)])
def test_an_unreadable_image_is_named(visdrone, tmp_path, keep, workers):
    image = tmp_path / "data/VisDrone2019-DET-train/images/one.jpg"
    image.write_bytes(image.read_bytes()[:keep])
    assert refusal("train", *visdrone, f"data.workers={workers}").startswith(
        f"error: {image}: the image cannot be read"
    )


def test_a_checkpoint_refuses_other_networks_classes_and_newer_formats(trained, visdrone, tmp_path):
    folder = f"run_dir={tmp_path / 'out'}"
    assert "different network" in refusal("eval", f"ckpt={trained}", "width=32", folder)
    assert "but data=visdrone has pedestrian" in refusal("eval", f"ckpt={trained}", *visdrone[:2], folder)
    torch.save({"drone_ood": {"format": 99}}, tmp_path / "future.ckpt")
    assert "format 99" in refusal("eval", f"ckpt={tmp_path / 'future.ckpt'}", folder)


def test_benchmark_of_a_checkpoint(trained, tmp_path):
    run("benchmark", f"ckpt={trained}", "seconds=0", "images=6", f"run_dir={tmp_path}")
    results = read_json(tmp_path / "benchmark.json")
    assert results["sparse/active"] == pytest.approx(read_json(trained / "metrics.json")["mask/active"], abs=1e-3)
    assert results["speedup"] == results["dense/ms"] / results["sparse/ms"]
    assert results["sparse/gmac"] < results["dense/gmac"] and results["sparse/peak_mb"] > 1


@pytest.mark.parametrize(
    ("arguments", "key", "low", "high"),
    [
        (("active=0.3", "images=2", "batch=2", "seconds=0"), "sparse/active", 0.15, 0.45),
        (("mode=train", "steps=2", *QUICK[:2]), "sparse/peak_mb", 5, 5000),
    ],
)
def test_benchmark_of_an_untrained_model(tmp_path, arguments, key, low, high):
    run("benchmark", "data=demo", *arguments, f"run_dir={tmp_path}")
    assert low < read_json(tmp_path / "benchmark.json")[key] < high


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"]])
def test_help_does_not_load_torch(arguments):
    result = subprocess.run([sys.executable, "-X", "importtime", "-m", "drone_ood", *arguments], capture_output=True)
    assert result.returncode == 0 and b"key=value" in result.stdout and b" torch" not in result.stderr
