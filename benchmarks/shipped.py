"""Train the shipped model's recipe, or YOLO26n on the same images for the same time. Both are meant for a GPU.

A few whole flights of the train split stand in for val, which neither model sees.
"""

import argparse
import os
from pathlib import Path

import drone_ood
from benchmarks.subsets import link, write_yolo
from drone_ood.data.holdout import hold_out_groups
from drone_ood.data.index import Index
from drone_ood.data.readers.visdrone import VisDrone

HELD_OUT = 0.055
SETTINGS = (
    "experiment=drone_fast init=imagenet data=visdrone data.crop=512 data.batch_size=48 data.repeats=20 "
    "data.cache_gb=10 optimizer.lr=0.003 optimizer.weight_decay=0.1 schedule.hold=0.3 trainer.max_epochs=-1 "
    "trainer.check_val_every_n_epoch=5 +trainer.benchmark=true logger=csv"
)


def lay_out(visdrone: Path, place: Path) -> dict[str, Index]:
    """Split VisDrone's training images into `train` and `val` under `place`."""
    index = VisDrone(visdrone).read("train")
    held = hold_out_groups(index.columns["group"], HELD_OUT)
    splits = {"train": index.take(~held), "val": index.take(held)}
    for name, split in splits.items():
        link(split, place / name)
    return splits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["drone_fast", "yolo26n"])
    parser.add_argument("visdrone", type=Path)
    parser.add_argument("settings", nargs="*", help="for drone_fast, as in trainer.devices=2")
    parser.add_argument("--seconds", type=int, default=1080)
    parser.add_argument("--workers", type=int, default=max(1, (os.cpu_count() or 1) // 2))
    parser.add_argument("--folder", type=Path, default=Path("runs/shipped"))
    arguments = parser.parse_args()
    folder, seconds = arguments.folder.resolve() / arguments.model, arguments.seconds
    splits = lay_out(arguments.visdrone, folder / "data")
    if arguments.model == "yolo26n":
        from benchmarks import peer_models

        peer_models.train(write_yolo(splits, folder / "data"), folder / "run", seconds, arguments.workers)
    else:
        places = {"data.root": folder / "data", "run_dir": folder / "run"}
        budget = f"trainer.max_time=00:00:{seconds // 60:02}:{seconds % 60:02}", f"data.workers={arguments.workers}"
        drone_ood.train(*SETTINGS.split(), places, *budget, *arguments.settings)


if __name__ == "__main__":
    main()
