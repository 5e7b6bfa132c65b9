"""`drone-ood benchmark mode=train`: the real Lightning loop and loader."""

from typing import Any

import torch

from drone_ood.cli.fitting import prepare
from drone_ood.cli.launch import Job
from drone_ood.cli.stored import settings_with
from drone_ood.data.samples import Batches, Pick
from drone_ood.errors import require_count
from drone_ood.inference import calibration
from drone_ood.inference.checkpoint import Checkpoint
from drone_ood.inference.timing import peak_megabytes
from drone_ood.models.heads.dense import DenseHead
from drone_ood.training.detect import DetectionTask
from drone_ood.training.throughput import Throughput
from drone_ood.training.trainer import build_trainer


def time_training(job: Job, device: torch.device) -> dict[str, Any]:
    """Train a model and its dense twin at a learning rate of zero, which holds the masks where they are."""
    checkpoint = None if job.settings["ckpt"] is None else Checkpoint.read(job.settings["ckpt"])
    settings = settings_with(checkpoint, job) if checkpoint else job.settings
    settings |= {"optimizer": settings["optimizer"] | {"lr": 0.0}}
    model, data = prepare(settings, checkpoint)
    if settings["active"] is not None or checkpoint is None:
        probe = Batches(data.train_records, data.fit, data.augment)[[Pick(0)]].images.to(device)
        calibration.set_active(model.to(device), probe, 0.1 if settings["active"] is None else settings["active"], True)
    is_dense = isinstance(model.head, DenseHead)
    models = {"dense": model} if is_dense else {"dense": calibration.dense_twin(model), "sparse": model}

    steps, warmup = require_count(settings["steps"], "steps"), 20 if device.type == "cuda" else 1
    quiet = {"max_epochs": -1, "limit_val_batches": 0, "enable_progress_bar": False}
    results: dict[str, float] = {}
    for name, subject in models.items():
        task, clock = DetectionTask(subject.train(), data, settings), Throughput(warmup)
        build_trainer(settings["trainer"] | quiet | {"max_steps": warmup + steps}, [], [clock]).fit(task, data)
        single = build_trainer(settings["trainer"] | quiet | {"max_steps": 1}, [], [])
        results |= {
            f"{name}/step_ms": 1000 * clock.seconds_per_step,
            f"{name}/images_per_second": data.batch_size / clock.seconds_per_step,
            f"{name}/peak_mb": peak_megabytes(lambda: single.fit(task, data), device),  # noqa: B023
            f"{name}/parameters": sum(parameter.numel() for parameter in subject.parameters()),
        }
    return results
