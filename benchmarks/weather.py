"""NAS-DO's methods and its search under a real change of weather, on DAWN.

Each run trains on three weathers and is scored on all of the fourth, under `ood/`. A fifth of the three is held out and
scored under `iid/`. The last checkpoint is kept, so no score chooses anything. Run it again to carry on.
"""

import argparse
import csv
import random
import sys
from itertools import combinations
from pathlib import Path
from statistics import fmean

import msgspec
from msgspec.structs import replace

from benchmarks.sweeps import sweep, trained
from drone_ood.api.run_folder import RunFolder
from drone_ood.nas.genotype import KINDS, Edge, Genotype, read_genotype
from drone_ood.reporting.formats import markdown
from drone_ood.reporting.runs import Job, group_rows

WEATHERS = "fog", "rain", "sand", "snow"
HELD_OUT_EVERY = 5
RANDOM_NETWORKS = 3

_SCALE = "data.image_size=576 data.crop=320 data.augment=zoom data.batch_size=9 trainer.max_epochs=100 logger=csv"
_METHODS = f"{_SCALE} init=imagenet trainer.max_steps=800"
_NETWORKS = (
    f"{_SCALE} size=small detector=gfl assigner=tal neck.strides=[8,16,32] head.depth=1 optimizer=adamw "
    "optimizer.lr=0.002 trainer.precision=mixed"
)
_CLASSES = "car", "truck", "person"
"""A weather has as few as one box of each other class, which would decide a mean over all."""


def lay_out(dawn: Path, target: str, place: Path) -> list[str]:
    """Make a dataset whose `val` is the `target` weather and some of the others. Returns its settings."""
    with (dawn / "weather.csv").open(encoding="utf-8") as file:
        weathers = {Path(row["image"]).stem: row["domain"] for row in csv.DictReader(file)}
    val = {name for at, name in enumerate(sorted(weathers)) if weathers[name] == target or at % HELD_OUT_EVERY == 0}
    (lists := place / "ImageSets/Main").mkdir(parents=True, exist_ok=True)
    for split, names in (("train", set(weathers) - val), ("val", val)):
        (lists / f"{split}.txt").write_text("\n".join(sorted(names)), encoding="utf-8")
    if not (images := place / "images").exists():
        images.symlink_to(dawn.resolve())
    source = ",".join(weather for weather in WEATHERS if weather != target)
    shift = f"shift.source=[{source}] shift.target=[{target}] data.holdout=0"
    return ["data=voc", f"data.root='{place}'", f"data.domains='{images / 'weather.csv'}'", *shift.split()]


def random_genotype(like: Genotype, seed: int) -> Genotype:
    """A uniform draw from the space that `like` was found in."""
    draw, operations = random.Random(seed), like.space.operations

    def node(at: int) -> tuple[Edge, Edge]:
        first, second = draw.choice(list(combinations(range((at + 2) * len(operations)), 2)))
        return Edge.numbered(first, operations), Edge.numbered(second, operations)

    return replace(like, **{kind: [node(at) for at in range(like.space.nodes)] for kind in KINDS})


def table(folder: Path) -> str:
    """A row for each setting, with the mean and deviation over seeds of the common classes' mean AP."""
    jobs = []
    for job in RunFolder(folder).jobs():
        if (status := job.read_status())["state"] == "finished":
            found = job.read_results()
            means = {
                f"{side} AP": fmean(found[f"{side}/coco_class_AP/{x}"] for x in _CLASSES) for side in ("iid", "ood")
            }
            status["settings"]["backbone"].pop("cells", None)  # the genotype's file name stands for them
            jobs.append(Job.of(status, found | means))
    rows, columns = group_rows(jobs), ["iid AP", "ood AP", "million_parameters"]
    cells = [[*row.settings.values(), *(row.text(name, 1) for name in columns), row.outcome] for row in rows]
    return markdown([[*rows[0].settings, *columns, "runs"], *cells])


def methods(folder: Path, data: list[str], extra: list[str]) -> None:
    """Every method with its default weights."""
    sweep(
        folder, [*data, *_METHODS.split(), "ood.warmup_steps=200", "seed=0,1", "ood=erm,feat_orth,irm,vrex,rsc", *extra]
    )


def networks(folder: Path, data: list[str], extra: list[str]) -> None:
    """The searched network and random ones, each trained from scratch for as long."""
    search, shared = folder.with_name(f"{folder.name}_search"), [*data, *_NETWORKS.split()]
    found = read_genotype(trained(search, [*shared, "task=search", "trainer.max_epochs=20", *extra]).dir)
    if len(RunFolder(search).jobs("*")) > 1:  # the table would average their networks, which share a file name
        sys.exit(f"{search} holds searches with other settings. Choose another --folder.")
    assert isinstance(found, Genotype)
    genotypes = {"searched": found} | {f"random{at}": random_genotype(found, at) for at in range(RANDOM_NETWORKS)}
    for name, genotype in genotypes.items():
        (file := search / f"{name}.json").write_bytes(msgspec.json.encode(genotype))
        sweep(folder / name, [*shared, "task=retrain", f"genotype='{file}'", "trainer.max_epochs=20", *extra])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparison", choices=["methods", "networks"])
    parser.add_argument("dawn", type=Path, metavar="DAWN_DIR", help="with a weather.csv of image,domain rows")
    parser.add_argument(
        "settings", nargs="*", metavar="KEY=VALUE", help="for every run, such as ood=irm ood.weight=1,10"
    )
    parser.add_argument("--held-out", nargs="+", choices=WEATHERS, default=["snow", "fog"])
    parser.add_argument("--folder", type=Path, default=Path("runs/weather"))
    given = parser.parse_args(arguments)
    for target in given.held_out:
        data, folder = (
            lay_out(given.dawn, target, given.folder / target / "data"),
            given.folder / target / given.comparison,
        )
        (methods if given.comparison == "methods" else networks)(folder, data, given.settings)
        print(f"Held out: {target}", table(folder), sep="\n")


if __name__ == "__main__":
    main()
