"""The Python interface, and settings on top of stored ones."""

import ast
import threading
from pathlib import Path

import pytest
import torch
import yaml
from lightning import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

import drone_ood
from drone_ood.api.run_folder import RunFolder
from drone_ood.api.session import configure
from drone_ood.config.multirun import multirun
from drone_ood.config.request import Request
from drone_ood.models.build import HEADS
from drone_ood.models.heads.ceasc import CEASCHead
from drone_ood.reporting.plots import read_history
from tests.support import OPEN, QUICK, read_json, rebuild, refusal, run, small_model, write_image, write_text
from tests.test_sweeps import read_report

pytestmark = pytest.mark.usefixtures("undrawn")

SHORT = *QUICK, "head.depth=1", "data.repeats=1"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A CEASC run under a shift, with a norm and a mask of its own."""
    own = "head.norm=gn", "mask=fixed", "shift=time", "data.scenes.train=24", "data.scenes.val=12"
    return drone_ood.train(*SHORT, OPEN, *own, {"run_dir": tmp_path_factory.mktemp("base")})


def resolved(command, *settings):
    return configure(Request(command, settings))[0]


def test_train_evaluate_export_and_load_twice_in_one_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (drone_ood.train(list(SHORT), {"head.start": 0.5, "detector.min_score": 0}) for _ in range(2))
    assert first.dir != second.dir and first.metrics == second.metrics == read_json(first.dir / "metrics.json")
    assert drone_ood.evaluate({"ckpt": first}).metrics == pytest.approx(first.metrics)
    exported = drone_ood.export({"ckpt": first.dir, "format": "weights"})
    assert exported.path.name == "model.ckpt" and len(drone_ood.load(exported)(write_image(tmp_path / "a.png")).names)


def test_training_says_its_device_length_and_time_left_even_in_a_thread(tmp_path, capsys):
    thread = threading.Thread(target=drone_ood.train, args=[*SHORT, "trainer.max_epochs=2", f"run_dir={tmp_path}"])
    thread.start()
    thread.join()
    printed = capsys.readouterr().out
    assert "Training on " in printed and "for 2 steps (epochs: 2)" in printed and "Epoch 2: 0:00:00 left" in printed


def test_lightning_callbacks_can_monitor_scores(tmp_path):
    callbacks = [EarlyStopping("coco/AP", 100, 2, mode="max"), ModelCheckpoint(tmp_path / "own", monitor="loss/total")]
    often = "trainer.max_epochs=9", "trainer.check_val_every_n_epoch=1", f"run_dir={tmp_path}"
    drone_ood.train(*SHORT, *often, callbacks=callbacks)
    assert read_history(tmp_path / "metrics.csv")["coco/AP"][0] == [1, 2, 3]
    assert RunFolder.read_model(callbacks[1].best_model_path).metadata.class_names[0] == "car"
    assert "trainer.callbacks cannot be set" in refusal(
        "train",
        *SHORT,
        "+trainer.callbacks=[{_target_:lightning.pytorch.callbacks.EarlyStopping}]",
        f"run_dir={tmp_path}/x",
    )


def test_patience_stops_a_run_that_does_not_improve(tmp_path):
    still = "optimizer.lr=0", "detector.min_score=1", "trainer.max_epochs=9", "trainer.check_val_every_n_epoch=1"
    drone_ood.train(*SHORT, *still, "patience=2", f"run_dir={tmp_path}")
    assert read_history(tmp_path / "metrics.csv")["coco/AP"][0] == [1, 2, 3]


def test_the_schedule_ends_with_a_run_that_time_ends(tmp_path, monkeypatch):
    now, rates = [0.0], []
    monkeypatch.setattr("lightning.pytorch.callbacks.timer.time", type("Clock", (), {"monotonic": lambda: now[0]}))

    class Tick(Callback):
        def on_train_batch_start(self, trainer, *_):
            now[0] += 1
            rates.append(trainer.optimizers[0].param_groups[0]["lr"] / 3e-3)

    limits = "trainer.max_epochs=50", "data.repeats=100", "data.batch_size=1", "trainer.max_time=00:00:00:20"
    drone_ood.train(*SHORT, *limits, f"run_dir={tmp_path}", callbacks=[Tick()])
    assert len(rates) == 20 and max(rates) > 0.8 and rates[-1] < 0.01


def test_each_row_over_init_runs_what_it_is_labelled(base, tmp_path):
    rows = "row=dense,norm_bn,fixed_50,ceasc"
    run("train", "-m", rows, *QUICK, f"init={base.dir}", f"run_dir={tmp_path}")
    dense, batch_norm, fixed, ceasc = (rebuild(tmp_path / job).head.tower(0) for job in "0123")
    assert not hasattr(dense, "mask") and type(batch_norm.norms[0]).__name__ == "ActiveBatchNorm"
    assert fixed.mask.target.ratio == 0.5 and type(ceasc.mask.target).__name__ == "LayerwiseAMM"
    assert type(ceasc.norms[0]).__name__ == "ContextNorm" and len(ceasc.convs) == 1
    run("report", tmp_path)
    labels = [(row["head"], row["mask"], row["head.norm"]) for row in read_report(tmp_path)]
    assert labels == [
        ("dense", "", "auto"),
        ("ceasc", "amm", "bn"),
        ("ceasc", "fixed", "ce_gn"),
        ("ceasc", "amm", "ce_gn"),
    ]


def test_a_sweep_is_deduplicated_by_the_stored_model_and_not_the_default_one(base, tmp_path):
    write_text(tmp_path / "data/classes.txt", "cow")
    for name in ("train/a", "val/b"):
        write_image(tmp_path / f"data/images/{name}.jpg", (160, 96 + len(name)))
        write_text(tmp_path / f"data/labels/{name}.txt", "0 0.5 0.5 0.25 0.5")
    data = "data=yolo", f"data.root={tmp_path / 'data'}", "data.image_size=160", "data.batch_size=1", *QUICK[3:]
    run("train", "-m", "loss.alpha=0,10", f"init={base.dir}", *data, f"run_dir={tmp_path / 'sweep'}")
    assert [rebuild(tmp_path / "sweep" / job).head.alpha for job in "01"] == [0, 10]


def test_a_finished_run_is_not_relabelled(base):
    before = (base.dir / "config.yaml").read_text()
    assert "would have no effect" in refusal("train", f"resume={base.dir}", "optimizer.lr=0.5")
    assert "head.start=0.1 has no effect" in refusal("train", f"resume={base.dir}", "head.start=0.1")
    assert (base.dir / "config.yaml").read_text() == before


def test_a_typed_recipe_replaces_the_network_of_init():
    assert resolved("train", "data=yolo", "init=drone_fast", "recipe=paper").width == 512


@pytest.mark.parametrize(("rows", "jobs"), [("glob(fixed_9*)", 3), ("choice(dense,ceasc)", 2)])
def test_rows_take_hydras_sweep_functions(tmp_path, rows, jobs):
    requests = []
    multirun("train", [f"row={rows}", f"run_dir={tmp_path}"], [], requests.append)
    assert len({request.label for request in requests}) == jobs


def test_resuming_applies_a_stretch_once(tmp_path):
    drone_ood.train(*SHORT, f"run_dir={tmp_path}")
    for _ in range(2):
        drone_ood.train(f"resume={tmp_path}", "stretch=3")
        assert RunFolder.read_model(tmp_path / "checkpoints/last.ckpt").entries["global_step"] == 3
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["trainer"]["max_epochs"] == 3
    assert resolved("train", f"resume={tmp_path}", "trainer.max_epochs=5").trainer.max_epochs == 5


def test_a_resumed_run_takes_no_shift_from_another_dataset(tmp_path):
    RunFolder(tmp_path).write_config(first := resolved("train", "data=visdrone", f"run_dir={tmp_path}"))
    assert resolved("train", f"resume={tmp_path}").data == first.data


def test_typed_choices_over_a_checkpoint_are_applied_or_refused_by_name(base, tmp_path):
    ckpt = f"ckpt={base.dir}"
    assert "ood/coco/AP" in base.metrics
    assert "ood/coco/AP" not in drone_ood.evaluate(ckpt, "shift=none", f"run_dir={tmp_path}").metrics
    assert resolved("eval", ckpt, "data=demo", "head=ceasc", "mask=fixed").head.options["norm"] == "gn"
    assert "experiment=drone_robust describes a different network" in refusal("eval", ckpt, "experiment=drone_robust")
    for setting in ("optimizer.lr=0.1", "loss.alpha=2", "head.start=0.1", "size=small", "experiment=ceasc_released"):
        assert f"{setting} has no effect on eval" in refusal("eval", ckpt, setting)


def test_a_recipes_threshold_applies_to_a_model_of_that_recipe_of_any_size(tmp_path):
    model = "experiment=drone_fast", "width=32", "neck.depth=1", "backbone.pretrained=false", "data.crop=64"
    folder = drone_ood.train(*QUICK[:2], *QUICK[3:], *model, f"run_dir={tmp_path}").dir
    assert resolved("eval", f"ckpt={folder}", "experiment=drone_robust").head.options["threshold"] == 0.15


def test_init_keeps_its_network_under_a_size_and_carries_what_fits(base, tmp_path):
    small = resolved("train", f"init={base.dir}", "size=small")
    assert (small.width, small.data.crop, small.head.options["norm"]) == (32, 320, "gn")
    tuned = drone_ood.train(*QUICK, f"init={base.dir}", "width=16", "optimizer.lr=0", f"run_dir={tmp_path}")
    before, after = (RunFolder.read_model(each.dir).weights for each in (base, tuned))
    assert len(after["neck.outputs.0.bias"]) == 16
    assert torch.equal(before["backbone.body.conv1.0.weight"], after["backbone.body.conv1.0.weight"])


def test_a_head_of_ones_own_is_kept_under_a_guided_mask(monkeypatch):
    class Mine(CEASCHead):
        def __init__(self, width, branches, *, mask, extra: int = 1, **shared):
            super().__init__(width, branches, mask=mask, **shared)

    monkeypatch.setitem(HEADS, "mine", Mine)
    head = small_model("head.name=mine", "mask=guided", "head.extra=2", "head.depth=1").head
    assert type(head) is Mine and head.tower(0).mask.shared and head.beta == 1


def test_imports_run_downwards_only():
    layers = "cli api config training reporting profiling inference ood nas models metrics data sparse".split()  # noqa: SIM905
    package, upwards = Path(drone_ood.__file__).parent, []
    for rank, layer in enumerate(layers):
        for path in (package / layer).rglob("*.py"):
            modules = [
                node.module for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)
            ]
            upwards += [(path.name, m) for m in modules if m.startswith(tuple(f"drone_ood.{x}" for x in layers[:rank]))]
    assert upwards == []
