"""Pictures of what a trained model does."""

import numpy as np
from matplotlib.figure import Figure

from drone_ood.data.images import Fit, read_pixels
from drone_ood.data.samples import Batches, Pick
from drone_ood.data.splits import Splits
from drone_ood.inference.placement import place
from drone_ood.inference.predictor import BasePredictor, Predictor
from drone_ood.models.detectors.base import Detector
from drone_ood.models.heads.ceasc import CEASCHead
from drone_ood.reporting.pictures import draw_detections, draw_masks, draw_similarity
from drone_ood.reporting.plots import plot_embedding
from drone_ood.structures import Batch

_EXAMPLES = 4
_EMBEDDED = 32


def example_batches(splits: Splits) -> list[Batch]:
    """A few single images spread over the scored split."""
    batches, count = Batches(splits.scored, Fit.of(splits.data)), len(splits.scored)
    return [batches[[Pick(at)]] for at in range(0, count, -(-count // _EXAMPLES))]


def draw_examples(predictor: BasePredictor, splits: Splits) -> dict[str, Figure]:
    """Detections on a few images, and a sparse head's masks on the one with most objects."""
    batches = example_batches(splits)
    records = [splits.scored[batch.ids[0]] for batch in batches]
    images = [(r.name, read_pixels(r), predictor(b)[0].detections) for r, b in zip(records, batches, strict=True)]
    figures = {"predictions": draw_detections(images, splits.source.classes)}

    if not isinstance(predictor, Predictor):
        return figures
    model = predictor.model
    busiest = next(predictor.inputs(max(batches, key=lambda batch: len(batch.targets.boxes))))
    if (masks := predictor.run(busiest)[0].masks) is not None:
        levels = [
            level.masks for level in place(masks, (busiest.images.shape[3], busiest.images.shape[2]), model.strides)
        ]
        by_branch = {branch.name: [level[at] for level in levels] for at, branch in enumerate(model.head.branches)}
        figures["masks"] = draw_masks(busiest.images[0].permute(1, 2, 0).numpy(), by_branch, model.strides)
    if type(model.head) is CEASCHead:  # a guided head is not trained to resemble a dense one
        finest = model.pyramid(busiest.images[:1].to(predictor.device))[0]
        figures["similarity"] = draw_similarity(model.head.similarity(finest)[:, 0].float().cpu().numpy())
    return figures


def draw_features(model: Detector, splits: Splits) -> dict[str, Figure]:
    """A t-SNE of object features from images spread over the scored split, by class and by domain."""
    from drone_ood.data.augment import Augment
    from drone_ood.training.features import embed_features

    index = splits.scored
    crop = splits.data["tile"] and Augment("none", splits.data["tile"])
    batches = Batches(index, Fit.of(splits.data), crop)
    found = embed_features(model, (batches[[Pick(at)]] for at in range(0, len(index), -(-len(index) // _EMBEDDED))))
    if found is None:
        return {}
    names = {"class": np.array(splits.source.classes)[found.labels], "domain": index.columns["domain"][found.images]}
    return {"features": plot_embedding(found.points, names)}
