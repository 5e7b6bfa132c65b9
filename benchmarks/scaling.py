"""Time and memory as one axis grows at a time."""

from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks import subjects
from benchmarks.training import training_step
from drone_ood.inference.runtimes.pytorch import TorchPredictor
from drone_ood.profiling.timing import peak_megabytes, time_interleaved


def scaling(device: torch.device, folder: Path) -> dict[str, float]:
    """From 1344x800, batch 1 and 53 boxes at 10% active. The base width is 512 on a GPU and 64 on a CPU."""
    on_gpu = device.type == "cuda"
    base = {"size": subjects.PAPER_SIZE, "count": 1, "boxes": 53, "width": 512 if on_gpu else 64}
    axes = {
        "width": [64, 128, 256, 512],
        "size": [(672, 416), (2688, 1600), (4000, 3000)],
        "count": [4, 16],
        "boxes": [500, 2000],
    }
    results = {}
    for axis, value in ((axis, value) for axis, values in axes.items() for value in values):
        case = base | {axis: value}
        width = case.pop("width")
        batch, name = subjects.scenes(**case), f"{axis} {value}".replace("count", "batch")
        predictor = TorchPredictor(subjects.ceasc(batch, device, width=width), device)
        step = training_step(subjects.ceasc(batch, device, width=width, training=True), batch, on_gpu)
        times = time_interleaved({"infer": partial(predictor, batch), "train": step}, device, 0.3, 3 if on_gpu else 1)
        eager = partial(predictor.model, batch.images.to(device), batch.sizes.to(device))
        for kind, call in {"infer": eager, "train": step}.items():
            results[f"{name}/{kind}/ms"] = float(np.median(times[kind]))
            results[f"{name}/{kind}/peak MB"] = peak_megabytes(call, device)
    return results
