"""The protocols against the official toolkit's scores, pycocotools and worked cases."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from drone_ood.boxes import to_xywh
from drone_ood.metrics.coco import CocoMetric
from drone_ood.metrics.results.base import as_detections
from drone_ood.metrics.visdrone import VisDroneMetric, _covered
from drone_ood.structures import ANY_CLASS, NO_CLASS, Detections, Record
from tests.support import random_targets, read_json, run

CLASSES = ("a", "b", "c")
BOTH = pytest.mark.parametrize(("metric", "protocol"), [(CocoMetric, "coco"), (VisDroneMetric, "visdrone")])


def record(boxes, labels, ignored=(), ignored_labels=()):
    boxes, ignored = (np.array(rows, np.float32).reshape(-1, 4) for rows in (boxes, ignored))
    return Record("x", np.zeros(0), (999, 999), boxes, np.array(labels, int), ignored, np.array(ignored_labels, int))


def detections(boxes, scores, labels):
    return Detections(torch.as_tensor(boxes).float(), torch.as_tensor(scores), torch.as_tensor(labels))


def score(kind, records, found):
    metric = kind(records, CLASSES)
    for image, each in enumerate(found):
        metric.update(image, each)
    return metric.compute().values


def test_official_toolkit_scores(unpack, tmp_path):
    case, root = unpack("visdrone/scoring.tar.gz") / "visdrone-scoring", unpack("visdrone/val.tar")
    arguments = "eval", f"predictions={case / 'results'}", "data=visdrone", f"data.root={root}"
    run(*arguments, "subset=true", f"run_dir={tmp_path / 'subset'}")
    run(*arguments, f"run_dir={tmp_path / 'all'}")
    subset, whole = (read_json(tmp_path / name / "metrics.json") for name in ("subset", "all"))
    official = read_json(case / "expected.json")
    for name in ("AP", "AP50", "AP75", "AR1", "AR10", "AR100", "AR500"):
        assert subset[f"visdrone/{name}"] == pytest.approx(official[name], abs=0.001)
    assert whole["visdrone/AR500"] < subset["visdrone/AR500"] / 4


@pytest.mark.parametrize("seed", range(3))
def test_coco_agrees_with_pycocotools(seed):
    coco = pytest.importorskip("pycocotools.coco")
    from pycocotools.cocoeval import COCOeval

    torch.manual_seed(seed)
    truths = [random_targets([count], (600, 600), largest=150) for count in (40, 0, 25)]
    found = []
    for truth in truths:
        stray = random_targets([20], (600, 600))
        boxes = torch.cat([truth.boxes + torch.randn(len(truth.boxes), 2).repeat(1, 2) * 4, stray.boxes])
        found.append(Detections(boxes, torch.rand(len(boxes)), torch.cat([truth.labels, stray.labels])))
    ours = score(CocoMetric, [record(truth.boxes.numpy(), truth.labels.numpy()) for truth in truths], found)

    def rows(images):
        return [
            {"image_id": image, "category_id": int(label), "bbox": box, "area": box[2] * box[3], "iscrowd": 0}
            for image, each in enumerate(images)
            for box, label in zip(to_xywh(each.boxes.numpy()).tolist(), each.labels, strict=True)
        ]

    reference, ids = coco.COCO(), [{"id": at} for at in range(3)]
    annotations = [row | {"id": at} for at, row in enumerate(rows(truths), 1)]
    reference.dataset = {"info": {}, "images": ids, "categories": ids, "annotations": annotations}
    reference.createIndex()
    scores = torch.cat([each.scores for each in found]).tolist()
    results = reference.loadRes([row | {"score": s} for row, s in zip(rows(found), scores, strict=True)])
    evaluation = COCOeval(reference, results, "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    names = {"AP": 0, "AP50": 1, "AP75": 2, "AP_small": 3, "AP_medium": 4, "AP_large": 5, "AR500": 8}
    assert [ours[f"coco/{name}"] for name in names] == pytest.approx(100 * evaluation.stats[list(names.values())])


@BOTH
def test_three_hundred_perfect_detections_score_full_marks(metric, protocol):
    boxes = [[x, y, x + 10, y + 10] for x in range(0, 400, 20) for y in range(0, 300, 20)]
    values = score(metric, [record(boxes, [0] * 300)], [detections(boxes, torch.rand(300), [0] * 300)])
    assert values[f"{protocol}/AP"] == values[f"{protocol}_class_AP/a"] == pytest.approx(100)
    assert f"{protocol}_class_AP/b" not in values


@BOTH
@pytest.mark.parametrize(("kind", "ap"), [(ANY_CLASS, 100), (NO_CLASS, 50), (2, 50)])
def test_only_an_ignored_region_excuses_other_classes(metric, protocol, kind, ap):
    image = record([[10, 10, 30, 30]], [1], [[100, 100, 200, 200]], [kind])
    found = detections([[120, 120, 140, 140], [10, 10, 30, 30]], [0.9, 0.5], [1, 1])
    assert score(metric, [image], [found])[f"{protocol}_class_AP/b"] == pytest.approx(ap)


def test_a_score_zero_object_absorbs_detections_yet_counts_for_recall():
    image = record([[10, 10, 30, 30]], [0], [[100, 100, 200, 200]], [0])
    found = detections([[120, 120, 140, 140], [150, 150, 160, 160], [10, 10, 30, 30]], [0.9, 0.8, 0.5], [0, 0, 0])
    assert score(VisDroneMetric, [image], [found])["visdrone/AP"] == pytest.approx(50)


@BOTH
@pytest.mark.parametrize("boxes", [[], [[1, 1, 9, 9]]])
def test_nothing_found_scores_zero(metric, protocol, boxes):
    assert score(metric, [record(boxes, [0] * len(boxes))], [as_detections([])])[f"{protocol}/AP"] == 0


@BOTH
def test_an_image_given_twice_counts_once(metric, protocol):
    scorer = metric([record([[1, 1, 9, 9], [20, 20, 29, 29]], [0, 0])], CLASSES)
    for _ in range(2):
        scorer.update(0, detections([[1, 1, 9, 9], [20, 20, 29, 29]], [0.9, 0.1], [0, 0]))
    assert scorer.compute().values[f"{protocol}/AP"] == pytest.approx(100)


@given(st.integers(0, 10_000))
def test_coverage_equals_counting_pixels(seed):
    random, (width, height) = np.random.default_rng(seed), (50, 40)
    regions, boxes = (np.hstack([random.integers(0, 45, (n, 2)), random.integers(1, 25, (n, 2))]) for n in (4, 20))
    pixels = np.zeros((height + 1, width + 1))  # one-based, as in the toolkit
    for x, y, w, h in np.maximum(regions, 1):
        pixels[y : y + h + 1, x : x + w + 1] = 1
    want = [pixels[y + 1 : y + h + 1, x + 1 : x + w + 1].sum() / (w * h) for x, y, w, h in np.maximum(boxes, 1)]
    corners = (np.hstack([rows[:, :2], rows[:, :2] + rows[:, 2:]]) for rows in (boxes, regions))
    assert _covered(*corners, (width, height)) == pytest.approx(want)
