"""Running a predictor over a split, and scoring what it finds."""

from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from drone_ood.data.images import Fit
from drone_ood.data.index import Index
from drone_ood.data.loading import make_loader, scoring_order
from drone_ood.data.samples import Batches
from drone_ood.errors import require_count
from drone_ood.inference.predictor import BasePredictor
from drone_ood.structures import Detections, MaskUse


def detect_split(
    predictor: BasePredictor, index: Index, settings: Mapping[str, Any]
) -> tuple[dict[int, Detections], dict[int, MaskUse]]:
    """Each image's detections and use of masks, by position."""
    data, trainer = settings["data"], settings["trainer"]
    fit, limit = Fit.of(data), trainer["limit_val_batches"]
    order = scoring_order(index, fit, require_count(data["batch_size"], "data.batch_size"))
    order = order[: max(1, limit if isinstance(limit, int) else int(len(order) * limit))]
    found, uses = {}, {}
    batches = make_loader(Batches(index, fit), order, data["workers"], predictor.device)
    for batch in tqdm(batches, "Detecting", unit="batch", disable=not trainer["enable_progress_bar"]):
        for image, detections, use in predictor.for_scoring(batch):
            found[image], uses[image] = detections, use
    return dict(sorted(found.items())), uses
