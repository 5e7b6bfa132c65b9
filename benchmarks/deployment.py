"""The paper's model as users deploy it: exported, and through `drone-ood predict`."""

import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter

import cv2
import numpy as np
import torch

import drone_ood
from benchmarks import subjects
from drone_ood.inference.runtimes.pytorch import TorchPredictor
from drone_ood.models.detectors.base import Detector
from drone_ood.profiling.timing import time_interleaved

_SIZE = "data.image_size=[1344,800]"


def _predict_seconds(*settings: str) -> float:
    start = perf_counter()
    drone_ood.predict(*settings)
    return perf_counter() - start


def _save(model: Detector, head: str, path: Path) -> Path:
    return subjects.save(model, subjects.config(f"head={head}", _SIZE), path)


def onnx_runtime(device: torch.device, folder: Path) -> dict[str, float]:
    """Milliseconds for the sparse and the dense export at 10% active."""
    batch, cpu, calls = subjects.scenes(1), torch.device("cpu"), {}
    sparse = subjects.ceasc(batch, cpu)
    for head, model in {"ceasc": sparse, "dense": subjects.dense(sparse, batch, cpu)}.items():
        with tempfile.TemporaryDirectory() as place:
            exported = drone_ood.export({"ckpt": _save(model, head, Path(place, "model.ckpt")), "run_dir": place})
            calls[head] = partial(drone_ood.load(exported), batch.images[0])
    times = {name: float(np.median(each)) for name, each in time_interleaved(calls, cpu, 15).items()}
    return {f"{name}/ms": time for name, time in times.items()} | {"dense/x ceasc": times["dense"] / times["ceasc"]}


def predict_command(device: torch.device, folder: Path) -> dict[str, float]:
    """Frames a second with decoding and annotated output, beside the bare predictor's. Start-up is left out."""
    batch, count = subjects.scenes(1), 300 if device.type == "cuda" else 20
    model, pixels = (
        subjects.ceasc(batch, device),
        cv2.cvtColor(batch.images[0].permute(1, 2, 0).numpy(), cv2.COLOR_RGB2BGR),
    )
    results = {}
    with tempfile.TemporaryDirectory() as place:
        checkpoint = _save(model, "ceasc", Path(place, "model.ckpt"))
        for frames in (2, 2 + count):
            Path(place, str(frames)).mkdir()
            video = cv2.VideoWriter(f"{place}/{frames}.mp4", cv2.VideoWriter.fourcc(*"mp4v"), 30, subjects.PAPER_SIZE)
            for frame in range(frames):
                cv2.imwrite(f"{place}/{frames}/{frame}.jpg", pixels)
                video.write(pixels)
            video.release()
        for name, suffix in {"folder": "", "video": ".mp4"}.items():
            common = f"ckpt={checkpoint}", f"run_dir={place}/out", "trainer.enable_progress_bar=false"
            _, short, long = (
                _predict_seconds(*common, f"source={place}/{frames}{suffix}") for frames in (2, 2, 2 + count)
            )
            results[f"{name}/frames per second"] = count / (long - short)
    bare = time_interleaved({"": partial(TorchPredictor(model, device), batch)}, device, 10, 3)[""]
    return results | {"predictor alone/frames per second": 1000 / float(bare.mean())}
