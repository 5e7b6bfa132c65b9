"""`drone_robust` beside `drone_fast`, which are two ways to run the same weights.

Corruptions are put to the shipped model. It has seen the night, so a model that learns from daytime flights alone is
trained for the real dark images. Its last checkpoint is kept, so no score chooses anything. Run it again to carry on.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np

import drone_ood
from benchmarks.subsets import link
from benchmarks.sweeps import trained
from drone_ood.data.corruptions import CORRUPTIONS
from drone_ood.data.images import read_pixels
from drone_ood.data.problems import Problems
from drone_ood.data.readers.visdrone import VisDrone
from drone_ood.reporting.formats import markdown

RECIPES = "drone_fast", "drone_robust"
DARK_UNDER, DAY_FROM = 45, 75
"""Bounds on an image's median luminance."""
CORRUPTED_EVERY = 16

_TRAINING = "recipe=fast data=visdrone init=imagenet trainer.max_steps=3000 trainer.limit_val_batches=0 logger=csv"


def lay_out(visdrone: Path, place: Path) -> None:
    """Make three datasets.

    `day` trains on the daytime images of flights that have no dark one, and has the whole of val. `dark` has the train
    split's dark images as its val, and `sample` has a part of val.
    """
    train, val = (VisDrone(visdrone).read(split, Problems()) for split in ("train", "val"))
    light = np.array([np.median(cv2.cvtColor(read_pixels(record), cv2.COLOR_RGB2GRAY)[::4, ::4]) for record in train])
    is_dark, flights = light < DARK_UNDER, train.columns["group"]
    link(train.take((light >= DAY_FROM) & ~np.isin(flights, flights[is_dark])), place / "day/train")
    link(val, place / "day/val")
    link(train.take(is_dark), place / "dark/val")
    link(val.take(np.arange(0, len(val), CORRUPTED_EVERY)), place / "sample/val")


def _scores(ckpt: Path | str, recipe: str, folder: Path, data: str, *settings: str) -> dict[str, float]:
    given = {"ckpt": ckpt, "data.root": folder / "data" / data, "run_dir": folder / "scores"}
    return drone_ood.evaluate(given, *[f"experiment={recipe}"] * (recipe != "drone_fast"), *settings).metrics


def corruptions(recipe: str, folder: Path) -> dict[str, float]:
    """The shipped model's AP as the images are, and under each corruption."""
    scores = partial(_scores, "drone_fast", recipe, folder)
    day, sample = scores("day"), scores("sample", "corruptions=all")
    return {
        "All of val": day["visdrone/AP"],
        "The sample": sample["visdrone/AP"],
        **{name: sample[f"corruption/{name}/visdrone/AP"] for name in CORRUPTIONS},
        "Mean loss": sample["visdrone/AP"] - sample["corruption/mean/visdrone/AP"],
        "Mean mask recall (%)": 100 * sample["corruption/mean/mask/recall"],
    }


def night(run: Path, recipe: str, folder: Path) -> dict[str, float]:
    """The scores of a model that learnt by day."""
    day, dark = (_scores(run, recipe, folder, data) for data in ("day", "dark"))
    return {
        "Val, AP": day["visdrone/AP"],
        "Val, AP50": day["visdrone/AP50"],
        "Dark, AP": dark["visdrone/AP"],
        "Dark, AP50": dark["visdrone/AP50"],
        "Dark, mask recall (%)": 100 * dark["mask/recall"],
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparison", choices=["corruptions", "night"])
    parser.add_argument("visdrone", type=Path, metavar="VISDRONE_DIR")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="for night's training, such as seed=1")
    parser.add_argument("--folder", type=Path, default=Path("runs/robustness"))
    given = parser.parse_args(arguments)
    if given.settings and given.comparison == "corruptions":
        parser.error("corruptions trains nothing, so it takes no settings.")
    lay_out(given.visdrone, given.folder / "data")
    measure: Callable[[str, Path], dict[str, float]] = corruptions
    if given.comparison == "night":
        settings = [*_TRAINING.split(), f"data.root='{given.folder / 'data/day'}'", *given.settings]
        measure = partial(night, trained(given.folder / "by_day", settings).dir)
    columns = [measure(recipe, given.folder) for recipe in RECIPES]
    print(markdown([["", *RECIPES], *([label, *(f"{x[label]:.2f}" for x in columns)] for label in columns[0])]))


if __name__ == "__main__":
    main()
