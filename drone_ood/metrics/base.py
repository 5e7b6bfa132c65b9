"""What the protocols share: collecting detections by image, on any number of ranks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from drone_ood.structures import Detections, Record

MAX_DETECTIONS = 500
IOU_THRESHOLDS = np.arange(50, 100, 5) / 100
RECALL_POINTS = np.linspace(0, 1, 101)


class Scores(NamedTuple):
    """The result of a protocol."""

    values: dict[str, float]
    """Percentages, each named after its protocol."""
    curves: dict[str, np.ndarray]
    """For each class with objects, precision at IoU 0.5 at each of `RECALL_POINTS`."""


def named(protocol: str, values: dict[str, float]) -> dict[str, float]:
    """`AP` as `coco/AP`, and `class_AP/car` as `coco_class_AP/car`, which a dashboard puts in a section of its own."""
    return {f"{protocol}{'_' if '/' in name else '/'}{name}": value for name, value in values.items()}


class DetectionMetric(Metric):
    """Scores the images that it is given detections for. An image given twice counts once."""

    higher_is_better = True
    full_state_update = False
    rows: list[Tensor]
    images: list[Tensor]

    def __init__(self, records: Sequence[Record], classes: Sequence[str]) -> None:
        super().__init__()
        self.records, self.classes = records, classes
        self.add_state("rows", [], dist_reduce_fx="cat")
        self.add_state("images", [], dist_reduce_fx="cat")
        self.reset()

    def reset(self) -> None:
        super().reset()
        # A rank that sees no image must still contribute tensors of the same type and width.
        self.rows.append(torch.zeros(0, 6, dtype=torch.float64, device=self.device))
        self.images.append(torch.zeros(0, 2, dtype=torch.int64, device=self.device))

    def update(self, image: int, detections: Detections) -> None:
        """Add the detections of `records[image]`, in its own pixels."""
        self.rows.append(torch.column_stack([part.double() for part in detections]).to(self.device))
        self.images.append(torch.tensor([[image, len(detections.scores)]], device=self.device))

    def compute(self) -> Scores:
        images, counts = dim_zero_cat(self.images).cpu().numpy().T
        found = dict(zip(images, np.split(dim_zero_cat(self.rows).cpu().numpy(), counts.cumsum()), strict=False))
        return self.score([(self.records[image], found[image]) for image in sorted(found)])

    def score(self, images: list[tuple[Record, np.ndarray]]) -> Scores:
        """Score each record against its `[n, 6]` rows of box, score and label."""
        raise NotImplementedError
