"""Running a predictor over a split, and scoring what it finds."""

from collections.abc import Mapping, Sequence

from tqdm import tqdm

from drone_ood.data.index import Index
from drone_ood.data.loading import evaluation_batches, make_loader
from drone_ood.data.samples import Alter, DetectionDataset
from drone_ood.data.splits import Splits
from drone_ood.inference.predictor import Predictor
from drone_ood.metrics.base import Scores
from drone_ood.metrics.evaluator import Evaluator
from drone_ood.settings import TrainerConfig
from drone_ood.structures import Detections, MaskStats


def detect_split(
    predictor: Predictor, splits: Splits, trainer: TrainerConfig, index: Index | None = None, alter: Alter | None = None
) -> tuple[dict[int, Detections], dict[int, MaskStats]]:
    """Detections and mask statistics by position, for the scored split or another `index`."""
    index, data = index or splits.scored, splits.data
    order, limit = evaluation_batches(index, predictor.resize, data.batch_size), trainer.limit_val_batches
    order = order[: max(1, limit if isinstance(limit, int) else int(len(order) * limit))]
    found, mask_stats = {}, {}
    batches = make_loader(DetectionDataset(index, predictor.resize, alter), order, data.workers, predictor.device)
    for batch in tqdm(batches, "Detecting", unit="batch", disable=not trainer.enable_progress_bar):
        for image, detections, stats in predictor.for_scoring(batch):
            found[image], mask_stats[image] = detections, stats
    return dict(sorted(found.items())), mask_stats


def score_split(
    splits: Splits,
    found: Mapping[int, Detections],
    mask_stats: Mapping[int, MaskStats],
    index: Index | None = None,
    thresholds: Sequence[float] | None = None,
) -> Scores:
    """Score detections of the scored split, or of another `index`, by all of the dataset's protocols."""
    source, subsets = splits.source, {} if index else splits.subsets
    evaluator = Evaluator(source.protocols, index or splits.scored, source.class_names, subsets, False, thresholds)
    for image, detections in found.items():
        evaluator.update(image, detections, mask_stats.get(image))
    return evaluator.finish()
