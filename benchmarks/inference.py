"""Inference: against peers, and against the active ratio."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torchvision.models.detection import FCOS, RetinaNet

from benchmarks import plain, subjects
from drone_ood.inference.runtimes.pytorch import TorchPredictor
from drone_ood.profiling.cost import count_gmac
from drone_ood.profiling.profile import stage_calls
from drone_ood.profiling.timing import time_interleaved
from drone_ood.reporting.plots import save_plots

Results = dict[str, float]


def against_peers(device: torch.device, folder: Path) -> Results:
    """Milliseconds from an image in memory to boxes on the CPU."""
    results = {}
    for size in (1, 8) if device.type == "cuda" else (1,):
        batch = subjects.scenes(size)
        sparse = subjects.ceasc(batch, device)
        dense = subjects.dense(sparse, batch, device)
        eager = subjects.channels_first(dense)
        calls = {
            "ceasc": partial(TorchPredictor(sparse, device), batch),
            "dense": partial(TorchPredictor(dense, device), batch),
            "plain eager dense": lambda: plain.detect(eager, batch.images.to(device).contiguous()),  # noqa: B023
            "torchvision RetinaNet": subjects.torchvision_detector(RetinaNet, batch, device),
            "torchvision FCOS": subjects.torchvision_detector(FCOS, batch, device),
        }
        times = time_interleaved(calls, device, *((2, 3) if device.type == "cuda" else (60, 1)))
        for name, values in times.items():
            results[f"batch {size}/{name}/ms"] = float(np.median(values))
            results[f"batch {size}/{name}/x ceasc"] = float(np.median(values) / np.median(times["ceasc"]))
    return results


def against_active_ratio(device: torch.device, folder: Path) -> Results:
    """The head's milliseconds from an empty mask to a full one, each beside the dense head's. Also plots them."""
    shares, results = (0.0, 0.05, 0.1, 0.25, 0.5, 0.7, 0.85, 1.0), {}
    batch = subjects.scenes(1)
    figure = Figure((9, 3.6), layout="constrained")
    for axes, width in zip(figure.subplots(1, 2), (512, 64), strict=True):
        dense = TorchPredictor(subjects.dense(subjects.ceasc(batch, device, width=width), batch, device), device)
        dense_head, curves = stage_calls(dense, batch)["head"], []
        for share in shares:
            sparse = TorchPredictor(subjects.ceasc(batch, device, share, width), device)
            sparse(batch)  # tells the head what share to expect
            times = time_interleaved({"sparse": stage_calls(sparse, batch)["head"], "dense": dense_head}, device, 0.2)
            curves.append([float(np.median(values)) for values in times.values()])
            results[f"width {width}, {share:.0%} active/sparse/ms"] = curves[-1][0]
            results[f"width {width}, {share:.0%} active/dense/ms"] = curves[-1][1]
        axes.plot(shares, curves, marker="o", label=["CEASC head", "dense head"])
        axes.set(title=f"width {width}", xlabel="active ratio", ylabel="milliseconds", ylim=(0, None))
        axes.legend()
    save_plots(folder, {f"latency_{device.type}": figure})
    return results


def every_detector(device: torch.device, folder: Path) -> Results:
    """Each detector at 10% active beside its dense twin, and their speed-up as a share of their ratio of operations."""
    batch, results = subjects.scenes(1), {}
    for name, width in {"gfl": 512, "retinanet": 512, "fsaf": 512, "faster_rcnn": 256}.items():
        sparse = subjects.ceasc(batch, device, width=width, detector=name)
        models = {"dense": subjects.dense(sparse, batch, device), "sparse": sparse}
        calls = {kind: partial(TorchPredictor(model, device), batch) for kind, model in models.items()}
        times = time_interleaved(calls, device, *((1, 3) if device.type == "cuda" else (12, 0)))
        milliseconds, gmac = (
            [float(np.median(each)) for each in times.values()],
            [count_gmac(m, batch) for m in models.values()],
        )
        for at, kind in enumerate(models):
            results |= {f"{name}/{kind} ms": milliseconds[at], f"{name}/{kind} GMAC": gmac[at]}
        results[f"{name}/share"] = milliseconds[0] / milliseconds[1] / (gmac[0] / gmac[1])
    return results
