"""One training step, against plain dense masked training."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks import plain, subjects
from drone_ood.inference.timing import peak_megabytes, race
from drone_ood.models.detectors.base import Detector
from drone_ood.structures import Batch, Targets


def training_step(model: Detector, batch: Batch, mixed: bool, ours: bool = True) -> Callable[[], None]:
    """Forward, backward, clipping and SGD. The rate is zero, which holds the masks where they are."""
    device = model.stride_table.device
    images, targets = batch.images.to(device), Targets(*(part.to(device) for part in batch.targets))
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(parameters, lr=0.0, momentum=0.9, weight_decay=1e-4)

    def terms() -> dict[str, Tensor]:
        return model.losses(images, targets).terms if ours else plain.losses(model, images.contiguous(), targets)

    def step() -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=mixed):
            loss = torch.stack(list(terms().values())).sum()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 10)
        optimizer.step()
        optimizer.zero_grad()

    return step


def against_plain(device: torch.device, folder: Path) -> dict[str, float]:
    """Milliseconds and peak megabytes at 10% active: batch 4 on a GPU, and batch 1 on a CPU."""
    on_gpu = device.type == "cuda"
    batch = subjects.scenes(4 if on_gpu else 1)
    model = subjects.ceasc(batch, device, sampled=True)
    steps = {"ceasc": training_step(model, batch, on_gpu)}
    for name, mixed in {"plain fp32": False, **({"plain mixed": True} if on_gpu else {})}.items():
        steps[name] = training_step(subjects.channels_first(model), batch, mixed, ours=False)
    times = race(steps, device, 4, 3 if on_gpu else 1)
    results = {}
    for name, step in steps.items():
        results[f"{name}/ms"] = float(np.median(times[name]))
        results[f"{name}/x ceasc"] = float(np.median(times[name]) / np.median(times["ceasc"]))
        results[f"{name}/peak MB"] = peak_megabytes(step, device)
    return results
