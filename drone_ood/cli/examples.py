"""Pictures of what a trained model does."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from drone_ood.data.images import Fit, read_pixels
from drone_ood.data.samples import Batches, Pick
from drone_ood.inference.predictor import Predictor
from drone_ood.models.heads.ceasc import CEASCHead
from drone_ood.reporting.pictures import draw_detections, draw_masks, draw_similarity
from drone_ood.structures import Record

_EXAMPLES = 4


def example_positions(records: Sequence[Record]) -> range:
    """A few positions spread over a split."""
    return range(0, len(records), -(-len(records) // _EXAMPLES))


def draw_examples(
    predictor: Predictor, records: Sequence[Record], fit: Fit, classes: Sequence[str]
) -> dict[str, Figure]:
    """Detections on a few images spread over `records`, and a sparse head's masks on the one with most objects."""
    model, batches = predictor.model, Batches(records, fit)
    positions = example_positions(records)
    inputs = {at: batches[[Pick(at)]] for at in positions}
    found = {at: predictor(batch)[0] for at, batch in inputs.items()}
    images = [(records[at].name, read_pixels(records[at]), found[at].detections) for at in positions]
    figures = {"predictions": draw_detections(images, classes)}

    busiest = max(positions, key=lambda at: len(records[at].boxes))
    if (masks := found[busiest].masks) is not None:
        shapes = model.level_shapes(inputs[busiest].images)
        ends = np.cumsum([height * width for height, width in shapes])
        by_branch = {
            branch.name: [level.reshape(shape) for level, shape in zip(np.split(mask, ends), shapes, strict=False)]
            for branch, mask in zip(model.head.branches, masks.numpy(), strict=True)
        }
        figures["masks"] = draw_masks(inputs[busiest].images[0].permute(1, 2, 0).numpy(), by_branch, model.strides)
    if isinstance(model.head, CEASCHead):
        finest = model.pyramid(inputs[busiest].images.to(predictor.device))[0]
        figures["similarity"] = draw_similarity(model.head.similarity(finest)[:, 0].float().cpu().numpy())
    return figures
