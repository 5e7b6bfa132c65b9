"""Error analysis, against counts that are known by construction and against scikit-learn's curves."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

import drone_ood
from drone_ood.api.run_folder import RunFolder
from drone_ood.data.readers.demo import draw_scene
from drone_ood.metrics.errors import SCORES, analyse, judge
from drone_ood.reporting.errors import class_table
from drone_ood.structures import ANY_CLASS, Record
from tests.support import read_json, refusal, run


def box(at):
    return [30 * at, 0, 30 * at + 20, 20]


def test_each_kind_of_error_lands_in_its_cell():
    truth = np.array([box(at) for at in range(4)], float)
    record = Record(
        "a", None, (300, 20), truth, np.array([0, 0, 1, 1]), np.array([box(8)], float), np.array([ANY_CLASS])
    )
    rows = [
        [*box(0), 0.9, 0],  # found
        [*box(0), 0.8, 1],  # the same object's less likely class, which predict would not give
        [*box(1), 0.2, 0],  # under its threshold, so missed
        [*box(2), 0.7, 0],  # the wrong class
        [*box(6), 0.6, 1],  # on nothing
        [*box(8), 0.9, 1],  # in an ignored region
    ]
    errors = analyse([judge(record, np.array(rows, float))], 2, [0.5, 0.5])
    assert errors.confusion.tolist() == [[1, 0, 1], [1, 0, 1], [0, 1, 0]]
    assert errors.worst[0].missed.tolist() == [1, 2, 3]
    first = class_table(errors, ["car", "van"], {"coco_class_AP/car": 12.0})[0]
    assert [first[key] for key in ("objects", "found", "false_alarms", "precision", "AP")] == [2, 1, 1, 50, 12]


@given(st.integers(0, 10**6))
def test_the_threshold_has_the_best_f1(seed):
    random = np.random.default_rng(seed)
    is_real = np.arange(40) < 15
    scores, boxes = (
        (random.random(40) * 0.6 + 0.3 * is_real).round(3) + 1e-4,
        np.array([box(at) for at in range(40)], float),
    )
    record = Record("a", None, (1200, 20), boxes[is_real], np.zeros(15, int))
    errors = analyse([judge(record, np.column_stack([boxes, scores, np.zeros(40)]))], 2)
    want = [f1_score(is_real, scores >= each) for each in SCORES[::10]]
    assert errors.f1[0, ::10] == pytest.approx(want) and errors.thresholds[1] == 0.3
    assert f1_score(is_real, scores >= errors.thresholds[0]) == pytest.approx(errors.f1[0].max())


def test_a_run_keeps_its_thresholds_and_predict_uses_them(trained, tmp_path, capsys):
    table = {row["class"]: row for row in read_json(trained / "classes.json")}
    assert {"thresholds", "confusion", "worst", "ap"} <= {path.stem for path in (trained / "plots").iterdir()}
    weights = drone_ood.export({"ckpt": trained, "format": "weights", "run_dir": tmp_path})
    model, image = drone_ood.load(weights), draw_scene("", np.random.default_rng(3)).image // 2 + 40
    assert model.thresholds == {name: row["threshold"] for name, row in table.items()} != dict.fromkeys(table, 0.3)
    assert RunFolder.read_model(trained / "checkpoints/last.ckpt").metadata.thresholds
    every = drone_ood.load(weights, min_score=0.05)(image)
    wanted = [score for score, name in zip(every.scores, every.names, strict=True) if score >= model.thresholds[name]]
    assert model(image).scores.tolist() == wanted and 0 < len(wanted) < len(every)

    run("eval", f"ckpt={trained}", f"run_dir={tmp_path / 'scores'}")
    assert read_json(tmp_path / "scores/classes.json") == list(table.values())
    assert "threshold" in capsys.readouterr().out


def test_the_shipped_model_has_a_threshold_for_each_class():
    assert len(set(drone_ood.load().thresholds.values())) > 5


def test_report_takes_columns(trained, tmp_path):
    run("report", trained, f"run_dir={tmp_path}", "columns=[coco_class_AP/t*, ms]")
    header = (tmp_path / "report.md").read_text().splitlines()[0]
    assert header == "| coco_class_AP/truck | coco_class_AP/tent | ms | runs |"
    assert "Close: coco/AP" in refusal("report", trained, f"run_dir={tmp_path}", "columns=coco/ap")
