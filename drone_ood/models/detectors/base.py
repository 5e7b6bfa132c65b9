"""What every detector shares: its three parts, ignored regions, and the way from candidates to detections."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from drone_ood.errors import InputError, require_count, require_number
from drone_ood.models.detectors.classified import Observer
from drone_ood.models.detectors.nms import suppress
from drone_ood.models.heads.base import Branch, Head, HeadOutput
from drone_ood.sparse.layout import Layout
from drone_ood.structures import SIZE_MULTIPLE, Targets

PRIOR_BIAS = -math.log(99)
"""The logit of a score of 0.01, at which class predictors start."""


class Losses(NamedTuple):
    """The result of a training step's forward pass."""

    terms: dict[str, Tensor]
    """Weighted terms, the head's own included. Their sum is the loss."""
    shares: Tensor | None
    """`[branches + 1, levels]`: the share of positions that each branch computed, then their target."""

    def plus(self, **terms: Tensor) -> "Losses":
        """With more terms."""
        return self._replace(terms=self.terms | terms)

    @staticmethod
    def of(terms: dict[str, Tensor], output: HeadOutput, layout: Layout) -> "Losses":
        """Join a detector's terms with what its head reported."""
        if output.masks is None or output.target is None:
            return Losses(terms | output.losses, None)
        return Losses(terms | output.losses, torch.cat([layout.level_means(output.masks), output.target[None]]))


class Prediction(NamedTuple):
    """The detections of a batch, in a fixed shape."""

    rows: Tensor
    """`[batch, max_detections, 6]`: box, score and label, best first. Unused rows are zero."""
    masks: Tensor | None
    """`[branches, batch, positions]`. None for a dense head."""


class Detector(nn.Module):
    """A backbone, a neck and a head, whose levels have the given `strides`."""

    stride_table: Tensor
    class_layers: tuple[str, ...] = ("head.towers.0.predictor.",)
    """The prefixes of the weights whose meaning depends on the classes."""
    fixed_shapes = True
    """Whether inference has no step whose shape depends on the image, and so can replay as a CUDA graph."""

    def __init__(
        self,
        backbone: nn.Module,
        neck: nn.Module,
        head: Head,
        *,
        strides: Sequence[int],
        classes: int,
        min_score: float = 0.05,
        nms_iou: float = 0.6,
        candidates: int = 3000,
        max_detections: int = 500,
    ) -> None:
        super().__init__()
        self.backbone, self.neck, self.head = backbone, neck, head
        self.strides, self.classes = tuple(strides), classes
        self.min_score = require_number(min_score, "detector.min_score", 0, 1)
        self.nms_iou = require_number(nms_iou, "detector.nms_iou", 0, 1)
        self.candidates = require_count(candidates, "detector.candidates")
        self.max_detections = require_count(max_detections, "detector.max_detections")
        self.register_buffer("stride_table", torch.tensor(strides, dtype=torch.float32), persistent=False)

    @staticmethod
    def branches(classes: int) -> list[Branch]:
        """The towers that this detector needs from a head. The first one classifies."""
        raise NotImplementedError

    def losses(self, images: Tensor, targets: Targets, observer: Observer | None = None) -> Losses:
        """Run the network in order to train it. `observer` is shown each classifier."""
        raise NotImplementedError

    def classifier_weights(self) -> list[str]:
        """The names of the classifiers' weights, in the order in which an observer is shown them."""
        raise NotImplementedError

    def decode(self, output: HeadOutput, levels: Sequence[Tensor], sizes: Tensor) -> Tensor:
        """`[batch, candidates, 6]`: box, score and label, best first."""
        raise NotImplementedError

    def pyramid(self, images: Tensor) -> list[Tensor]:
        """The neck's levels for `[batch, 3, height, width]` RGB bytes."""
        height, width = images.shape[2:]
        if height % SIZE_MULTIPLE or width % SIZE_MULTIPLE:
            raise InputError(f"An input of {width}x{height} must be padded to a multiple of {SIZE_MULTIPLE}.")
        return self.neck(self.backbone(images))

    @torch.no_grad()
    def forward(self, images: Tensor, sizes: Tensor) -> Prediction:
        """Detect objects. Boxes are clipped to the `[batch, 2]` sizes that the images had before padding."""
        levels = self.pyramid(images)
        output = self.head(levels)
        return Prediction(self.select(self.decode(output, levels, sizes)), output.masks)

    def select(self, candidates: Tensor) -> Tensor:
        """Apply the score threshold and per-class NMS to `decode`'s candidates."""
        return suppress(candidates, self.min_score, self.nms_iou, self.max_detections)

    def ignored_positions(self, targets: Targets, layout: Layout) -> Tensor:
        """`[batch, positions]`: true where a position's centre lies in an ignored region."""
        regions = targets.ignored
        owned = targets.ignored_owners == torch.arange(layout.batch, device=regions.device)[:, None]
        ticks = torch.arange(max(layout.shapes[0]), device=regions.device) * self.stride_table[:, None, None, None]
        spans = ((ticks >= regions.T[:2, :, None]) & (ticks <= regions.T[2:, :, None])).float()
        counts = [
            (owned[:, None] * in_y[:, :height].T) @ in_x[:, :width]
            for (in_x, in_y), (height, width) in zip(spans, layout.shapes, strict=True)
        ]
        return torch.cat([count.flatten(1) for count in counts], 1) > 0


def as_candidates(boxes: Tensor, scores: Tensor, labels: Tensor, sizes: Tensor) -> Tensor:
    """Join `[batch, n]` boxes, scores and labels into rows, with each box clipped to its image's size."""
    boxes = torch.minimum(boxes.clamp(min=0), sizes.repeat(1, 2)[:, None])
    return torch.cat([boxes, scores[..., None], labels[..., None]], -1)


def computed_only(logits: Tensor, masks: Tensor | None) -> Tensor:
    """`[batch, positions, ...]` logits, with no chance left at a position where any branch was skipped."""
    return logits if masks is None else torch.where(masks.all(0)[..., None], logits, -torch.inf)
