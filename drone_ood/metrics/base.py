"""The base of the scoring protocols, which collects detections by image, on any number of ranks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from drone_ood.metrics.errors import ErrorAnalysis
from drone_ood.metrics.masks import NUM_MASK_COUNTS, mask_counts, mask_scores
from drone_ood.structures import Detections, MaskStats, Record

IOU_THRESHOLDS = np.arange(50, 100, 5) / 100
RECALL_POINTS = np.linspace(0, 1, 101)


class Scores(NamedTuple):
    """The result of a protocol."""

    values: dict[str, float]
    """Percentages, each named after its protocol."""
    curves: dict[str, np.ndarray]
    """For each class with objects, precision at IoU 0.5 at each of `RECALL_POINTS`."""
    errors: ErrorAnalysis | None = None


def named(protocol: str, values: dict[str, float]) -> dict[str, float]:
    """`AP` as `coco/AP`, and `class_AP/car` as `coco_class_AP/car`, which a dashboard puts in a section of its own."""
    return {f"{protocol}{'_' if '/' in name else '/'}{name}": value for name, value in values.items()}


class DetectionMetric(Metric):
    """Scores the images that it is given detections for. An image given twice counts once.

    Scores repeat under each prefix of `subsets`, for the positions that it lists.
    """

    higher_is_better = True
    full_state_update = False
    rows: list[Tensor]
    images: list[Tensor]

    def __init__(
        self,
        records: Sequence[Record],
        class_names: Sequence[str],
        subsets: Mapping[str, np.ndarray] | None = None,
        across_ranks: bool = True,
    ) -> None:
        super().__init__(sync_on_compute=across_ranks)
        self.records, self.class_names, self.subsets = records, class_names, subsets or {}
        self.add_state("rows", [], dist_reduce_fx="cat")
        self.add_state("images", [], dist_reduce_fx="cat")
        self.reset()

    def _apply(self, fn: Callable[[Tensor], Tensor], *others: Any, **named: Any) -> Any:
        # Apple's GPUs have no double precision, and no other ranks to reach.
        return self if fn(torch.zeros(1)).is_mps else super()._apply(fn, *others, **named)

    def reset(self) -> None:
        super().reset()
        # A rank that sees no image must still contribute tensors of the same type and width.
        self.rows.append(torch.zeros(0, 6, dtype=torch.float64, device=self.device))
        self.images.append(torch.zeros(0, 2 + NUM_MASK_COUNTS, dtype=torch.float64, device=self.device))

    def update(self, image: int, detections: Detections, stats: MaskStats | None = None) -> None:
        """Add the detections of `records[image]` in its own pixels, and what its masks did."""
        facts = image, len(detections.scores), *mask_counts(stats, self.records[image].boxes)
        self.rows.append(torch.column_stack([part.double() for part in detections]).to(self.device))
        self.images.append(torch.tensor([facts], dtype=torch.float64, device=self.device))

    def compute(self) -> Scores:
        facts = dim_zero_cat(self.images).cpu().numpy()
        images, counts, mask_rows = facts[:, 0], facts[:, 1], facts[:, 2:]
        rows = np.split(dim_zero_cat(self.rows).cpu().numpy(), counts.cumsum().astype(int))
        found = dict(zip(images.astype(int).tolist(), zip(rows, mask_rows, strict=False), strict=True))

        def score(chosen: list[int]) -> Scores:
            scores = self.score([(self.records[at], found[at][0]) for at in chosen])
            scores.values.update(mask_scores(np.array([found[at][1] for at in chosen])))
            return scores

        scores = score(sorted(found))
        done: dict[tuple[int, ...], Scores] = {}
        for prefix, positions in self.subsets.items():
            if chosen := tuple(at for at in positions.tolist() if at in found):
                done[chosen] = done.get(chosen) or score(list(chosen))
                scores.values.update({f"{prefix}/{name}": value for name, value in done[chosen].values.items()})
        return scores

    def score(self, images: list[tuple[Record, np.ndarray]]) -> Scores:
        """Score each record against its `[n, 6]` rows of box, score and label."""
        raise NotImplementedError
