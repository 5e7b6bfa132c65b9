"""`python -m benchmarks [NAME ...]` runs the named comparisons, or all, on the GPU if there is one."""

import argparse
import os
from pathlib import Path

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as the commands do; it speeds up the peers too

import torch

from benchmarks import commands, datasets, deployment, growth, inference, loading, peers, scaling, tracking, training
from drone_ood.files import write_json
from drone_ood.reporting.tables import print_table

COMPARISONS = {
    "inference": inference.against_peers,
    "peers": peers.peers,
    "training": training.against_plain,
    "ratio": inference.against_active_ratio,
    "detectors": inference.every_detector,
    "nas": training.nas_steps,
    "onnx": deployment.onnx_runtime,
    "predict": deployment.predict_command,
    "scaling": scaling.scaling,
    "loader": loading.loader,
    "datasets": datasets.datasets,
    "commands": commands.commands,
    "growth": growth.growth,
    "tracking": tracking.tracking,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(COMPARISONS))
    parser.add_argument("--folder", type=Path, default=Path("runs/bench"))
    arguments = parser.parse_args()
    for name in set(arguments.names) - set(COMPARISONS):
        parser.error(f"{name} is not a comparison")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for name in arguments.names or COMPARISONS:
        print(f"{name} on {device.type}: {COMPARISONS[name].__doc__}")
        results = COMPARISONS[name](device, arguments.folder)
        write_json(arguments.folder / f"{name}_{device.type}.json", results)
        rows: dict[str, dict[str, float]] = {}
        for key, value in results.items():
            row, _, column = key.rpartition("/")
            rows.setdefault(row, {})[column] = value
        columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
        print_table(["", *columns], ([row, *map(cells.get, columns)] for row, cells in rows.items()))


if __name__ == "__main__":
    main()
