"""The shipped model beside Ultralytics' models and SAHI. `DRONE_OOD_VISDRONE` names the folder of the images."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
import torch

import drone_ood
from benchmarks import peer_models
from drone_ood.data.images import read_image
from drone_ood.data.readers.visdrone import VisDrone
from drone_ood.profiling.timing import in_turn, time_interleaved

PEERS = "yolo26n", "yolo26s", "yolo11n"
_FRAMES = 12
_TILE = 1024


def frames(root: str, count: int = _FRAMES) -> list[np.ndarray]:
    """Evenly spaced validation images at 1333x750, since a sparse model's time depends on what is in the picture."""
    records = VisDrone(root).read("val")
    chosen = np.linspace(0, len(records) - 1, count).astype(int).tolist()
    return [cv2.resize(read_image(records[at].image), (1333, 750), interpolation=cv2.INTER_AREA) for at in chosen]


def _write(path: Path, pixels: np.ndarray) -> str:
    cv2.imwrite(str(path), pixels[..., ::-1])
    return str(path)


def _shell(folder: Path, *arguments: str) -> Callable[[], object]:
    return partial(subprocess.run, [sys.executable, *arguments], cwd=folder, capture_output=True, check=True)


def _sahi(checkpoint: Path, photo: str) -> Callable[[], object]:
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction

    model = AutoDetectionModel.from_pretrained(
        "ultralytics", str(checkpoint), device="cpu", image_size=_TILE, confidence_threshold=1.0
    )
    tiles = {"slice_height": _TILE, "slice_width": _TILE, "overlap_height_ratio": 0.2, "overlap_width_ratio": 0.2}
    return partial(get_sliced_prediction, photo, model, **tiles, perform_standard_pred=False, verbose=0)


def peers(device: torch.device, folder: Path) -> dict[str, float]:
    """Mean CPU milliseconds. Ours are always to boxes, and a peer's column is its network alone.

    Where a peer does go to boxes it is made to find none, as an untrained one would be slowed by its false ones.
    """
    root = os.environ.get("DRONE_OOD_VISDRONE")
    if not root or not all(map(find_spec, ("ultralytics", "sahi", "nncf"))):
        print("Skipped: it needs DRONE_OOD_VISDRONE, and ultralytics, sahi and nncf on PYTHONPATH.")
        return {}
    from ultralytics import YOLO

    images, cpu, training = frames(root), torch.device("cpu"), Path(VisDrone(root).read("train")[0].image).parent
    with tempfile.TemporaryDirectory() as name:
        place, calls = Path(name), {}
        files = [_write(place / f"{at}.jpg", pixels) for at, pixels in enumerate(images)]
        checkpoints = {peer: peer_models.saved(peer, place) for peer in PEERS}
        for runtime, (form, precision) in peer_models.RUNTIMES.items():
            source = {"precision": precision, "source": training} if precision != "fp32" else {}
            model = drone_ood.load(drone_ood.export(source, {"format": form, "run_dir": place / runtime}), "cpu")
            calls |= {f"{runtime}/ours": in_turn(model, images), f"{runtime}/from a file": in_turn(model, files)}
        for peer, checkpoint in checkpoints.items():
            networks = peer_models.networks(checkpoint, list(peer_models.RUNTIMES))
            calls |= {f"{runtime}/{peer}": call for runtime, call in networks.items()}
            predict = partial(
                YOLO(checkpoint).predict, imgsz=peer_models.INPUT[0], device="cpu", conf=1.0, verbose=False
            )
            calls[f"Ultralytics' predict, from a file/{peer}"] = in_turn(predict, files)
        threads = torch.get_num_threads()
        for call in calls.values():
            call()
        torch.set_num_threads(threads)  # Ultralytics leaves one core free
        times = time_interleaved(calls, cpu, 40, 2)

        rows = [np.hstack([images[(4 * row + at) % len(images)] for at in range(5)]) for row in range(5)]
        photo = _write(place / "photo.jpg", np.vstack(rows)[:3648, :5472])
        tiled = {"data.tile": _TILE, "format": "openvino", "precision": "int8", "source": training}
        entry = "from ultralytics.cfg import entrypoint; entrypoint()"
        theirs = f"model={checkpoints['yolo26n']}", f"source={files[0]}", "imgsz=1344", "device=cpu", "conf=1.0"
        slow = {
            "20 megapixels, PyTorch/ours": partial(drone_ood.load(device="cpu", tile=_TILE), photo),
            "20 megapixels, PyTorch/yolo26n": _sahi(checkpoints["yolo26n"], photo),
            "20 megapixels, OpenVINO int8/ours": partial(
                drone_ood.load(drone_ood.export(tiled, {"run_dir": place / "tiled"})), photo
            ),
            "one photo from the shell/ours": _shell(place, "-m", "drone_ood", "predict", f"source={files[0]}"),
            "one photo from the shell/yolo26n": _shell(place, "-c", entry, "predict", *theirs),
        }
        slow["20 megapixels, PyTorch/yolo26n"]()
        torch.set_num_threads(threads)
        times |= time_interleaved(slow, cpu, 0)
    return {name: float(each.mean()) for name, each in times.items()}
