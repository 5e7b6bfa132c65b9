"""`drone-ood benchmark`."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np
import torch

from drone_ood.cli.launch import Job
from drone_ood.cli.stored import settings_with, splits_for
from drone_ood.data.images import Fit
from drone_ood.data.loading import scoring_order
from drone_ood.data.readers.demo import draw_scene
from drone_ood.data.samples import Batches
from drone_ood.devices import choose_device, make_current
from drone_ood.errors import choose, require_count, require_number
from drone_ood.files import write_json
from drone_ood.inference import calibration
from drone_ood.inference.checkpoint import Checkpoint
from drone_ood.inference.profile import STAGES, profile_models
from drone_ood.models.build import build_model
from drone_ood.models.detectors.base import Detector
from drone_ood.models.heads.dense import DenseHead
from drone_ood.reporting.tables import print_table
from drone_ood.structures import Batch, Record

_UNTRAINED_ACTIVE = 0.1
_UNTRAINED_CLASSES = 10
_ROWS = {
    "ms": "latency, median (ms)",
    "p95_ms": "latency, 95th percentile (ms)",
    **{f"{stage}_ms": f"  {stage} (ms)" for stage in STAGES},
    "step_ms": "step (ms)",
    "images_per_second": "images per second",
    "active": "active share",
    "gmac": "multiply-accumulates (G)",
    "peak_mb": "peak memory (MB)",
}


def run(job: Job) -> None:
    """Time a model beside its dense twin, and write `benchmark.json`."""
    settings, device = job.settings, choose_device(job.settings["trainer"])
    make_current(device)
    if settings["active"] is not None:
        require_number(settings["active"], "active", 0, 1)
    results = choose({"inference": _inference, "train": _training}, settings["mode"], "mode")(job, device)
    kinds = [kind for kind in ("dense", "sparse") if f"{kind}/images_per_second" in results]
    unit = "ms" if "dense/ms" in results else "step_ms"
    if "sparse" in kinds:
        results["speedup"] = results[f"dense/{unit}"] / results[f"sparse/{unit}"]
    results["device"] = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    results["threads"] = torch.get_num_threads()
    write_json(job.folder / "benchmark.json", results)

    rows = [[label, *(results.get(f"{kind}/{key}") for kind in kinds)] for key, label in _ROWS.items()]
    rows.append(["parameters (M)", *(results[f"{kind}/parameters"] / 1e6 for kind in kinds)])
    print_table([results["device"], *kinds], [row for row in rows if row[1] is not None])
    if "load_ms" in results:
        print(
            f"Input {results['input']}. Loading takes {results['load_ms']:.1f} ms more on one core, unless overlapped."
        )
    if "speedup" in results:
        print(f"Sparse is {results['speedup']:.2f}x as fast as dense.")
    print(f"The results are in {job.folder / 'benchmark.json'}")


def _training(job: Job, device: torch.device) -> dict[str, Any]:
    from drone_ood.cli.benchmark_training import time_training  # timing inference need not wait for Lightning to load

    return time_training(job, device)


def _inference(job: Job, device: torch.device) -> dict[str, Any]:
    settings, active = job.settings, job.settings["active"]
    size = require_count(settings["batch"], "batch")
    count = max(size, require_count(settings["images"], "images"))
    seconds = require_number(settings["seconds"], "seconds")
    torch.manual_seed(require_count(settings["seed"], "seed", 0))
    model, records, settings = _subject(job, count)
    fit = Fit.of(settings["data"])

    start = perf_counter()
    # A short batch is filled with its own images, so that every call does the same amount of work.
    batches: list[Batch] = [Batches(records, fit)[(picks * size)[:size]] for picks in scoring_order(records, fit, size)]
    load_ms = 1000 * (perf_counter() - start) / len(batches)
    if device.type == "cuda":
        batches = [batch._replace(images=batch.images.pin_memory()) for batch in batches]

    model, probe = model.to(device).eval(), batches[0].images[:1].to(device)
    if active is not None or settings["ckpt"] is None:
        calibration.set_active(model, probe, _UNTRAINED_ACTIVE if active is None else active)
    if settings["ckpt"] is None:
        calibration.set_candidates(model, probe)
    models = {"dense": model}
    if not isinstance(model.head, DenseHead):
        models = {"dense": calibration.dense_twin(model), "sparse": model}
        calibration.set_candidates(models["dense"], probe, calibration.count_candidates(model, probe))

    results = profile_models(models, batches, settings, seconds)
    shape = batches[0].images.shape
    return results | {"load_ms": load_ms, "input": f"{size} x {shape[3]}x{shape[2]}"}


def _subject(job: Job, count: int) -> tuple[Detector, Sequence[Record], dict[str, Any]]:
    """A checkpoint with images spread over its dataset, or an untrained model with generated scenes."""
    settings = job.settings
    if settings["ckpt"] is None:
        fit = Fit(settings["data"]["image_size"])
        scenes = [draw_scene(str(at), np.random.default_rng(at), (fit.long, fit.short)) for at in range(count)]
        model = build_model(settings, _UNTRAINED_CLASSES, download=False)
        calibration.align_masks(model)
        return model, scenes, settings
    checkpoint = Checkpoint.read(settings["ckpt"])
    settings = settings_with(checkpoint, job)
    records = splits_for(checkpoint, settings).scored
    return checkpoint.build(settings), records[:: max(1, len(records) // count)][:count], settings
