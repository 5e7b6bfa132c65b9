"""Everything that `drone-ood benchmark` reports about inference."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from drone_ood.devices import choose_device
from drone_ood.inference.graphs import Graph
from drone_ood.inference.predictor import Predictor
from drone_ood.inference.runtimes.pytorch import TorchPredictor
from drone_ood.models.detectors.base import Detector
from drone_ood.profiling.cost import count_gmac
from drone_ood.profiling.timing import in_turn, peak_megabytes, time_interleaved
from drone_ood.settings import DataConfig, TrainerConfig
from drone_ood.structures import Batch


@torch.no_grad()
def stage_calls(predictor: TorchPredictor, batch: Batch) -> dict[str, Callable[[], object]]:
    """Each stage of the predictor as a call of its own, on the inputs that it gets for `batch`."""
    model, calls = predictor.model, {}
    replays = predictor.graphs is not None and predictor.graphs.capturable

    def stage(name: str, function: Callable[..., Any], *inputs: Any) -> Any:
        result = function(*inputs)
        calls[name] = Graph(function, list(inputs)).replay if replays else partial(function, *inputs)
        return result

    levels = stage("neck", model.neck, stage("backbone", model.backbone, batch.images.to(predictor.device)))
    output = stage("head", model.head, levels)
    stage("nms", model.select, stage("decode", model.decode, output, levels, batch.sizes.to(predictor.device)))
    return dict(calls)


def latencies(
    predictors: Mapping[str, Predictor], batches: Sequence[Batch], device: torch.device, seconds: float
) -> dict[str, float]:
    """Each predictor's milliseconds for a batch and its throughput, under its name."""
    calls, results = {name: in_turn(predictor, batches) for name, predictor in predictors.items()}, {}
    warmup = 2 * len(batches) if device.type == "cuda" else 0
    for name, times in time_interleaved(calls, device, seconds, warmup).items():
        results[f"{name}/ms"], results[f"{name}/p95_ms"] = np.percentile(times, [50, 95]).tolist()
        results[f"{name}/images_per_second"] = 1000 * len(batches[0].ids) / times.mean()
    return results


def profile_models(
    models: Mapping[str, Detector], batches: Sequence[Batch], data: DataConfig, trainer: TrainerConfig, seconds: float
) -> dict[str, float]:
    """Flat results, each under its model's name. Times are for one batch, from bytes in memory to boxes on the CPU."""
    # Without a protocol, a twin or an untrained model would raise its caps to hold meaningless boxes.
    predictors = {name: TorchPredictor.of(model, data, trainer, under_protocol=True) for name, model in models.items()}
    device = choose_device(trainer)
    results: dict[str, float] = {}
    for name, predictor in predictors.items():
        results |= {f"{name}/{key}": value for key, value in _costs(models[name], predictor, batches).items()}

    results |= latencies(predictors, batches, device, seconds * 0.6)
    stages = {
        f"{name}/{stage}_ms": call
        for name, predictor in predictors.items()
        for stage, call in stage_calls(predictor, next(predictor.inputs(batches[0]))).items()
    }
    return results | {
        name: float(np.median(times)) for name, times in time_interleaved(stages, device, seconds * 0.4, 0).items()
    }


def _gmac(model: Detector, predictor: TorchPredictor, batch: Batch) -> float:
    return sum(count_gmac(model, part) * len(part.images) for part in predictor.inputs(batch)) / len(batch.images)


def quick_cost(model: Detector, predictor: TorchPredictor, batches: Sequence[Batch]) -> dict[str, float]:
    """Operations and speed on a few batches of one image."""
    warmup = 3 if predictor.graphs else 0  # on a CPU the median is enough to leave out the first round
    times = time_interleaved({"ms": lambda: [predictor(batch) for batch in batches]}, predictor.device, 0.3, warmup)[
        "ms"
    ]
    milliseconds = float(np.median(times)) / len(batches)
    gmac = float(np.mean([_gmac(model.to(predictor.device), predictor, batch) for batch in batches]))
    millions = sum(parameter.numel() for parameter in model.parameters()) / 1e6
    return {"gmac": gmac, "ms": milliseconds, "fps": 1000 / milliseconds, "million_parameters": millions}


def _costs(model: Detector, predictor: TorchPredictor, batches: Sequence[Batch]) -> dict[str, float]:
    found = [result for batch in batches for result in predictor(batch)]
    first = next(predictor.inputs(batches[0]))
    inputs = first.images.to(predictor.device), first.sizes.to(predictor.device)
    weights = sum(parameter.nbytes for parameter in predictor.model.parameters()) / 1e6
    return {
        "active": float(np.mean([result.active for result in found])),
        "gmac": float(np.mean([_gmac(model, predictor, batch) for batch in batches])),
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "peak_mb": weights + peak_megabytes(lambda: predictor.model(*inputs), predictor.device),
    }
