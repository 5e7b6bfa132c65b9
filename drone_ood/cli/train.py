"""`drone-ood train`."""

import logging

from lightning import seed_everything
from lightning.pytorch.loggers import Logger
from omegaconf import OmegaConf

from drone_ood.cli.examples import draw_examples, example_positions
from drone_ood.cli.launch import Job
from drone_ood.cli.sweeps import effective, refuse_used, run_in_sweep
from drone_ood.data.module import DetectionData
from drone_ood.data.samples import Batches, Pick
from drone_ood.devices import allows_half, choose_device
from drone_ood.errors import require_count
from drone_ood.files import write_json
from drone_ood.inference.checkpoint import Checkpoint
from drone_ood.inference.predictor import Predictor
from drone_ood.inference.profile import quick_cost
from drone_ood.metrics.base import Scores
from drone_ood.models.build import Settings, build_model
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
    seed = seed_everything(require_count(settings["seed"], "seed", 0), verbose=False)
    if settings["data"]["name"] == "demo":
        log.info("Training on generated demo scenes. For real data, pass data=visdrone.")
    data = DetectionData(settings["data"], seed)
    return start.build(settings) if start else build_model(settings, len(data.source.classes)), data


def run(job: Job) -> float | None:
    """Train, and return the score that chose the best checkpoint."""
    if job.sweep is not None:
        return run_in_sweep(job, _train)
    refuse_used(job.folder)
    score = _train(job)
    write_json(job.folder / STATUS_FILE, {"settings": effective(job.settings), "state": "finished", "score": score})
    return score


def _train(job: Job) -> float | None:
    settings, folder = job.settings, job.folder
    model, data = prepare(settings)
    task, recorder = DetectionTask(model, data, settings), Recorder(folder)
    with open_loggers(folder, settings, job.sweep, job.label) as loggers:
        trainer = build_trainer(settings["trainer"], loggers, [recorder])
        OmegaConf.save(settings, folder / "config.yaml")
        trainer.fit(task, data)
        if recorder.scored_step != trainer.global_step and trainer.limit_val_batches:
            trainer.validate(task, data, verbose=False)
        if recorder.best is None:
            recorder.keep_as_best(trainer, Scores({}, {}))
        assert recorder.best is not None
        if trainer.is_global_zero:
            _report(job, data, recorder.best, loggers, trainer.global_step)
    return recorder.best.values.get(task.scoreboard.monitor)


def _report(job: Job, data: DetectionData, scores: Scores, loggers: list[Logger], step: int) -> None:
    trainer = job.settings["trainer"]
    model = Checkpoint.read(job.folder).build()
    predictor = Predictor(model, choose_device(trainer), allows_half(trainer["precision"]))
    examples = [Batches(data.val_records, data.fit)[[Pick(at)]] for at in example_positions(data.val_records)]
    cost = quick_cost(model, predictor, examples)
    write_json(job.folder / COST_FILE, cost)
    figures = draw_examples(predictor, data.val_records, data.fit, data.source.classes)
    history = plots.read_history(job.folder / "metrics.csv")
    figures |= {"losses": plots.plot_losses(history), "precision_recall": plots.plot_precision_recall(scores.curves)}
    if any(name.startswith("mask_") for name in history):
        figures["active"] = plots.plot_active(history)
    log_results(
        loggers,
        scores.values | {f"cost/{name}": value for name, value in cost.items()},
        plots.save_plots(job.folder / "plots", figures),
        step,
    )
    print_scores(scores.values)
    print(f"The run is in {job.folder}")
