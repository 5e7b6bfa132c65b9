"""One rank's part of `train`, from a config to a finished run folder."""

import logging
import signal
import sys
from collections.abc import Sequence
from functools import cache, partial

from lightning import Callback, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.exceptions import SIGTERMException
from msgspec.structs import replace

from drone_ood.api.run_folder import RunFolder, effective
from drone_ood.api.session import chosen_for, show_messages
from drone_ood.config.registry import load_plugins
from drone_ood.config.request import from_stored
from drone_ood.config.schema import Config, TrainConfig
from drone_ood.data.module import DetectionData
from drone_ood.data.source import match_classes
from drone_ood.data.splits import Splits, StoredSplit
from drone_ood.errors import InputError, choose
from drone_ood.files import write_json
from drone_ood.inference.artifact import Artifact, Metadata
from drone_ood.inference.evaluation import detect_split, score_split
from drone_ood.inference.runtimes.pytorch import TorchPredictor
from drone_ood.metrics.base import Scores
from drone_ood.models.build import build_model
from drone_ood.models.detectors.base import Detector
from drone_ood.nas.genotype import genotype_file
from drone_ood.nas.networks import SuperNet
from drone_ood.nas.strategy import STRATEGIES
from drone_ood.ood import ERM, METHODS
from drone_ood.profiling.profile import quick_cost
from drone_ood.reporting import plots
from drone_ood.reporting.cells import draw_cells
from drone_ood.reporting.errors import class_table, draw_errors, worst_images
from drone_ood.reporting.examples import draw_examples, draw_features, example_batches
from drone_ood.settings import WEIGHTLESS, FitConfig, flatten, plain
from drone_ood.training.checkpointing import POSITION, RunCheckpoint
from drone_ood.training.detect import DetectionTask
from drone_ood.training.history import HistoryLogger
from drone_ood.training.loggers import log_errors, log_results, open_loggers
from drone_ood.training.progress import Progress
from drone_ood.training.ranks import device_count, is_first_rank
from drone_ood.training.search import SearchTask
from drone_ood.training.trainer import build_trainer
from drone_ood.training.transfer import transfer_weights

log = logging.getLogger(__name__)


def read_data[C: TrainConfig](config: C, split: StoredSplit | None = None) -> tuple[C, DetectionData]:
    """Seed, read the dataset, and choose the settings that were left to it."""
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    seed_everything(config.seed, verbose=False)
    if config.data.name == "demo":
        log.info("Training on generated demo scenes. For real data, pass data=visdrone, or data=yolo data.root=DIR.")
    splits = Splits(config.data, config.shift, stored=split)
    config = chosen_for(config, splits, splits.for_training[0])
    return config, DetectionData(splits, config.seed, balance_domains=METHODS[config.ood.name].compares_domains)


def build_task(config: TrainConfig, model: Detector, data: DetectionData) -> DetectionTask:
    """The LightningModule for `config.task`."""
    own = FitConfig(**{name: getattr(config, name) for name in FitConfig.__struct_fields__})
    arguments = model.train(), data, own, Metadata.of(config, data.source.class_names, data.splits.to_store())
    if config.task != "search":
        return DetectionTask(*arguments)
    assert config.search is not None
    search = choose(STRATEGIES, str(config.nas), "nas")(model, config.search)
    return SearchTask(*arguments, search=search, genotype_file=RunFolder(config.run_dir).genotype)


def initial_model(config: TrainConfig, start: Artifact | None, class_names: tuple[str, ...]) -> Detector:
    """A new model, with whatever it can inherit from `start`."""
    if start is None:
        return build_model(config, len(class_names))
    stored = from_stored(Config, start.metadata.settings)
    source, same_backbone = start.build(stored), stored.backbone.name == config.backbone.name
    if isinstance(network := source.backbone.body, SuperNet) and config.task == "retrain":
        if network.genotype() != config.backbone.options["cells"]:
            raise InputError(f"init={start.path} is not the end of the search that found this genotype.")
        source.backbone.body, same_backbone = network.extract(), True
    model = build_model(config, len(class_names), download=not same_backbone)
    fresh = ["backbone."] * (not same_backbone) + ["head.", "stages."] * (stored.detector.name != config.detector.name)
    classes = match_classes(class_names, start.metadata.class_names)
    parts = transfer_weights(source, model, fresh, classes)
    kept = ", ".join(class_names[label] for label in classes if "head." not in fresh) or "none"
    new = f" New layers in: {', '.join(parts)}." if parts else ""
    log.info("Starting from %s. Classes kept: %s.%s", config.init or start.path, kept, new)
    return model


def fit(config: TrainConfig, saved: TrainConfig, start: Artifact | None, callbacks: Sequence[Callback]) -> float | None:
    """Train, or carry on from the folder's last checkpoint. Returns the score that chose the best one.

    The folder records `saved`, which differs from `config` where that is one stage of it.
    """
    show_messages()
    load_plugins()  # a spawned rank starts without them
    folder, is_whole = RunFolder(config.run_dir), saved == config
    resumed = folder.read_model(folder.last) if folder.last.exists() else None
    if not resumed and folder.best.exists():
        raise InputError(f"{folder.last} is missing, so the run cannot carry on. Start another with init={folder.dir}.")
    parent = StoredSplit(start.metadata.split.train) if start and start.metadata.split else None
    config, data = read_data(config, resumed.metadata.split if resumed else parent)
    saved = config if is_whole else saved
    if resumed and (
        resumed.metadata.class_names != data.source.class_names
        or any(resumed.metadata.settings[key]["name"] != getattr(config, key).name for key in ("optimizer", "ood"))
    ):
        raise InputError(f"resume= cannot change a run's classes, optimizer or ood method. Use init={folder.dir}.")
    model = resumed.build(config) if resumed else initial_model(config, start, data.source.class_names)
    task, entries = build_task(config, model, data), resumed.entries if resumed else {}
    if not resumed and (task.method.needs_search or (start and start.path == folder.search.last)):
        _carry_on_from_search(task.method, config)
    data.position, step = entries.get(POSITION, (0, 0)), entries.get("global_step", -1)
    checkpoint = RunCheckpoint(folder.last, folder.best, folder.metrics, config.checkpoint_minutes, data.position)
    if resumed and folder.best.exists():
        checkpoint.restore_best(folder.read_model(folder.best).entries)

    options, callbacks = config.trainer, [*callbacks, Progress(config.trainer), checkpoint]
    if data.val_records is None:
        options = replace(options, limit_val_batches=0)
    if options.strategy == "auto" and device_count(options) * options.num_nodes > 1:
        options = replace(options, strategy="ddp_find_unused_parameters_true" if config.task == "search" else "ddp")
    if config.patience:
        if data.val_records is None:
            raise InputError(f"patience={config.patience} has no effect, as no images are set aside for validation.")
        monitor = task.prefix + task.evaluator.monitor
        callbacks.insert(
            0, EarlyStopping(monitor, patience=config.patience, mode="max", check_on_train_epoch_end=False)
        )
    if is_first_rank():  # new settings are a resumed run's own only once it trains under them
        begin = cache(partial(_begin, saved, folder, data))
        callbacks.append(LambdaCallback(on_train_batch_start=lambda *_: begin()))
    if (
        checkpoint.best
        and data.val_records is not None
        and _scoring(config) != _scoring(from_stored(Config, folder.read_model(folder.best).metadata.settings))
    ):
        checkpoint.best = _rescored(config, folder, task, data)
    folder.dir.mkdir(parents=True, exist_ok=True)
    trainer = build_trainer(options, folder.dir, callbacks, entries)
    history = HistoryLogger(folder.history, step) if is_first_rank() else None
    with open_loggers(config.logger, folder.dir, history, plain(saved)) as loggers:
        trainer.loggers = loggers
        try:
            trainer.fit(task, data, ckpt_path=folder.last if resumed else None, weights_only=True)
        except SIGTERMException:
            log.warning("Stopped by SIGTERM. Carry on with resume=%s", folder.dir)
            sys.exit(128 + signal.SIGTERM)
        if trainer.global_step == step:
            _say_finished(saved, folder)
        elif trainer.early_stopping_callback and trainer.early_stopping_callback.stopped_epoch:
            log.info("Stopped early, after epoch %d.", trainer.early_stopping_callback.stopped_epoch + 1)
        if checkpoint.scored_step != trainer.global_step and trainer.limit_val_batches:
            trainer.validate(task, data, verbose=False)
        if checkpoint.best is None:
            checkpoint.keep_as_best(trainer, Scores({}, {}))
        assert checkpoint.best is not None
        if trainer.is_global_zero:
            _report(config, task, data, checkpoint.best, loggers)
    return checkpoint.best.values.get(task.evaluator.monitor)


def _carry_on_from_search(method: ERM, config: TrainConfig) -> None:
    """Take the method's own weights from the search that found the genotype."""
    search = RunFolder(genotype_file(config.genotype or config.run_dir).parent)
    stored = search.read_model(search.last).entries["state_dict"] if config.genotype and search.last.is_file() else {}
    try:
        method.load_state_dict(
            {name.removeprefix("method."): x for name, x in stored.items() if name.startswith("method.")}
        )
    except RuntimeError:
        raise InputError(
            f"{search.last} holds no generator for these domains and classes. To train without one, pass ood=erm."
        ) from None


def _begin(config: TrainConfig, folder: RunFolder, data: DetectionData) -> None:
    folder.write_config(config)
    if names := data.splits.held_out_names():
        write_json(folder.split, names)


def _scoring(config: Config) -> list[object]:
    """The settings that decide which images are scored, at what scale, and how the same weights are run."""
    data = replace(config.data, workers=0, cache_gb=0, batch_size=1, repeats=1, crop=None, augment="")
    return [config.shift, data, *map(flatten(plain(config)).get, WEIGHTLESS.split())]


def _rescored(config: TrainConfig, folder: RunFolder, task: DetectionTask, data: DetectionData) -> Scores:
    """The best checkpoint's scores on the present data, as a score from other data cannot be compared or reported."""
    assert data.val_records is not None
    predictor = TorchPredictor.of(
        folder.read_model(folder.best).build(config), config.data, config.trainer, under_protocol=task.under_protocol
    )
    found = detect_split(predictor, data.splits, config.trainer, data.val_records)
    return score_split(data.splits, *found, data.val_records if data.has_separate_test else None)


def _say_finished(config: TrainConfig, folder: RunFolder) -> None:
    text = "Nothing was left to train. trainer.max_epochs, max_steps and max_time each limit a run."
    if config.resume and effective(config) != effective(from_stored(TrainConfig, folder.read_settings())):
        raise InputError(f"{text} So the new settings would have no effect. To score the model, use eval.")
    log.info(text)


def _report(config: TrainConfig, task: DetectionTask, data: DetectionData, best: Scores, loggers: list[Logger]) -> None:
    """Score the best checkpoint if validation has not, measure its cost, and draw the plots."""
    folder, splits, scores = RunFolder(config.run_dir), data.splits, best._replace(values=task.named(best))
    model, names = (artifact := folder.read_model(folder.best)).build(config), splits.source.class_names
    predictor = TorchPredictor.of(model, config.data, config.trainer, under_protocol=task.under_protocol)
    # A checkpoint from before a resume has kept its scores, but not its errors.
    if (data.has_separate_test or (scores.values and not scores.errors)) and config.trainer.limit_val_batches:
        found = detect_split(predictor, splits, config.trainer)
        final = score_split(splits, *found, thresholds=artifact.metadata.thresholds)
        scores = final._replace(values=final.values | scores.values)
    write_json(folder.metrics, scores.values)
    cost = quick_cost(model, predictor, example_batches(splits, predictor.resize))
    write_json(folder.cost, cost)

    figures, history = draw_examples(predictor, splits, names), plots.read_history(folder.history)
    figures |= {"losses": plots.plot_losses(history), "precision_recall": plots.plot_precision_recall(scores.curves)}
    if scores.errors:
        write_json(folder.classes, table := class_table(scores.errors, names, scores.values))
        figures |= draw_errors(scores.errors, names)
        log_errors(loggers, table, partial(worst_images, scores.errors), names, task.global_step)
    if f"{task.prefix}{task.evaluator.monitor}" in history:
        figures["ap"] = plots.plot_ap(history)
    if any(name.startswith("mask_") for name in history):
        figures["active"] = plots.plot_active(history)
    if splits.shift or config.ood.name != "erm":
        figures |= draw_features(model, splits)
    if isinstance(task, SearchTask):
        figures["cells"] = draw_cells(plain(task.search.genotype().cells))
        figures["search"] = plots.plot_search(history)
    summary = scores.values | {f"cost/{name}": value for name, value in cost.items()}
    log_results(loggers, summary, plots.save_plots(folder.plots, figures), task.global_step)
    if (recall := scores.values.get("mask/recall", 1)) < 0.5:
        log.warning("The masks reach only %.0f%% of objects. Train for longer, or lower head.threshold.", 100 * recall)
