"""The features that a detector classifies, laid out in two dimensions."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from drone_ood.models.detectors.base import Detector
from drone_ood.structures import Batch, Targets

_PER_IMAGE = 25
_FEWEST = 8


class Embedded(NamedTuple):
    """One row for each sampled object feature."""

    points: np.ndarray
    labels: np.ndarray
    images: np.ndarray
    """Positions in the split."""


@torch.no_grad()
def embed_features(model: Detector, batches: Iterable[Batch]) -> Embedded | None:
    """A t-SNE of the last classifier's features at objects, or None if there are too few. `model` is consumed."""
    from sklearn.manifold import TSNE

    model.eval().head.train()
    device, rows = model.stride_table.device, []
    for batch in batches:
        output = model.forward_train(batch.images.to(device), Targets(*(part.to(device) for part in batch.targets)))
        last = model.classifiers(output)[-1]
        labels, images = last.labels - int(last.has_background), torch.tensor(batch.ids, device=device)[last.batch_idx]
        table = torch.column_stack([labels, images, last.features])[labels >= 0]
        rows.append(table[torch.randperm(len(table))[:_PER_IMAGE]].cpu().numpy())
    found = np.concatenate(rows)
    if len(found) < _FEWEST:
        return None
    points = TSNE(perplexity=min(30, len(found) / 4), max_iter=500, random_state=0).fit_transform(found[:, 2:])
    return Embedded(points, found[:, 0].astype(int), found[:, 1].astype(int))
