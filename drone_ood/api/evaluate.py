"""`drone_ood.evaluate`."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean

from torch import Tensor

from drone_ood.api.run_folder import MODEL_PLOTS, SCORE_PLOTS, Run, RunFolder
from drone_ood.api.session import Settings, as_request, configure, splits_for
from drone_ood.config.schema import EvalConfig
from drone_ood.data.samples import Alter
from drone_ood.data.splits import Splits
from drone_ood.errors import InputError, choose
from drone_ood.files import write_json
from drone_ood.inference.evaluation import detect_split, score_split
from drone_ood.inference.predictor import Predictor
from drone_ood.inference.runtimes import open_predictor
from drone_ood.metrics.results import FORMATS
from drone_ood.metrics.results.base import ResultFormat, as_detections
from drone_ood.metrics.results.predictions import own_predictions, read_predictions
from drone_ood.reporting import plots
from drone_ood.reporting.errors import class_table, draw_errors
from drone_ood.reporting.examples import draw_examples
from drone_ood.structures import Detections, MaskStats

log = logging.getLogger(__name__)

Found = tuple[dict[int, Detections], dict[int, MaskStats]]


def evaluate(*settings: Settings) -> Run:
    """Score a stored model (`ckpt`) or result files (`predictions`). The settings are those of `drone-ood eval`."""
    request = as_request("eval", settings)
    if (request.path("ckpt") is None) == (request.path("predictions") is None):
        raise InputError("Give one of ckpt=FILE and predictions=PATH.")
    config, artifact = configure(request)
    folder = RunFolder(config.run_dir)
    if folder.config.exists():
        raise InputError(f"run_dir={folder.dir} holds a training run, whose scores would be lost. Choose another.")
    outputs = [folder.metrics, folder.classes, *(folder.plots / f"{name}.png" for name in SCORE_PLOTS)]
    results = [folder.results, folder.results.with_suffix(".zip")]
    if not any(map(Path(config.predictions or "").resolve().is_relative_to, map(Path.resolve, results))):
        outputs += [*results, *(folder.plots / f"{name}.png" for name in (*MODEL_PLOTS, "corruptions"))]
    with folder.writing(outputs, [config.predictions, config.data.root]) as clear:
        stats: dict[int, MaskStats] = {}
        corrupted: dict[str, float] = {}
        thresholds = None
        if artifact is None:
            splits = Splits(config.data, config.shift, need_images=False)
            found, figures = _read_results(config, splits), {}
        else:
            splits, labels = splits_for(artifact, config)
            predictor = open_predictor(artifact, config, config.data, config.trainer, splits.source.has_protocol)
            detect = partial(_detect, predictor, splits, labels, config)
            corrupted = _score_corrupted(config, splits, detect) if config.corruptions else {}
            found, stats = detect(None)
            figures = draw_examples(predictor, splits, artifact.metadata.class_names)
            if stored := artifact.metadata.thresholds:
                thresholds = [stored[labels.tolist().index(at)] for at in range(len(splits.source.class_names))]
        values: dict[str, float] = {}
        table = []
        if splits.is_labelled:
            values, curves, errors = score_split(splits, found, stats, thresholds=thresholds)
            assert errors is not None
            table = class_table(errors, splits.source.class_names, values)
            figures |= draw_errors(errors, splits.source.class_names)
            figures["precision_recall"] = plots.plot_precision_recall(curves)
            if corrupted:
                values |= corrupted
                figures["corruptions"] = plots.plot_corruptions(values, f"{splits.source.protocols[0]}/AP")
        clear()
        if artifact:
            _format(splits).write(folder.results, found)
        if values:
            write_json(folder.metrics, values)
            write_json(folder.classes, table)
        plots.save_plots(folder.plots, figures)
    return Run(folder.dir, values, classes=table)


def _detect(predictor: Predictor, splits: Splits, labels: Tensor, config: EvalConfig, alter: Alter | None) -> Found:
    found, stats = detect_split(predictor, splits, config.trainer, alter=alter)
    return {image: _relabelled(detections, labels) for image, detections in found.items()}, stats


def _score_corrupted(config: EvalConfig, splits: Splits, detect: Callable[[Alter], Found]) -> dict[str, float]:
    """Scores under `corruption/NAME/strengthN/`, their means under `corruption/NAME/`, and the means of those."""
    from drone_ood.data.corruptions import CORRUPTIONS, STRENGTHS, Corrupt

    asked = [config.corruptions] if isinstance(config.corruptions, str) else config.corruptions or []
    names = list(dict.fromkeys(CORRUPTIONS if asked == ["all"] else asked))
    for name in names:
        choose(CORRUPTIONS, name, "corruptions")
    if not splits.is_labelled:
        raise InputError(f"data.split={config.data.split} has no annotations to score corruptions against.")

    def mean(parts: list[dict[str, float]]) -> dict[str, float]:
        return {key: fmean(part[key] for part in parts) for key in parts[0]}

    scores: dict[str, dict[str, float]] = {}
    for name in names:
        log.info("Scoring under %s.", name)
        own = [score_split(splits, *detect(Corrupt(name, strength, config.seed))).values for strength in STRENGTHS]
        scores |= {name: mean(own)} | {f"{name}/strength{at}": each for at, each in zip(STRENGTHS, own, strict=True)}
    scores["mean"] = mean([scores[name] for name in names])
    return {f"corruption/{prefix}/{key}": value for prefix, own in scores.items() for key, value in own.items()}


def _relabelled(detections: Detections, labels: Tensor) -> Detections:
    """With the dataset's labels, and without the classes that it lacks."""
    relabelled = detections._replace(labels=labels[detections.labels])
    return relabelled.take(relabelled.labels >= 0)


def _format(splits: Splits) -> ResultFormat:
    return FORMATS[splits.source.results](splits.scored, splits.source.class_ids)


def _read_results(config: EvalConfig, splits: Splits) -> dict[int, Detections]:
    if own := own_predictions(path := Path(str(config.predictions))):
        found = read_predictions(own, splits.scored, splits.source.class_names)
    else:
        found = _format(splits).read(path)
    if not splits.is_labelled:
        raise InputError(f"data.split={config.data.split} has no annotations to score against.")
    if not config.subset and (missing := len(splits.scored) - len(found)):
        log.warning("%d images have no results and count as empty. subset=true leaves them out.", missing)
        found = dict.fromkeys(range(len(splits.scored)), as_detections([])) | found
    return found
