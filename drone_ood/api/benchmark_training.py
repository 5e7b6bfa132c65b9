"""`benchmark mode=train`: the real Lightning loop and loader."""

from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from drone_ood.api.fitting import build_task, initial_model, read_data
from drone_ood.config.schema import BenchmarkConfig
from drone_ood.data.samples import DetectionDataset, SampleKey
from drone_ood.inference.artifact import Artifact
from drone_ood.profiling import calibration
from drone_ood.profiling.throughput import Throughput
from drone_ood.profiling.timing import peak_megabytes
from drone_ood.training.trainer import build_trainer


def time_training(
    config: BenchmarkConfig, artifact: Artifact | None, active: float | None, device: torch.device
) -> dict[str, Any]:
    """Train a model and its dense twin at a learning rate of zero, which holds the masks where they are."""
    still = replace(config.optimizer, options=config.optimizer.options | {"lr": 0.0})
    config, data = read_data(replace(config, optimizer=still, task="detect"))
    model = initial_model(config, artifact, data.source.class_names)
    if active is not None:
        probe = DetectionDataset(data.train_records, data.resize, data.augment)[[SampleKey(0)]].images.to(device)
        calibration.set_active(model.to(device), probe, active, training=True)

    quiet = replace(config.trainer, max_epochs=-1, limit_val_batches=0, enable_progress_bar=False)
    warmup, folder = 20 if device.type == "cuda" else 1, Path(config.run_dir)
    results: dict[str, float] = {}
    for name, subject in calibration.with_dense_twin(model).items():
        task, clock = build_task(config, subject, data), Throughput(warmup)
        build_trainer(replace(quiet, max_steps=warmup + config.steps), folder, [clock], {}).fit(task, data)
        single = build_trainer(replace(quiet, max_steps=1), folder, [], {})
        results |= {
            f"{name}/step_ms": 1000 * clock.seconds_per_step,
            f"{name}/images_per_second": config.data.batch_size / clock.seconds_per_step,
            f"{name}/peak_mb": peak_megabytes(lambda: single.fit(task, data), device),  # noqa: B023
            f"{name}/parameters": sum(parameter.numel() for parameter in subject.parameters()),
        }
    return results
