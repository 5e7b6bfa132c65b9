"""`drone-ood eval`."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from drone_ood.cli.launch import Job
from drone_ood.data.catalog import open_source
from drone_ood.data.source import Source
from drone_ood.errors import InputError
from drone_ood.files import write_json
from drone_ood.metrics.base import Scores
from drone_ood.metrics.results import no_detections, read_results
from drone_ood.metrics.scoreboard import Scoreboard
from drone_ood.reporting import plots
from drone_ood.reporting.tables import print_scores
from drone_ood.structures import Detections, Record

log = logging.getLogger(__name__)


def run(job: Job) -> None:
    """Score a checkpoint or result files, and write `metrics.json`."""
    settings = job.settings
    if (settings["ckpt"] is None) == (settings["predictions"] is None):
        raise InputError("Give one of ckpt=FILE and predictions=PATH.")
    if (job.folder / "config.yaml").exists():
        raise InputError(
            f"run_dir={job.folder} holds a training run, whose scores would be lost. Choose another folder."
        )
    if settings["ckpt"] is None:
        split, source = settings["data"]["split"], open_source(settings["data"])
        if not source.is_labelled(split):
            raise InputError(f"data.split={split} has no annotations to score against.")
        records = source.read(split)
        found = read_results(Path(settings["predictions"]), records, len(source.classes))
        if not settings["subset"] and (missing := len(records) - len(found)):
            log.warning("%d images have no results and count as empty. subset=true leaves them out.", missing)
            found = dict.fromkeys(range(len(records)), no_detections()) | found
        _score(job.folder, source, records, found, {})
    else:
        from drone_ood.cli.run_checkpoint import run_checkpoint  # scoring files need not wait for timm to load

        result = run_checkpoint(job)
        if result.labelled:
            _score(job.folder, result.source, result.records, result.found, {"mask/active": result.active})
    print(f"The results are in {job.folder}")


def _score(
    folder: Path, source: Source, records: Sequence[Record], found: Mapping[int, Detections], extra: dict[str, float]
) -> None:
    board = Scoreboard(source.protocols, records, source.classes)
    for image, detections in found.items():
        board.update(image, detections)
    scores: Scores = board.finish()
    write_json(folder / "metrics.json", scores.values | extra)
    plots.save_plots(folder / "plots", {"precision_recall": plots.plot_precision_recall(scores.curves)})
    print_scores(scores.values | extra)
