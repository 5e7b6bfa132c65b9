"""Pictures of what a trained model does."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from drone_ood.data.images import Resize, read_pixels
from drone_ood.data.samples import DetectionDataset, SampleKey
from drone_ood.data.splits import Splits
from drone_ood.inference.placement import place
from drone_ood.inference.predictor import Predictor
from drone_ood.inference.runtimes.pytorch import TorchPredictor
from drone_ood.models.detectors.base import Detector
from drone_ood.reporting.pictures import draw_detections, draw_masks, draw_similarity
from drone_ood.reporting.plots import plot_embedding
from drone_ood.structures import Batch

_EXAMPLES = 4
_EMBEDDED = 32


def example_batches(splits: Splits, resize: Resize) -> list[Batch]:
    """A few single images spread over the scored split."""
    batches, count = DetectionDataset(splits.scored, resize), len(splits.scored)
    return [batches[[SampleKey(at)]] for at in range(0, count, -(-count // _EXAMPLES))]


def draw_examples(predictor: Predictor, splits: Splits, class_names: Sequence[str]) -> dict[str, Figure]:
    """Detections on a few images, and a sparse head's masks on the one with most objects."""
    batches = example_batches(splits, predictor.resize)
    records = [splits.scored[batch.ids[0]] for batch in batches]
    images = [(r.name, read_pixels(r), predictor(b)[0].detections) for r, b in zip(records, batches, strict=True)]
    figures = {"predictions": draw_detections(images, class_names)}

    if not isinstance(predictor, TorchPredictor):
        return figures
    model = predictor.model
    busiest = next(predictor.inputs(max(batches, key=lambda batch: len(batch.targets.boxes))))
    if (masks := predictor.run(busiest)[0].masks) is not None:
        levels = [
            level.masks for level in place(masks, (busiest.images.shape[3], busiest.images.shape[2]), model.strides)
        ]
        by_branch = {branch.name: [level[at] for level in levels] for at, branch in enumerate(model.head.branches)}
        figures["masks"] = draw_masks(busiest.images[0].permute(1, 2, 0).numpy(), by_branch, model.strides)
    if (cosines := model.head.similarity(model.pyramid(busiest.images[:1].to(predictor.device))[0])) is not None:
        figures["similarity"] = draw_similarity(cosines[:, 0].float().cpu().numpy())
    return figures


def draw_features(model: Detector, splits: Splits) -> dict[str, Figure]:
    """A t-SNE of object features from images spread over the scored split, by class and by domain."""
    from drone_ood.data.augment import Augment
    from drone_ood.reporting.features import embed_features

    index = splits.scored
    crop = Augment("none", splits.data.tile) if splits.data.tile else None
    batches = DetectionDataset(index, Resize.of(splits.data), crop)
    found = embed_features(
        model, (batches[[SampleKey(at)]] for at in range(0, len(index), -(-len(index) // _EMBEDDED)))
    )
    if found is None:
        return {}
    names = {
        "class": np.array(splits.source.class_names)[found.labels],
        "domain": index.columns["domain"][found.images],
    }
    return {"features": plot_embedding(found.points, names)}
