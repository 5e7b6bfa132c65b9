"""All of a dataset's protocols at once."""

from collections.abc import Sequence
from typing import cast

from torch import nn

from drone_ood.metrics.base import DetectionMetric, Scores
from drone_ood.metrics.coco import CocoMetric
from drone_ood.metrics.visdrone import VisDroneMetric
from drone_ood.structures import Detections, Record

PROTOCOLS: dict[str, type[DetectionMetric]] = {"coco": CocoMetric, "visdrone": VisDroneMetric}


class Scoreboard(nn.Module):
    """Scores by every one of `protocols`. The first supplies the curves, and the AP that ranks checkpoints."""

    def __init__(self, protocols: Sequence[str], records: Sequence[Record], classes: Sequence[str]) -> None:
        super().__init__()
        self.monitor = f"{protocols[0]}/AP"
        self.metrics = nn.ModuleList(PROTOCOLS[name](records, classes) for name in protocols)

    def update(self, image: int, detections: Detections) -> None:
        """Add the detections of `records[image]`."""
        for metric in cast("list[DetectionMetric]", self.metrics):
            metric.update(image, detections)

    def finish(self) -> Scores:
        """Score what was added, and start afresh."""
        results = []
        for metric in cast("list[DetectionMetric]", self.metrics):
            results.append(metric.compute())
            metric.reset()
        return Scores({name: value for result in results for name, value in result.values.items()}, results[0].curves)
