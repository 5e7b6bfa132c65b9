"""Indexing and scoring at the real datasets' sizes, on generated labels."""

import json
import os
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch

from drone_ood.bdd100k_format import CLASSES
from drone_ood.data.readers.bdd100k import BDD100K
from drone_ood.metrics.evaluator import Evaluator
from drone_ood.metrics.results.base import as_detections
from drone_ood.structures import Record


def _write_labels(path: Path, frames: int) -> None:
    """Frames like the 2018 release's: 18 boxes and 8 polygons each, indented."""
    flags = {"occluded": False, "truncated": False, "trafficLightColor": "none"}
    box = {
        "category": "car",
        "attributes": flags,
        "box2d": {"x1": 100.698742, "y1": 281.99241, "x2": 140.62687, "y2": 326.9},
    }
    lane = {
        "category": "lane",
        "poly2d": [{"vertices": [[503.674413, 373.137193]] * 4, "types": "LLLL", "closed": False}],
    }
    frame = json.dumps(
        {"name": "NAME.jpg", "attributes": {"weather": "clear"}, "labels": [box] * 18 + [lane] * 8}, indent=6
    )
    with path.open("w") as file:
        for at in range(frames):
            file.write(("," if at else "[") + frame.replace("NAME", f"{at:08x}-00000000"))
        file.write("]")


def _read_labels(root: str) -> tuple[float, float]:
    os.environ["DRONE_OOD_CACHE"] = f"{root}/.cache"
    start = perf_counter()
    BDD100K(root).read("train")
    return perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def _score(protocols: list[str], images: int, objects: int, detections: int) -> float:
    random, records, found = np.random.default_rng(0), [], []
    for _ in range(images):
        corners, labels = random.uniform(0, 680, (objects, 2)), random.integers(len(CLASSES), size=objects)
        boxes = np.hstack([corners, corners + random.uniform(10, 60, (objects, 2))])
        records.append(Record("", Path(), (1280, 720), boxes, labels))
        picks = random.integers(objects, size=detections)
        shifted = boxes[picks] + np.tile(random.normal(0, 8, (detections, 2)), 2)
        found.append(as_detections(np.column_stack([shifted, labels[picks], random.random(detections)])))
    start, evaluator = perf_counter(), Evaluator(protocols, records, CLASSES)
    for image, each in enumerate(found):
        evaluator.update(image, each)
    evaluator.finish()
    return perf_counter() - start


def datasets(device: torch.device, folder: Path) -> dict[str, Any]:
    """Seconds to index a label file of BDD100K's size, twice, and to score splits of the real sizes."""
    results = {}
    with tempfile.TemporaryDirectory() as root:
        _write_labels(path := Path(root, "det_train.json"), 70_000)
        for name in (f"index {path.stat().st_size / 1e9:.1f} GB of labels", "index them again"):
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                results[f"{name}/seconds"], results[f"{name}/peak MB"] = fresh.submit(_read_labels, root).result()
    results["VisDrone val, 548 x 500 detections/seconds"] = _score(["visdrone", "coco"], 548, 70, 500)
    results["BDD100K val, 10,000 x 100 detections/seconds"] = _score(["bdd100k"], 10_000, 18, 100)
    return results
