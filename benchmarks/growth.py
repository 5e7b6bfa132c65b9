"""Jobs at their usual size and at about ten times that, on generated inputs."""

import json
import resource
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from time import process_time

import cv2
import numpy as np
import torch

from drone_ood.data.readers.coco import CocoFolder
from drone_ood.data.similarity import Similarity
from drone_ood.inference.tiles import merge_tiles, tile_windows
from drone_ood.metrics.evaluator import Evaluator
from drone_ood.metrics.results.base import as_detections
from drone_ood.structures import Record

Job = Callable[[], object]


def _boxes(random: np.random.Generator, count: int, classes: int) -> np.ndarray:
    """Rows of box, label and score."""
    corners = random.uniform(0, 600, (count, 2))
    far = corners + random.uniform(10, 40, (count, 2))
    return np.column_stack([corners, far, random.integers(classes, size=count), random.random(count)])


def scoring(images: int, folder: Path) -> Job:
    """Perfect results on images with 12 objects each, of 1,200 classes."""
    random = np.random.default_rng(0)
    found = [_boxes(random, 12, 1200) for _ in range(images)]
    records = [Record("", Path(), (640, 640), rows[:, :4], rows[:, 4].astype(int)) for rows in found]
    evaluator = Evaluator(["coco"], records, [str(label) for label in range(1200)])
    for image, rows in enumerate(found):
        evaluator.update(image, as_detections(rows))
    return evaluator.finish


def merging(tiles: int, folder: Path) -> Job:
    """Five rows of tiles, with 500 boxes in each tile."""
    random, size = np.random.default_rng(0), (128 + 512 * (tiles // 5), 128 + 512 * 5)
    windows = tile_windows(size, 640)
    return partial(merge_tiles, [as_detections(_boxes(random, 500, 10)) for _ in windows], windows, size, 0.6)


def pairing(images: int, folder: Path) -> Job:
    """A COCO file from another machine, whose flights all number their frames alike."""
    names = [f"flight{at // 3}/frame_{at % 3}.jpg" for at in range(images)]
    for name in names:
        (path := folder / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(path), np.zeros((8, 8, 3), np.uint8))
    rows = [{"id": at, "file_name": f"/export/{name}", "width": 8, "height": 8} for at, name in enumerate(names)]
    boxes = [{"id": at, "image_id": at, "category_id": 1, "bbox": [1, 1, 4, 4]} for at in range(images)]
    labels = {"images": rows, "annotations": boxes, "categories": [{"id": 1, "name": "car"}]}
    (folder / "labels.json").write_text(json.dumps(labels))
    return lambda: CocoFolder(str(folder)).read("train")


def grouping(images: int, folder: Path) -> Job:
    """Flights of five overlapping 128-pixel frames."""
    random, records = np.random.default_rng(0), []
    for _ in range(images // 5):
        ground = cv2.resize(random.integers(256, size=(32, 48, 3), dtype=np.uint8), (192, 128))
        frames = (ground[:, left : left + 128] for left in range(0, 80, 16))
        records += [Record("", frame, (128, 128), np.zeros((0, 4)), np.zeros(0)) for frame in frames]
    return lambda: Similarity(records).groups()


def measure(prepare: Callable[[int, Path], Job], count: int) -> tuple[float, float]:
    """A job's CPU seconds, and the peak megabytes of a process that does nothing else."""
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        return fresh.submit(_measure, prepare, count).result()


def _measure(prepare: Callable[[int, Path], Job], count: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        job, start = prepare(count, Path(folder)), process_time()
        job()
        return process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def growth(device: torch.device, folder: Path) -> dict[str, float]:
    """CPU seconds and memory as a job grows tenfold."""
    results = {}
    for prepare, usual in {scoring: 500, merging: 20, pairing: 900, grouping: 10_000}.items():
        for count in (usual, 10 * usual):
            name = f"{prepare.__name__} {count:,}"
            results[f"{name}/seconds"], results[f"{name}/peak MB"] = measure(prepare, count)
    return results
