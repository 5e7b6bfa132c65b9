"""`drone_ood.benchmark`."""

import logging
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np
import torch

from drone_ood.api.run_folder import Run, RunFolder
from drone_ood.api.session import Settings, as_request, configure, splits_for
from drone_ood.config.schema import BenchmarkConfig
from drone_ood.data.images import Resize
from drone_ood.data.loading import evaluation_batches
from drone_ood.data.readers.demo import draw_scene
from drone_ood.data.samples import DetectionDataset
from drone_ood.devices import choose_device, device_name, device_report, make_current
from drone_ood.errors import InputError
from drone_ood.files import write_json
from drone_ood.inference.artifact import Artifact
from drone_ood.inference.fusion import build_in_adaptation
from drone_ood.inference.runtimes import open_predictor
from drone_ood.models.build import build_model
from drone_ood.profiling import calibration
from drone_ood.profiling.profile import latencies, profile_models
from drone_ood.structures import Record

log = logging.getLogger(__name__)

_UNTRAINED_CLASSES = 10


def benchmark(*settings: Settings) -> Run:
    """Time a model beside its dense twin. The result's `metrics` are those of `benchmark.json`."""
    config, artifact = configure(as_request("benchmark", settings))
    make_current(device := choose_device(config.trainer))
    active = 0.1 if config.active is None and artifact is None else config.active
    folder = RunFolder(config.run_dir)
    log.info("Running on %s.", device_report(device, config.trainer))
    with folder.writing([folder.benchmark]):
        if config.mode == "train":
            from drone_ood.api.benchmark_training import time_training  # timing inference need not wait for Lightning

            results, unit = time_training(config, artifact, active, device), "step_ms"
        else:
            results, unit = _time_inference(config, artifact, active, device), "ms"
        if f"sparse/{unit}" in results:
            results["speedup"] = results[f"dense/{unit}"] / results[f"sparse/{unit}"]
        results |= {"device": device_name(device), "threads": torch.get_num_threads()}
        write_json(folder.benchmark, results)
    return Run(folder.dir, results, folder.benchmark)


def _time_inference(
    config: BenchmarkConfig, artifact: Artifact | None, active: float | None, device: torch.device
) -> dict[str, Any]:
    torch.manual_seed(config.seed)
    size, resize = config.batch, Resize.of(config.data)
    records = _records(config, artifact, max(size, config.images))
    start = perf_counter()
    # A short batch is filled with its own images, so that every call does the same amount of work.
    dataset = DetectionDataset(records, resize)
    batches = [dataset[(keys * size)[:size]] for keys in evaluation_batches(records, resize, size)]
    load_ms = 1000 * (perf_counter() - start) / len(batches)
    loading = {"load_ms": load_ms, "input": f"{size} x {batches[0].images.shape[3]}x{batches[0].images.shape[2]}"}
    if artifact and artifact.is_export:
        if active is not None:
            raise InputError(f"active={active} has no effect, as {artifact.path} has its masks built in.")
        predictor = open_predictor(artifact, config, config.data, config.trainer, under_protocol=True)
        active = float(np.mean([found.active for batch in batches for found in predictor(batch)]))
        return latencies({"export": predictor}, batches, device, config.seconds) | {"export/active": active} | loading
    if device.type == "cuda":
        batches = [batch._replace(images=batch.images.pin_memory()) for batch in batches]

    model = artifact.build(config) if artifact else build_model(config, _UNTRAINED_CLASSES, download=False)
    if artifact is None:
        calibration.align_masks(model)
    model, probe = model.to(device).eval(), batches[0].images[:1].to(device)
    build_in_adaptation(model.backbone)  # the masks are to be calibrated on the features that they will get
    if active is not None:
        calibration.set_active(model, probe, active)
    if artifact is None:
        calibration.set_candidates(model, probe)
    models = calibration.with_dense_twin(model)
    if "sparse" in models:
        calibration.set_candidates(models["dense"], probe, calibration.count_candidates(model, probe))

    return profile_models(models, batches, config.data, config.trainer, config.seconds) | loading


def _records(config: BenchmarkConfig, artifact: Artifact | None, count: int) -> Sequence[Record]:
    """Images spread over a stored model's dataset, or generated scenes for an untrained one."""
    if artifact is None:
        bounds = Resize(config.data.image_size)
        return [draw_scene(str(at), np.random.default_rng(at), (bounds.long, bounds.short)) for at in range(count)]
    records = splits_for(artifact, config)[0].scored
    return records[:: max(1, len(records) // count)][:count]
