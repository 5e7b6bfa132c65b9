"""AP against milliseconds over input sizes: `python -m benchmarks.frontier VISDRONE_DIR [CKPT]`.

Our time is from a 1333x750 validation frame to boxes. If `ultralytics` is installed, YOLO26n's network at 1344x768,
untrained and without its resizing, takes turns with ours.
"""

import os
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as the commands do; it speeds up the peer too

import torch

import drone_ood
from benchmarks import peer_models
from benchmarks.peers import frames
from drone_ood.profiling.timing import in_turn, time_interleaved
from drone_ood.reporting.tables import print_table

SIZES = (960, 576), (1333, 800), (1920, 1152)
RUNTIMES = "ONNX Runtime fp32", "PyTorch fp32"
FRAMES = 24


def main(root: str, ckpt: str = "drone_fast") -> None:
    images, calls, scores = frames(root, FRAMES), {}, {}
    with tempfile.TemporaryDirectory() as place:
        for size in SIZES:
            name, model = "x".join(map(str, size)), {"ckpt": ckpt, "data.image_size": list(size)}
            found = drone_ood.evaluate(model, {"data": "visdrone", "data.root": root, "run_dir": Path(place, name)})
            scores[name] = found.metrics["visdrone/AP"], found.metrics["visdrone/AP50"]
            files = [
                drone_ood.export(model, {"format": to, "run_dir": Path(place, name, to)}) for to in ("onnx", "weights")
            ]
            calls[name] = [in_turn(drone_ood.load(file.path, "cpu"), images) for file in files]
        if find_spec("ultralytics"):
            calls["YOLO26n"] = list(peer_models.networks(peer_models.saved("yolo26n", Path(place)), RUNTIMES).values())
    jobs = {name + runtime: call for name in calls for runtime, call in zip(RUNTIMES, calls[name], strict=True)}
    times = time_interleaved(jobs, torch.device("cpu"), 40, 3)
    print_table(
        ["", "visdrone/AP", "AP50", *RUNTIMES],
        [[name, *scores.get(name, (None, None)), *(times[name + r].mean() for r in RUNTIMES)] for name in calls],
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
