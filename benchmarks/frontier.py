"""AP against milliseconds over input sizes: `python -m benchmarks.frontier VISDRONE_DIR [CKPT]`.

Our time is from a 1333x750 validation frame to boxes. If `ultralytics` is installed, YOLO26n's network at 1344x768,
untrained and without its resizing, takes turns with ours.
"""

import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as the commands do; it speeds up the peer too

import cv2
import numpy as np
import onnxruntime
import torch

import drone_ood
from drone_ood.data.images import read_image
from drone_ood.data.readers.visdrone import VisDrone
from drone_ood.profiling.timing import time_interleaved
from drone_ood.reporting.tables import print_table

SIZES = (960, 576), (1333, 800), (1920, 1152)
RUNTIMES = "ONNX Runtime", "PyTorch"
FRAMES = 24


def _frames(root: str) -> list[np.ndarray]:
    """Evenly spaced, since a sparse model's time depends on what is in the picture."""
    records = VisDrone(root).read("val")
    chosen = np.linspace(0, len(records) - 1, FRAMES).astype(int).tolist()
    return [cv2.resize(read_image(records[at].image), (1333, 750), interpolation=cv2.INTER_AREA) for at in chosen]


def _in_turn(model: Callable[[np.ndarray], object], frames: list[np.ndarray]) -> Callable[[], object]:
    return partial(next, map(model, cycle(frames)))


def _peer(folder: Path) -> list[Callable[[], object]]:
    from ultralytics.nn.tasks import DetectionModel

    network, images = DetectionModel("yolo26n.yaml", nc=10, verbose=False).eval().fuse(), torch.rand(1, 3, 768, 1344)
    network.model[-1].export, network.model[-1].format = True, "onnx"
    torch.onnx.export(network, (images,), folder / "peer.onnx", input_names=["images"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its threads slow whoever is next
    session = onnxruntime.InferenceSession(folder / "peer.onnx", options)
    network, last = network.to(memory_format=torch.channels_last), images.to(memory_format=torch.channels_last)
    return [partial(session.run, None, {"images": images.numpy()}), partial(torch.inference_mode()(network), last)]


def main(root: str, ckpt: str = "drone_fast") -> None:
    frames, calls, scores = _frames(root), {}, {}
    with tempfile.TemporaryDirectory() as place:
        for size in SIZES:
            name, model = "x".join(map(str, size)), {"ckpt": ckpt, "data.image_size": list(size)}
            found = drone_ood.evaluate(model, {"data": "visdrone", "data.root": root, "run_dir": Path(place, name)})
            scores[name] = found.metrics["visdrone/AP"], found.metrics["visdrone/AP50"]
            files = [
                drone_ood.export(model, {"format": to, "run_dir": Path(place, name, to)}) for to in ("onnx", "weights")
            ]
            calls[name] = [_in_turn(drone_ood.load(file.path, "cpu"), frames) for file in files]
        if find_spec("ultralytics"):
            calls["YOLO26n"] = _peer(Path(place))
    jobs = {name + runtime: call for name in calls for runtime, call in zip(RUNTIMES, calls[name], strict=True)}
    times = time_interleaved(jobs, torch.device("cpu"), 40, 3)
    print_table(
        ["", "visdrone/AP", "AP50", *RUNTIMES],
        [[name, *scores.get(name, (None, None)), *(times[name + r].mean() for r in RUNTIMES)] for name in calls],
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
