"""`drone-ood eval`."""

import logging
from collections.abc import Mapping
from pathlib import Path

from drone_ood.cli.launch import Job
from drone_ood.data.splits import Splits
from drone_ood.errors import InputError
from drone_ood.files import write_json
from drone_ood.metrics.base import Scores
from drone_ood.metrics.results import FORMATS
from drone_ood.metrics.results.base import ResultFormat, as_detections
from drone_ood.metrics.scoreboard import Scoreboard
from drone_ood.reporting import plots
from drone_ood.reporting.tables import print_scores
from drone_ood.structures import Detections, MaskUse

log = logging.getLogger(__name__)

Evidence = tuple[Splits, Mapping[int, Detections], Mapping[int, MaskUse]]


def run(job: Job) -> None:
    """Score a checkpoint or result files, and write `metrics.json`."""
    if (job.settings["ckpt"] is None) == (job.settings["predictions"] is None):
        raise InputError("Give one of ckpt=FILE and predictions=PATH.")
    if (job.folder / "config.yaml").exists():
        raise InputError(
            f"run_dir={job.folder} holds a training run, whose scores would be lost. Choose another folder."
        )
    splits, found, uses = _from_files(job) if job.settings["ckpt"] is None else _from_checkpoint(job)
    if splits.is_labelled:
        scores = score(splits, found, uses)
        write_json(job.folder / "metrics.json", scores.values)
        plots.save_plots(job.folder / "plots", {"precision_recall": plots.plot_precision_recall(scores.curves)})
        print_scores(scores.values)
    print(f"The results are in {job.folder}")


def score(splits: Splits, found: Mapping[int, Detections], uses: Mapping[int, MaskUse]) -> Scores:
    """Score detections of the scored split by all of its protocols."""
    board = Scoreboard(
        splits.source.protocols, splits.scored, splits.source.classes, splits.subsets, across_ranks=False
    )
    for image, detections in found.items():
        board.update(image, detections, uses.get(image))
    return board.finish()


def _format(splits: Splits) -> ResultFormat:
    return FORMATS[splits.source.results](splits.scored, splits.source.class_ids)


def _from_files(job: Job) -> Evidence:
    splits = Splits(job.settings, need_images=False)
    found = _format(splits).read(Path(job.settings["predictions"]))
    if not splits.is_labelled:
        raise InputError(f"data.split={splits.data['split']} has no annotations to score against.")
    if not job.settings["subset"] and (missing := len(splits.scored) - len(found)):
        log.warning("%d images have no results and count as empty. subset=true leaves them out.", missing)
        found = dict.fromkeys(range(len(splits.scored)), as_detections([])) | found
    return splits, found, {}


def _from_checkpoint(job: Job) -> Evidence:
    # Scoring files need not wait for the models' libraries to load.
    from drone_ood.cli.examples import draw_examples
    from drone_ood.cli.stored import settings_with, splits_for
    from drone_ood.inference.checkpoint import Checkpoint
    from drone_ood.inference.evaluation import detect_split

    checkpoint = Checkpoint.read(job.settings["ckpt"])
    settings = settings_with(checkpoint, job)
    splits, predictor = splits_for(checkpoint, settings), checkpoint.predictor(settings)
    found, uses = detect_split(predictor, splits.scored, settings)
    _format(splits).write(job.folder / "results", found)
    plots.save_plots(job.folder / "plots", draw_examples(predictor, splits))
    return splits, found, uses
