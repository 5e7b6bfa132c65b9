"""What every detector shares: its parts, the training forward, and the way from candidates to detections."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from drone_ood.errors import InputError
from drone_ood.models.assigners.base import BACKGROUND, UNDECIDED, Assigner, Priors
from drone_ood.models.backbones.features import Backbone
from drone_ood.models.detectors.anchors import Anchors
from drone_ood.models.detectors.nms import suppress
from drone_ood.models.heads.base import Branch, Head, HeadOutput
from drone_ood.settings import Cap, Ratio
from drone_ood.sparse.layout import Layout
from drone_ood.structures import MAX_DETECTIONS, SIZE_MULTIPLE, Targets

PRIOR_BIAS = -math.log(99)
"""The logit of a score of 0.01, at which class predictors start."""


class TrainOutput(NamedTuple):
    """One training forward, which every loss reads."""

    features: list[Tensor]
    """The neck's levels."""
    head: HeadOutput
    priors: Priors
    targets: Targets
    matched_gt_idx: Tensor
    """`[batch, priors]`: an index into `targets.boxes`, `BACKGROUND` or `UNDECIDED`."""
    ignored: Tensor
    """`[batch, priors]`: true in an ignored region."""
    quality: Tensor | None = None
    """`[batch, priors]`: the score that each positive is to have, if the assigner says."""
    stages: Sequence[Any] = ()
    """The outputs of an R-CNN's second stages."""


class ClassifierOutput(NamedTuple):
    """A linear classifier on n samples: a second stage's regions, or a one-stage detector's computed positives."""

    features: Tensor
    """`[n, inputs]`. For a 3x3 predictor these are the nine positions under it, one after another."""
    weight: Tensor
    """`[outputs, inputs]`."""
    rows: Tensor
    """`[n, num_classes]`: the outputs that are each sample's logits. They differ between the anchors of a position."""
    logits: Tensor
    """`[n, num_classes]`."""
    labels: Tensor
    batch_idx: Tensor
    has_background: bool
    """Whether this is a softmax whose first class is the background. Otherwise each class has its own sigmoid."""
    loss_weight: float = 1.0

    def probabilities(self, logits: Tensor) -> Tensor:
        """The softmax or sigmoid of `[n, num_classes]` logits."""
        return logits.softmax(1) if self.has_background else logits.sigmoid()

    def pooled(self, channels: int) -> Tensor:
        """`[n, channels]` features, averaged over the positions under the classifier."""
        return self.features.unflatten(1, (-1, channels)).mean(1)


class DetectorOutput(NamedTuple):
    """The detections of a batch, in a fixed shape."""

    rows: Tensor
    """`[batch, max_detections, 6]`: box, score and label, best first. Unused rows are zero."""
    masks: Tensor | None
    """`[branches, batch, positions]`. None for a dense head."""
    cutoffs: Tensor
    """`[batch, 2]`: the scores of the last candidate and the last detection, or 0 where there is room left."""


class Detector(nn.Module):
    """A backbone, a neck and a head, whose levels have the given `strides`.

    The best `candidates` box and class pairs of an image enter NMS, and `max_detections` leave it.
    """

    stride_table: Tensor
    class_layers: tuple[str, ...] = ("head.towers.0.predictor.",)
    """The prefixes of the weights whose meaning depends on the classes."""
    shares_normalisers = False
    """Training sets it if every rank works out its losses as often as the others."""
    fixed_shapes = True
    """Whether inference has no step whose shape depends on the image, and so can replay as a CUDA graph."""

    def __init__(
        self,
        backbone: Backbone,
        neck: nn.Module,
        head: Head,
        assigner: Assigner,
        strides: Sequence[int],
        num_classes: int,
        *,
        min_score: Ratio = 0.05,
        nms_iou: Ratio = 0.6,
        candidates: Cap | None = None,
        max_detections: Cap | None = None,
    ) -> None:
        super().__init__()
        self.backbone, self.neck, self.head, self.assigner = backbone, neck, head, assigner
        self.strides, self.num_classes = tuple(strides), num_classes
        self.min_score, self.nms_iou = min_score, nms_iou
        self.candidates, self.max_detections = candidates or 3000, max_detections or MAX_DETECTIONS
        self.caps = {"candidates": candidates is not None, "max_detections": max_detections is not None}
        """Which of the two a user has set. A predictor raises the others when an image needs it."""
        self.anchors = Anchors([8.0], aspects=[1.0])
        self.register_buffer("stride_table", torch.tensor(strides, dtype=torch.float32), persistent=False)

    @staticmethod
    def branches(num_classes: int) -> list[Branch]:
        """The towers that this detector needs from a head. The first one classifies."""
        raise NotImplementedError

    def losses(self, output: TrainOutput) -> dict[str, Tensor]:
        """The detector's weighted loss terms. The head's own are in `output.head.losses`."""
        raise NotImplementedError

    def for_images(self, output: TrainOutput, chosen: Tensor) -> TrainOutput:
        """What `losses` needs of `output` to give the losses of the images where the `[batch]` mask is true."""
        masks = None if output.head.masks is None else output.head.masks[:, chosen]
        return output._replace(
            head=HeadOutput([x[chosen] for x in output.head.outputs], masks, {}),
            matched_gt_idx=output.matched_gt_idx[chosen],
            ignored=output.ignored[chosen],
            quality=None if output.quality is None else output.quality[chosen],
        )

    def normaliser(self, count: Tensor) -> Tensor:
        """What a summed loss is divided by. Under `shares_normalisers`, it is the mean over the ranks."""
        if self.shares_normalisers and dist.is_available() and dist.is_initialized():
            dist.all_reduce(count := count.float() / dist.get_world_size())
        return count.clamp(min=1)

    def class_rows(self, weight: Tensor) -> Tensor:
        """A view of one of the `class_layers` whose first axis is the class."""
        return weight.unflatten(0, (-1, self.num_classes)).transpose(0, 1)

    def classifiers(self, output: TrainOutput) -> list[ClassifierOutput]:
        """Each classifier's features and logits."""
        raise NotImplementedError

    def with_logits(self, output: TrainOutput, logits: Sequence[Tensor]) -> TrainOutput:
        """`output` with other logits for each of `classifiers`."""
        raise NotImplementedError

    def with_scaled_logits(self, output: TrainOutput, scales: Tensor) -> TrainOutput:
        """`output` with every class logit that was computed multiplied by its image's one of `[batch]` `scales`."""
        return self.with_logits(output, [own.logits * scales[own.batch_idx, None] for own in self.classifiers(output)])

    def classifier_weights(self) -> list[str]:
        """The parameter names of the weights of `classifiers`."""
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

    def forward_train(self, images: Tensor, targets: Targets) -> TrainOutput:
        """Run the network once and assign `targets`. Assignment comes first, because masks learn from it."""
        features = self.pyramid(images)
        priors = Priors(Layout.of(features), self.stride_table, self.anchors)
        matched, ignored = self.assigner(targets, priors), self.ignored_positions(targets, priors.layout)
        sampled = self.subsample(matched.masked_fill(priors.per_prior(ignored) & (matched == BACKGROUND), UNDECIDED))
        positive, claimed = ((each >= 0).unflatten(1, (-1, self.anchors.count)) for each in (sampled, matched))
        head = self.head(features, positive.float().mean(2), ignored | claimed.any(2))
        return TrainOutput(features, head, priors, targets, sampled, priors.per_prior(ignored))

    def subsample(self, matched_gt_idx: Tensor) -> Tensor:
        """Make the priors that are to stay out of the loss `UNDECIDED`."""
        return matched_gt_idx

    @torch.no_grad()
    def forward(self, images: Tensor, sizes: Tensor) -> DetectorOutput:
        """Detect objects. Boxes are clipped to the `[batch, 2]` sizes that the images had before padding."""
        levels = self.pyramid(images)
        output = self.head(levels)
        rows = self.select(candidates := self.decode(output, levels, sizes))
        cutoffs = candidates[:, self.candidates - 1 :, 4].sum(1), rows[:, -1, 4]
        return DetectorOutput(rows, output.masks, torch.stack(cutoffs, 1))

    def select(self, candidates: Tensor) -> Tensor:
        """Apply the score threshold and per-class NMS to `decode`'s candidates."""
        return suppress(candidates, self.min_score, self.nms_iou, self.max_detections)

    def ignored_positions(self, targets: Targets, layout: Layout) -> Tensor:
        """`[batch, positions]`: true where a position's centre lies in an ignored region."""
        regions = targets.ignored
        in_image = targets.ignored_batch_idx == torch.arange(layout.batch, device=regions.device)[:, None]
        ticks = torch.arange(max(layout.shapes[0]), device=regions.device) * self.stride_table[:, None, None, None]
        spans = ((ticks >= regions.T[:2, :, None]) & (ticks <= regions.T[2:, :, None])).float()
        counts = [
            (in_image[:, None] * in_y[:, :height].T) @ in_x[:, :width]
            for (in_x, in_y), (height, width) in zip(spans, layout.shapes, strict=True)
        ]
        return torch.cat([count.flatten(1) for count in counts], 1) > 0


def clip_boxes(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Clip `[..., 4]` boxes to `[..., 2]` image sizes."""
    return torch.minimum(boxes.clamp(min=0), torch.cat([sizes, sizes], -1))


def as_candidates(boxes: Tensor, scores: Tensor, labels: Tensor, sizes: Tensor) -> Tensor:
    """Join `[batch, n]` boxes, scores and labels into rows, with each box clipped to its image's size."""
    return torch.cat([clip_boxes(boxes, sizes[:, None]), scores[..., None], labels[..., None]], -1)


def computed_only(logits: Tensor, masks: Tensor | None) -> Tensor:
    """`[batch, positions, ...]` logits, at minus infinity wherever any branch was skipped."""
    return logits if masks is None else torch.where(masks.all(0)[..., None], logits, -torch.inf)
