"""Train the papers' main rows and the recipes at full size, and tabulate them beside the published figures.

Run it again to carry on: finished rows are skipped, and an unfinished one resumes from its last checkpoint.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.sweeps import trained
from drone_ood.reporting.formats import markdown


class Row(NamedTuple):
    """A run, and the figure that a paper gives for its `score`."""

    name: str
    data: str
    settings: str
    score: str
    published: float | None = None


_CEASC = {"gfl": (28.4, 28.7), "retinanet": (21.8, 21.6), "faster_rcnn": (24.8, 24.6), "fsaf": (26.3, 25.0)}
_NAS_DO = {
    "erm": (50.4, 42.6),
    "irm": (49.4, 38.2),
    "vrex": (50.0, 39.6),
    "rsc": (49.8, 38.7),
    "feat_orth": (51.3, 43.4),
}
_NAS_DO_RUN = "experiment=nasdo"

ROWS = [
    *(  # CEASC's Table 1
        Row(f"{detector}_{head}", "visdrone", f"detector={detector} head={head}", "visdrone/AP", figure)
        for detector, figures in _CEASC.items()
        for head, figure in zip(("dense", "ceasc"), figures, strict=True)
    ),
    Row("gfl_ceasc_released", "visdrone", "experiment=ceasc_released", "visdrone/AP", _CEASC["gfl"][1]),
    *(  # its Table 9
        Row(f"uavdt_{head}", "uavdt", f"detector=gfl head={head}", "coco/AP", figure)
        for head, figure in {"dense": 16.9, "ceasc": 17.1}.items()
    ),
    *(
        Row(recipe, "visdrone", f"experiment={recipe}", "visdrone/AP")
        for recipe in ("drone_fast", "drone_accurate", "drone_robust")
    ),
    *(  # NAS-DO's Table 2
        Row(
            f"nasdo_{method}_{shift}",
            "bdd100k",
            f"{_NAS_DO_RUN} ood={method} shift={shift}",
            "ood/bdd100k/AP50",
            figure,
        )
        for method, figures in _NAS_DO.items()
        for shift, figure in zip(("weather", "time"), figures, strict=True)
    ),
]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="for every run, such as trainer.devices=4")
    parser.add_argument("--folder", type=Path, default=Path("runs/reproduce"))
    parser.add_argument("--only", nargs="+", metavar="ROW", choices=[row.name for row in ROWS])
    parser.add_argument("--visdrone", metavar="DIR", help="downloaded if left out")
    for name in ("uavdt", "bdd100k"):
        parser.add_argument(f"--{name}", metavar="DIR", help="its rows are not run if it is left out")
    given = parser.parse_args(arguments)

    cells, failed = [["run", "data", "score", "measured", "published", "GMAC", "FPS"]], False
    for row in ROWS:
        if given.only and row.name not in given.only:
            continue
        root, folder = getattr(given, row.data), given.folder / row.name
        values, outcome = {}, f"needs --{row.data}"
        if root or row.data == "visdrone":
            values = _train(row, root, folder, given.settings)
            outcome, failed = f"{values[row.score]:.1f}" if values else "failed", failed or not values
        figures = row.published, values.get("gmac"), values.get("fps")
        cells.append([row.name, row.data, row.score, outcome, *("" if x is None else f"{x:.1f}" for x in figures)])

    table = markdown(cells)
    if given.settings:
        table += f"\nEvery run had the extra settings `{' '.join(given.settings)}`.\n"
    given.folder.mkdir(parents=True, exist_ok=True)
    (given.folder / "table.md").write_text(table, encoding="utf-8")
    print(table)
    return int(failed)


def _train(row: Row, root: str | None, folder: Path, extra: list[str]) -> dict[str, float]:
    """The row's results, or none if it failed."""
    place = [f"data.root='{Path(root).expanduser()}'"] if root else []
    try:
        return trained(folder, [f"data={row.data}", *row.settings.split(), *place, *extra]).read_results()
    except subprocess.CalledProcessError:
        return {}


if __name__ == "__main__":
    sys.exit(main())
