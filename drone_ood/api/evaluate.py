"""`drone_ood.evaluate`."""

import logging
from pathlib import Path

from drone_ood.api.run_folder import Run, RunFolder
from drone_ood.api.session import Settings, as_request, configure, splits_for
from drone_ood.config.schema import EvalConfig
from drone_ood.data.splits import Splits
from drone_ood.errors import InputError
from drone_ood.files import write_json
from drone_ood.inference.evaluation import detect_split, score_split
from drone_ood.inference.runtimes import open_predictor
from drone_ood.metrics.results import FORMATS
from drone_ood.metrics.results.base import ResultFormat, as_detections
from drone_ood.reporting import plots
from drone_ood.reporting.examples import draw_examples
from drone_ood.structures import Detections, MaskStats

log = logging.getLogger(__name__)


def evaluate(*settings: Settings) -> Run:
    """Score a stored model (`ckpt`) or result files (`predictions`). The settings are those of `drone-ood eval`."""
    request = as_request("eval", settings)
    if (request.path("ckpt") is None) == (request.path("predictions") is None):
        raise InputError("Give one of ckpt=FILE and predictions=PATH.")
    config, artifact = configure(request)
    folder = RunFolder(config.run_dir)
    mask_stats: dict[int, MaskStats] = {}
    if folder.config.exists():
        raise InputError(f"run_dir={folder.dir} holds a training run, whose scores would be lost. Choose another.")
    if artifact is None:
        splits = Splits(config.data, config.shift, need_images=False)
        found = _read_results(config, splits)
    else:
        splits, predictor = splits_for(artifact, config), open_predictor(artifact, config, config.data, config.trainer)
        found, mask_stats = detect_split(predictor, splits.scored, config.data, config.trainer)
        _format(splits).write(folder.results, found)
        plots.save_plots(folder.plots, draw_examples(predictor, splits))
    if not splits.is_labelled:
        return Run(folder.dir)
    scores = score_split(splits, found, mask_stats)
    write_json(folder.metrics, scores.values)
    plots.save_plots(folder.plots, {"precision_recall": plots.plot_precision_recall(scores.curves)})
    return Run(folder.dir, scores.values)


def _format(splits: Splits) -> ResultFormat:
    return FORMATS[splits.source.results](splits.scored, splits.source.class_ids)


def _read_results(config: EvalConfig, splits: Splits) -> dict[int, Detections]:
    found = _format(splits).read(Path(str(config.predictions)))
    if not splits.is_labelled:
        raise InputError(f"data.split={config.data.split} has no annotations to score against.")
    if not config.subset and (missing := len(splits.scored) - len(found)):
        log.warning("%d images have no results and count as empty. subset=true leaves them out.", missing)
        found = dict.fromkeys(range(len(splits.scored)), as_detections([])) | found
    return found
