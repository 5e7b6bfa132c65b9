"""AP against milliseconds over input sizes.

Our time is from a 1333x750 validation frame to boxes. That of YOLO26n, whose weights `benchmarks.shipped` trains, is
its network's alone, without resizing or NMS. They take turns, and both are scored by VisDrone's protocol.
"""

import argparse
import os
import shutil
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as the commands do; it speeds up the peer too

import numpy as np
import torch
from matplotlib.figure import Figure

import drone_ood
from benchmarks import peer_models
from benchmarks.peers import frames
from benchmarks.subsets import write_yolo
from drone_ood.data.images import Resize, padded
from drone_ood.data.readers.visdrone import VisDrone
from drone_ood.profiling.timing import in_turn, time_interleaved
from drone_ood.reporting.plots import save_plots
from drone_ood.reporting.tables import print_table

SIZES = (960, 576), (1333, 800), (1920, 1152)
RUNTIMES = "ONNX Runtime fp32", "PyTorch fp32"
FRAMES = 24


class Point(NamedTuple):
    """A model at one size, with a call for each of `RUNTIMES`."""

    scores: dict[str, float]
    calls: list[Callable[[], object]]


def _ours(ckpt: str, root: Path, size: tuple[int, int], images: list[np.ndarray], place: Path) -> Point:
    model = {"ckpt": ckpt, "data.image_size": list(size)}
    scores = drone_ood.evaluate(model, {"data": "visdrone", "data.root": root, "run_dir": place}).metrics
    files = [drone_ood.export(model, {"format": to, "run_dir": place / to}) for to in ("onnx", "weights")]
    return Point(scores, [in_turn(drone_ood.load(file.path, "cpu"), images) for file in files])


def _yolo(weights: Path, root: Path, size: tuple[int, int], images: list[np.ndarray], place: Path) -> Point:
    threads, size = torch.get_num_threads(), padded(Resize(size).size(images[0].shape[1::-1]))
    data = write_yolo(dict.fromkeys(("train", "val"), VisDrone(root).read("val")), place / "data")
    results = peer_models.detect_val(weights, data, size[0], place / "found")
    torch.set_num_threads(threads)  # Ultralytics leaves one core free
    scores = drone_ood.evaluate({"predictions": results, "data": "visdrone", "data.root": root, "run_dir": place})
    return Point(scores.metrics, [*peer_models.networks(Path(shutil.copy(weights, place)), RUNTIMES, size).values()])


def _plot(rows: list[list]) -> Figure:
    figure = Figure((8, 3.6), layout="constrained")
    for at, axes in enumerate(figure.subplots(1, len(RUNTIMES), sharex=True, sharey=True)):
        axes.set(title=RUNTIMES[at], xlabel="milliseconds a frame", ylabel="" if at else "visdrone/AP")
        for name in dict.fromkeys(row[0] for row in rows):
            axes.plot(*zip(*((row[4 + at], row[2]) for row in rows if row[0] == name), strict=True), "o-", label=name)
        axes.legend()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("visdrone", type=Path)
    parser.add_argument("ckpt", nargs="?", default="drone_fast")
    parser.add_argument("--yolo", type=Path, help="YOLO26n's weights; without them it is only timed")
    parser.add_argument("--folder", type=Path, default=Path("runs/bench"), help="for frontier.png")
    arguments = parser.parse_args()
    images, models = frames(arguments.visdrone, FRAMES), {"drone_fast": (_ours, arguments.ckpt)}
    models |= {"YOLO26n": (_yolo, arguments.yolo)} if arguments.yolo else {}
    with tempfile.TemporaryDirectory() as place:
        points = {
            (name, "x".join(map(str, size))): measure(
                file, arguments.visdrone, size, images, Path(place, name, str(at))
            )
            for name, (measure, file) in models.items()
            for at, size in enumerate(SIZES)
        }
        if not arguments.yolo and find_spec("ultralytics"):
            untrained = peer_models.networks(peer_models.saved("yolo26n", Path(place)), RUNTIMES)
            points["YOLO26n, untrained", "1333x800"] = Point({}, [*untrained.values()])
    calls = {f"{key} {at}": call for key, point in points.items() for at, call in enumerate(point.calls)}
    times = time_interleaved(calls, torch.device("cpu"), 90, 3)
    rows = [
        [
            *key,
            *map(scores.get, ("visdrone/AP", "visdrone/AP50")),
            *(times[f"{key} {at}"].mean() for at in range(len(own))),
        ]
        for key, (scores, own) in points.items()
    ]
    print_table(["", "Input", "visdrone/AP", "AP50", *RUNTIMES], rows)
    save_plots(arguments.folder, {"frontier": _plot([row for row in rows if row[2] is not None])})


if __name__ == "__main__":
    main()
