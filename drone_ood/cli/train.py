"""`drone-ood train`."""

import logging
from pathlib import Path

from lightning import seed_everything
from lightning.pytorch.loggers import Logger
from omegaconf import OmegaConf

from drone_ood.cli.eval import score
from drone_ood.cli.examples import draw_examples, example_batches
from drone_ood.cli.launch import Job
from drone_ood.cli.stored import settings_with
from drone_ood.cli.sweeps import effective, refuse_used, run_in_sweep
from drone_ood.data.module import DetectionData
from drone_ood.errors import require_count
from drone_ood.files import write_json
from drone_ood.inference.checkpoint import Checkpoint
from drone_ood.inference.evaluation import detect_split
from drone_ood.inference.predictor import Predictor
from drone_ood.inference.profile import quick_cost
from drone_ood.metrics.base import Scores
from drone_ood.models.build import MODEL_KEYS, Settings, build_model
from drone_ood.models.detectors.base import Detector
from drone_ood.reporting import plots
from drone_ood.reporting.runs import COST_FILE, STATUS_FILE
from drone_ood.reporting.tables import print_scores
from drone_ood.training.detect import DetectionTask
from drone_ood.training.loggers import log_results, open_loggers
from drone_ood.training.recorder import Recorder
from drone_ood.training.trainer import build_trainer

log = logging.getLogger(__name__)


def prepare(settings: Settings, start: Checkpoint | None = None) -> tuple[Detector, DetectionData]:
    """Seed, read the data, and build a new model or the one in `start`."""
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    seed_everything(require_count(settings["seed"], "seed", 0), verbose=False)
    if settings["data"]["name"] == "demo":
        log.info("Training on generated demo scenes. For real data, pass data=visdrone, or data=yolo data.root=DIR.")
    data = DetectionData(settings)
    classes = data.source.classes
    return start.start_from(settings, classes) if start else build_model(settings, len(classes)), data


def run(job: Job) -> float | None:
    """Train, and return the score that chose the best checkpoint."""
    if job.sweep is not None:
        return run_in_sweep(job, _train)
    refuse_used(job.folder)
    best = _train(job)
    write_json(job.folder / STATUS_FILE, {"settings": effective(job.settings), "state": "finished", "score": best})
    return best


def _train(job: Job) -> float | None:
    start = None if job.settings["init"] is None else Checkpoint.read(job.settings["init"])
    settings, folder = settings_with(start, job, MODEL_KEYS) if start else job.settings, job.folder
    model, data = prepare(settings, start)
    task, recorder = DetectionTask(model, data, settings), Recorder(folder)
    unvalidated = {"limit_val_batches": 0} if data.val_records is None else {}
    with open_loggers(folder, settings, job.sweep, job.label) as loggers:
        trainer = build_trainer(settings["trainer"] | unvalidated, loggers, [recorder])
        OmegaConf.save(settings, folder / "config.yaml")
        trainer.fit(task, data)
        if recorder.scored_step != trainer.global_step and trainer.limit_val_batches:
            trainer.validate(task, data, verbose=False)
        if recorder.best is None:
            recorder.keep_as_best(trainer, Scores({}, {}))
        assert recorder.best is not None
        if trainer.is_global_zero:
            _report(
                folder,
                settings,
                data,
                Scores(task.named(recorder.best), recorder.best.curves),
                loggers,
                trainer.global_step,
            )
    return recorder.best.values.get(task.scoreboard.monitor)


def _report(
    folder: Path, settings: Settings, data: DetectionData, scores: Scores, loggers: list[Logger], step: int
) -> None:
    """Score the best checkpoint if validation has not, measure its cost, and draw the plots."""
    model = Checkpoint.read(folder).build()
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
    summary = scores.values | {f"cost/{name}": value for name, value in cost.items()}
    log_results(loggers, summary, plots.save_plots(folder / "plots", figures), step)
    print_scores(scores.values)
    print(f"The run is in {folder}")
