"""All of a dataset's protocols at once, overall and for each domain."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from torch import nn

from drone_ood.metrics.base import DetectionMetric, Scores
from drone_ood.metrics.coco import BDD100KMetric, CocoMetric
from drone_ood.metrics.errors import analyse, judge
from drone_ood.metrics.uavdt import UAVDTMetric
from drone_ood.metrics.visdrone import VisDroneMetric
from drone_ood.structures import Detections, MaskStats, Record

PROTOCOLS: dict[str, type[DetectionMetric]] = {
    "coco": CocoMetric,
    "visdrone": VisDroneMetric,
    "uavdt": UAVDTMetric,
    "bdd100k": BDD100KMetric,
}


class _Errors(DetectionMetric):
    def __init__(self, *arguments: Any, thresholds: Sequence[float] | None) -> None:
        super().__init__(*arguments)
        self.thresholds = thresholds

    def score(self, images: list[tuple[Record, np.ndarray]]) -> Scores:
        return Scores({}, {}, analyse([judge(*image) for image in images], len(self.class_names), self.thresholds))


class Evaluator(nn.Module):
    """Scores by every one of `protocols`. The first supplies the curves, and the AP that ranks checkpoints.

    Scores repeat under the prefix of each of `subsets`, and `gap/` is `iid/` less `ood/`. A rank that scores alone
    must not wait for the others, and sets `across_ranks=False`. Errors are counted at `thresholds`, or at the best.
    """

    def __init__(
        self,
        protocols: Sequence[str],
        records: Sequence[Record],
        class_names: Sequence[str],
        subsets: Mapping[str, np.ndarray] | None = None,
        across_ranks: bool = True,
        thresholds: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        self.monitor = f"{protocols[0]}/AP"
        self.metrics = nn.ModuleList(PROTOCOLS[name](records, class_names, subsets, across_ranks) for name in protocols)
        self.metrics.append(_Errors(records, class_names, None, across_ranks, thresholds=thresholds))

    def update(self, image: int, detections: Detections, stats: MaskStats | None = None) -> None:
        """Add the detections of `records[image]`, and what its masks did."""
        for metric in cast("list[DetectionMetric]", self.metrics):
            metric.update(image, detections, stats)

    def finish(self) -> Scores:
        """Score what was added, and start afresh."""
        results = []
        for metric in cast("list[DetectionMetric]", self.metrics):
            results.append(metric.compute())
            metric.reset()
        values = {name: value for result in results for name, value in result.values.items()}
        paired = [name for name in values if f"iid/{name}" in values and f"ood/{name}" in values]
        gaps = {f"gap/{name}": values[f"iid/{name}"] - values[f"ood/{name}"] for name in paired}
        return Scores(values | gaps, results[0].curves, results[-1].errors)
