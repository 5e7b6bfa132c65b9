"""Accuracy against latency: `python -m benchmarks.frontier DIR`, where `DIR/NAME/` holds the runs of each model.

Scores are averaged over a model's runs. Latencies are taken here, in turns on the same validation images, so they
compare even if the runs were trained on a busy machine.
"""

import json
import os
import statistics
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as the commands do

import numpy as np
import torch

from benchmarks import fcos, subjects
from drone_ood.api.run_folder import RunFolder
from drone_ood.config.request import from_stored
from drone_ood.config.schema import TrainConfig
from drone_ood.data.splits import Splits
from drone_ood.inference.predictor import Predictor
from drone_ood.inference.runtimes import open_predictor
from drone_ood.inference.runtimes.pytorch import TorchPredictor
from drone_ood.profiling.timing import time_interleaved
from drone_ood.reporting import plots
from drone_ood.reporting.examples import example_batches
from drone_ood.reporting.tables import print_table
from drone_ood.structures import Batch

SCORE = "visdrone/AP"


def _subject(run: Path) -> tuple[Predictor, list[Batch]]:
    if (run / fcos.WEIGHTS_FILE).exists():
        stored = torch.load(run / fcos.WEIGHTS_FILE, "cpu", weights_only=True)
        config = from_stored(TrainConfig, stored["settings"])
        predictor = fcos.FCOSPredictor(config, stored["classes"])
        predictor.model.load_state_dict(stored["weights"])
    else:
        artifact = RunFolder.read_model(run)
        config = from_stored(TrainConfig, artifact.metadata.settings)
        predictor = open_predictor(artifact, config, config.data, config.trainer)
    return predictor, example_batches(Splits(config.data, config.shift), predictor.resize)


def _call_all(calls: Sequence[Callable[[], object]]) -> object:
    return [call() for call in calls]


def main(folder: Path) -> None:
    runs = {place.name: sorted(place.rglob("metrics.json")) for place in sorted(folder.iterdir()) if place.is_dir()}
    models = {name: _subject(paths[0].parent) for name, paths in runs.items()}
    first, batches = next(iter(models.values()))
    device, wide = first.device, "the paper's width, untrained, 10% active"
    jobs = {name: [partial(predictor, batch) for batch in own] for name, (predictor, own) in models.items()}
    # An untrained mask keeps its ratio only on the image that it was set on, so each image has its own model.
    jobs[wide] = [partial(TorchPredictor(subjects.ceasc(batch, device), device), batch) for batch in batches]
    times = time_interleaved({name: partial(_call_all, calls) for name, calls in jobs.items()}, device, 40, 2)
    latency = {name: float(np.median(each)) / len(jobs[name]) for name, each in times.items()}

    points = {}
    for name, paths in runs.items():
        scores = [json.loads(path.read_bytes())[SCORE] for path in paths]
        points[name] = latency[name], statistics.fmean(scores), statistics.stdev(scores) if scores[1:] else None
    print_table(
        ["", "ms", SCORE, "spread"], [[name, *point] for name, point in points.items()] + [[wide, latency[wide]]]
    )
    plots.save_plots(folder, {"frontier": plots.plot_accuracy_latency(points, SCORE)})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
