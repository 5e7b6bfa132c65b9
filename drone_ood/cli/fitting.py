"""One rank's part of `drone-ood train`, from settings to a finished run folder."""

import logging
import signal
import sys
from pathlib import Path
from typing import Any

from lightning import seed_everything
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.exceptions import SIGTERMException

from drone_ood.cli.eval import score
from drone_ood.cli.examples import draw_examples, draw_features, example_batches
from drone_ood.cli.launch import Job, configure_logging
from drone_ood.cli.stored import settings_with
from drone_ood.data.module import DetectionData
from drone_ood.errors import InputError, require_count
from drone_ood.files import write_json
from drone_ood.inference.checkpoint import Checkpoint
from drone_ood.inference.evaluation import detect_split
from drone_ood.inference.predictor import Predictor
from drone_ood.inference.profile import quick_cost
from drone_ood.metrics.base import Scores
from drone_ood.models.build import MODEL_KEYS, Settings, build_model
from drone_ood.models.detectors.base import Detector
from drone_ood.reporting import plots
from drone_ood.reporting.cells import draw_cells
from drone_ood.reporting.runs import COST_FILE
from drone_ood.reporting.tables import print_scores
from drone_ood.training.detect import DetectionTask
from drone_ood.training.loggers import log_results, open_loggers
from drone_ood.training.ranks import device_count
from drone_ood.training.recorder import POSITION, Recorder
from drone_ood.training.search import RetrainTask, SearchTask
from drone_ood.training.trainer import build_trainer

log = logging.getLogger(__name__)

TASKS: dict[str, type[DetectionTask]] = {"detect": DetectionTask, "search": SearchTask, "retrain": RetrainTask}


def prepare(settings: Settings, start: Checkpoint | None = None) -> tuple[Detector, DetectionData]:
    """Seed, read the data, and build a new model or the one in `start`."""
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    seed_everything(require_count(settings["seed"], "seed", 0), verbose=False)
    if settings["data"]["name"] == "demo":
        log.info("Training on generated demo scenes. For real data, pass data=visdrone, or data=yolo data.root=DIR.")
    data = DetectionData(settings)
    classes = data.source.classes
    if start is None:
        return build_model(settings, len(classes)), data
    if settings["task"] == "retrain" and start.settings["task"] == "search":
        return RetrainTask.inherit(start, settings, classes), data
    return start.start_from(settings, classes), data


def _starting_point(job: Job, resumed: Checkpoint | None) -> tuple[dict[str, Any], Checkpoint | None]:
    settings = job.settings
    if resumed:
        return settings, resumed
    start = None if settings["init"] is None else Checkpoint.read(settings["init"])
    if settings["task"] == "retrain":
        return RetrainTask.settings_for(settings), start
    if settings["genotype"] is not None:
        raise InputError("genotype= is for task=retrain.")
    return settings_with(start, job, MODEL_KEYS) if start else settings, start


def fit(job: Job) -> float | None:
    """Train, or carry on from the folder's last checkpoint. Returns the score that chose the best one."""
    configure_logging(job.is_first_rank)
    last, best = (job.folder / "checkpoints" / f"{name}.ckpt" for name in ("last", "best"))
    resumed = Checkpoint.read(last) if last.exists() else None
    settings, start = _starting_point(job, resumed)
    model, data = prepare(settings, start)
    if resumed and (resumed.classes, resumed.settings["optimizer"]["name"]) != (
        data.source.classes,
        settings["optimizer"]["name"],
    ):
        raise InputError(f"resume= cannot change a run's classes or its kind of optimizer. Use init={job.folder}.")
    task = TASKS[settings["task"]](model, data, settings)
    data.position = resumed.entries[POSITION] if resumed else (0, 0)
    recorder = Recorder(job.folder, settings["checkpoint_minutes"], data.position)
    if resumed and best.exists():
        recorder.restore_best(Checkpoint.read(best).entries)

    options = settings["trainer"] | ({"limit_val_batches": 0} if data.val_records is None else {})
    if options["strategy"] == "auto" and device_count(options) * options["num_nodes"] > 1:
        options["strategy"] = "ddp_find_unused_parameters_true" if isinstance(task, SearchTask) else "ddp"
    step = resumed.entries["global_step"] if resumed else -1
    with open_loggers(job.folder, settings, job.sweep, job.label, step, job.is_first_rank) as loggers:
        trainer = build_trainer(options, loggers, [recorder])
        job.save_settings(settings)
        try:
            trainer.fit(task, data, ckpt_path=last if resumed else None, weights_only=True)
        except SIGTERMException:
            log.warning("Stopped by SIGTERM. Carry on with resume=%s", job.folder)
            sys.exit(128 + signal.SIGTERM)
        if trainer.global_step == step:
            log.info("Nothing was left to train. Both trainer.max_epochs and trainer.max_steps limit a run.")
        if recorder.scored_step != trainer.global_step and trainer.limit_val_batches:
            trainer.validate(task, data, verbose=False)
        if recorder.best is None:
            recorder.keep_as_best(trainer, Scores({}, {}))
        assert recorder.best is not None
        if trainer.is_global_zero:
            _report(job.folder, task, data, recorder.best, loggers)
    return recorder.best.values.get(task.scoreboard.monitor)


def _report(folder: Path, task: DetectionTask, data: DetectionData, best: Scores, loggers: list[Logger]) -> None:
    """Score the best checkpoint if validation has not, measure its cost, and draw the plots."""
    settings, model, scores = task.settings, Checkpoint.read(folder).build(), Scores(task.named(best), best.curves)
    predictor = Predictor.of(model, settings)
    if data.scores_apart and settings["trainer"]["limit_val_batches"]:
        final = score(data.splits, *detect_split(predictor, data.splits.scored, settings))
        scores = Scores(final.values | scores.values, final.curves)
    write_json(folder / "metrics.json", scores.values)
    cost = quick_cost(model, predictor, example_batches(data.splits))
    write_json(folder / COST_FILE, cost)

    figures, history = draw_examples(predictor, data.splits), plots.read_history(folder / "metrics.csv")
    figures |= {"losses": plots.plot_losses(history), "precision_recall": plots.plot_precision_recall(scores.curves)}
    if any(name.startswith("mask_") for name in history):
        figures["active"] = plots.plot_active(history)
    if data.splits.shift or settings["ood"]["name"] != "erm":
        figures |= draw_features(model, data.splits)
    if isinstance(task, SearchTask):
        found = task.genotype().plain()
        figures |= {"cells": draw_cells({kind: found[kind] for kind in ("normal", "reduction")})}
        figures |= {"search": plots.plot_search(history)}
    summary = scores.values | {f"cost/{name}": value for name, value in cost.items()}
    log_results(loggers, summary, plots.save_plots(folder / "plots", figures), task.global_step)
    print_scores(scores.values)
    if (recall := scores.values.get("mask/recall", 1)) < 0.5:
        log.warning("The masks reach only %.0f%% of objects. Train for longer, or lower head.threshold.", 100 * recall)
    print(f"The run is in {folder}")
