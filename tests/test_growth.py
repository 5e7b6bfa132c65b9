"""Work and memory follow the size of the job. Work is counted, not timed."""

import cProfile
import pstats
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.ops import batched_nms

from benchmarks import growth
from drone_ood.boxes import nms
from drone_ood.metrics.evaluator import Evaluator
from drone_ood.metrics.results.base import as_detections
from drone_ood.profiling.timing import peak_megabytes
from drone_ood.structures import Record


def calls(job):
    (profile := cProfile.Profile()).runcall(job)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("prepare", [growth.pairing, growth.grouping])
def test_ten_times_the_images_is_about_ten_times_the_calls(tmp_path, prepare):
    prepare(15, tmp_path / "imports")()
    usual, large = (calls(prepare(count, tmp_path / str(count))) for count in (90, 900))
    assert large < 15 * usual


def test_merging_tiles_holds_no_table_of_all_pairs(tmp_path):
    usual, large = (peak_megabytes(growth.merging(tiles, tmp_path), torch.device("cpu")) for tiles in (20, 165))
    assert large < 12 * usual


@pytest.mark.acceptance
def test_scoring_many_classes_needs_memory_only_for_the_boxes():
    assert growth.measure(growth.scoring, 5000)[1] < growth.measure(growth.scoring, 10)[1] + 500


def test_perfect_results_on_a_crowd_are_capped_only_by_a_benchmarks_protocol():
    corners = np.stack(np.divmod(np.arange(939), 31), 1) * 30.0
    record = Record("", Path(), (1000, 1000), np.hstack([corners, corners + 20]), np.zeros(939, int))
    evaluator = Evaluator(["visdrone", "coco"], [record], ["car"])
    evaluator.update(0, as_detections(np.column_stack([record.boxes, record.labels, np.linspace(1, 0.5, 939)])))
    scores = evaluator.finish().values
    assert scores["coco/AP"] == pytest.approx(100) and scores["visdrone/AP"] == pytest.approx(100 * 500 / 939, abs=0.5)


def test_nms_on_a_crowd_takes_a_detectors_rows_and_equals_torchvisions():
    corners, count = torch.rand(30_000, 2) * 2000, 30_000
    boxes = torch.cat([corners, corners + 10 + 40 * torch.rand(count, 2)], 1)
    scores, labels = torch.randperm(count) / count, torch.randint(5, (count,)).float()
    assert torch.equal(nms(boxes, scores, labels, 0.5), batched_nms(boxes, scores, labels, 0.5))
