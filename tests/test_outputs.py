"""No command loses a user's file or a trained model, and an interrupted one leaves valid files."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time

import av
import pytest
import torch

import drone_ood
from drone_ood.api.run_folder import RunFolder
from drone_ood.data.images import Resize
from drone_ood.inference.predictor import Prediction, Predictor
from drone_ood.reporting import annotated, predictions
from drone_ood.reporting.plots import read_history
from drone_ood.structures import Detections
from tests.support import QUICK, read_json, refusal, run, write_image, write_scenes, write_text
from tests.test_media import write_video

TUNE = "size=demo", "data.image_size=320", "data.repeats=1", *QUICK[3:]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def frames_in(path):
    with av.open(str(path)) as container:
        return sum(1 for _ in container.decode(video=0))


def test_resuming_without_the_last_checkpoint_changes_nothing(trained, tmp_path):
    shutil.copytree(trained, folder := tmp_path / "run", ignore=shutil.ignore_patterns("last.ckpt"))
    before = contents(folder)
    assert "last.ckpt is missing" in refusal("train", f"resume={folder}") and contents(folder) == before


def test_scores_after_resuming_on_other_data_are_that_datas(trained, tmp_path):
    names = ["train/a", "train/b", "val/c", "val/d"]
    first, second = write_scenes(tmp_path / "first", names), write_scenes(tmp_path / "second", names, 10)
    for name in "cd":
        write_text(tmp_path / f"second/labels/val/{name}.txt", "0 0.5 0.5 0.9 0.9")
    old = drone_ood.train(*first, *TUNE, "optimizer.lr=0", {"init": trained, "run_dir": tmp_path / "run"})
    new = drone_ood.train({"resume": old.dir}, second[1], "trainer.max_epochs=2")
    assert old.metrics["coco/AP50"] > 20 and new.metrics["coco/AP50"] == 0


def test_classes_in_another_order_keep_their_scores_and_tiles_are_kept(trained, tmp_path):
    data = write_scenes(tmp_path / "data", ["train/a", "val/b", "val/c"])
    want = drone_ood.evaluate(*data, {"ckpt": trained, "run_dir": tmp_path / "want"}, "data.tile=256").metrics
    write_text(tmp_path / "data/data.yaml", "train: images/train\nval: images/val\nnames: [tent, boat, truck, car]")
    for split in ("train", "val"):
        shutil.copy(tmp_path / "data/classes.txt", tmp_path / "data/labels" / split)
    tiled = drone_ood.export({"ckpt": trained, "run_dir": tmp_path}, "format=weights", "data.tile=256")
    scored = drone_ood.evaluate(*data, {"ckpt": tiled, "run_dir": tmp_path / "got"})
    tuned = drone_ood.train(
        *data, "size=demo", *QUICK[3:], "optimizer.lr=0", "average=0", {"init": tiled, "run_dir": tmp_path / "run"}
    )
    assert want["coco/AP"] > 10 and scored.metrics == pytest.approx(want)
    assert (
        tuned.metrics["coco/AP"] > want["coco/AP"] / 2 and RunFolder(tuned.dir).read_settings()["data"]["tile"] == 256
    )


def test_no_input_is_written_to(trained, tmp_path):
    ckpt, folder = f"ckpt={trained}", f"run_dir={tmp_path / 'p'}"
    run("predict", ckpt, f"source={write_video(tmp_path / 'v.mp4')}", folder)
    run("eval", ckpt, folder)
    run("export", ckpt, "format=weights", folder)
    before = contents(tmp_path)
    for source in ("annotated/v.mp4", "annotated", "annotated/*"):
        assert "is an input" in refusal("predict", ckpt, f"source={tmp_path / 'p' / source}", folder)
    assert "would be lost" in refusal("export", f"ckpt={tmp_path / 'p/model.ckpt'}", "format=weights", folder)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("eval", "metrics.json"),
        ("eval", "results.zip"),
        ("eval", "results/mine.txt"),
        ("predict", "predictions.json"),
        ("predict", "annotated/mine.jpg"),
        ("export", "model.onnx"),
        ("benchmark", "benchmark.json"),
        ("inspect", "problems.txt"),
        ("train", "plots/losses.png"),
        ("report", "report.md"),
    ],
)
def test_a_users_file_is_never_overwritten(trained, tmp_path, command, name):
    own = {"predict": [f"ckpt={trained}", f"source={write_image(tmp_path / 'a.jpg')}"], "report": [trained]}
    own |= {"inspect": [], "train": QUICK}
    write_text(tmp_path / name, "mine")
    before = contents(tmp_path)
    assert "would be lost" in refusal(command, *own.get(command, [f"ckpt={trained}"]), f"run_dir={tmp_path}")
    assert contents(tmp_path) == before


def test_a_second_run_replaces_the_first_whole_unless_it_was_edited_or_is_at_work(trained, tmp_path):
    common = "predict", f"ckpt={trained}", f"run_dir={tmp_path / 'out'}"
    for name in "ab":
        run(*common, f"source={write_image(tmp_path / f'{name}.jpg')}")
    assert os.listdir(tmp_path / "out/annotated") == ["b.jpg"]
    with RunFolder(tmp_path / "out").occupied():
        assert "Another run is at work" in refusal(*common, f"source={tmp_path / 'a.jpg'}")
    write_text(tmp_path / "out/predictions.json", "corrected")
    assert "would be lost" in refusal(*common, f"source={tmp_path / 'a.jpg'}")


@pytest.mark.parametrize("module", [predictions, annotated])
def test_a_full_disk_keeps_what_was_done(trained, tmp_path, monkeypatch, module):
    room, source = 12_000 if module is predictions else 60_000, write_video(tmp_path / "v.mp4", range(0, 4000, 40))

    def write_all(file, content):
        if file.write(content[: max(0, room - file.tell())]) < len(content):
            raise OSError(errno.ENOSPC, "No space left on device")
        return len(content)

    monkeypatch.setattr(module, "write_all", write_all)
    assert "No space left" in refusal("predict", f"ckpt={trained}", f"source={source}", f"run_dir={tmp_path}")
    assert 5 < read_json(tmp_path / "predictions.json")[-1]["frame"] < 99
    with av.open(str(tmp_path / "annotated/v.mp4")) as container:
        assert len([frame for _, frame in zip(range(5), container.decode(video=0), strict=False)]) == 5


def test_sigterm_keeps_what_was_done(trained, tmp_path):
    source, output = write_video(tmp_path / "v.mp4", range(0, 40_000, 40), scenes=3), tmp_path / "predictions.json"
    with subprocess.Popen(
        [sys.executable, "-m", "drone_ood", "predict", f"ckpt={trained}", f"source={source}", f"run_dir={tmp_path}"]
    ) as job:
        while job.poll() is None and not (output.exists() and output.stat().st_size > 5000):
            time.sleep(0.01)
        job.terminate()
    assert job.returncode == 128 + signal.SIGTERM
    assert frames_in(tmp_path / "annotated/v.mp4") == read_json(output)[-1]["frame"] + 1 < 1000


def test_a_short_run_does_not_end_with_a_shut_mask(tmp_path):
    scores = drone_ood.train(
        "trainer.max_steps=100", "data.scenes.train=128", *QUICK[1:2], *QUICK[4:], f"run_dir={tmp_path}"
    )
    assert scores.metrics["mask/recall"] > 0.7 and scores.metrics["coco/AP50"] > 1


def test_a_mask_that_no_sample_opens_is_reopened_in_training(tmp_path):
    drone_ood.train(*QUICK, "head.start=0.000001", "head.depth=1", "data.repeats=80", f"run_dir={tmp_path}")
    ratios = read_history(tmp_path / "metrics.csv")["mask_P3/class"][1]
    assert ratios[0] < 0.005 and ratios[-1] > 0.02


def test_predict_says_that_a_mask_is_shut(trained, tmp_path, capsys):
    run(
        "predict",
        f"ckpt={trained}",
        f"source={write_image(tmp_path / 'a.jpg')}",
        "head.threshold=0.999999",
        f"run_dir={tmp_path}",
    )
    assert "masks stayed shut" in capsys.readouterr().out


def test_one_object_gets_one_box_but_a_rider_keeps_theirs(monkeypatch):
    boxes = torch.tensor([[0.0, 0, 40, 20], [1, 0, 41, 20], [10, 0, 30, 18]])
    found = Prediction(Detections(boxes, torch.tensor([0.9, 0.5, 0.4]), torch.arange(3)), None, 1.0)
    monkeypatch.setattr(Predictor, "run", lambda *_: [found])
    assert Predictor(torch.device("cpu"), Resize(64), None, 0.6, False).objects(None).detections.labels.tolist() == [
        0,
        2,
    ]


def test_predicts_own_results_score_as_the_checkpoint_does(trained, tmp_path):
    data = write_scenes(tmp_path / "data", ["train/a", "val/a", "val/b"])
    found = drone_ood.predict(
        {"ckpt": trained, "source": tmp_path / "data/images", "run_dir": tmp_path / "p"}, "min_score=0.05"
    )
    want, got = (
        drone_ood.evaluate(*data, {key: path, "run_dir": tmp_path / key}).metrics["coco/AP"]
        for key, path in (("ckpt", trained), ("predictions", found.path))
    )
    assert want > 10 and got == pytest.approx(want, rel=0.2)


def test_predict_neither_reads_earlier_results_nor_replaces_them_with_nothing(trained, tmp_path):
    source = {"ckpt": trained, "source": write_image(tmp_path / "a.jpg").parent}
    shutil.copy(tmp_path / "a.jpg", tmp_path / "a.THM")
    for name in ("first", "second"):
        drone_ood.predict(source, {"run_dir": tmp_path / name})
        assert [path.name for path in (tmp_path / name / "annotated").iterdir()] == ["a.jpg"]
    with pytest.raises(drone_ood.InputError, match="cannot be read"):
        drone_ood.predict(source | {"source": write_text(tmp_path / "notes.txt", "x"), "run_dir": tmp_path / "first"})
    assert (tmp_path / "first/annotated/a.jpg").exists()
