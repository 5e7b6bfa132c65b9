"""A second stage: classifying and refining proposals from their pooled features."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.detection.faster_rcnn import TwoMLPHead
from torchvision.ops import roi_align

from drone_ood.models.assigners.base import BACKGROUND, UNDECIDED
from drone_ood.models.assigners.max_iou import match
from drone_ood.models.detectors.anchors import decode_deltas, encode_deltas
from drone_ood.structures import Targets

_POOLED_SIDE = 7
_FINEST_BOX_STRIDES = 14
"""A box goes to the level on which it is at least this many strides across."""


def sample(matches: Tensor, size: int, pos_fraction: float) -> Tensor:
    """The indices of up to `size` random matched and background entries, with at most `pos_fraction` matched."""
    positive, background = (kind.nonzero()[:, 0] for kind in (matches >= 0, matches == BACKGROUND))
    positive = positive[torch.randperm(len(positive), device=matches.device)[: int(size * pos_fraction)]]
    return torch.cat(
        [positive, background[torch.randperm(len(background), device=matches.device)[: size - len(positive)]]]
    )


def pool(levels: Sequence[Tensor], strides: Sequence[int], boxes: Tensor, batch_idx: Tensor) -> Tensor:
    """`[n, channels, 7, 7]` features of `[n, 4]` boxes in the given images, each from the level that suits its size."""
    scale = (boxes[:, 2:] - boxes[:, :2]).prod(1).sqrt() / (_FINEST_BOX_STRIDES * strides[0])
    choice = (scale + 1e-6).log2().floor().clamp(0, len(levels) - 1)
    rois = torch.column_stack([batch_idx, boxes])
    pooled = levels[0].new_zeros(len(boxes), levels[0].shape[1], _POOLED_SIDE, _POOLED_SIDE)
    for at, (level, stride) in enumerate(zip(levels, strides, strict=True)):
        own = (choice == at).nonzero()[:, 0]
        # Half precision cannot hold a large image's coordinates, so pooling runs in the boxes' type.
        pooled[own] = roi_align(level.to(rois.dtype), rois[own], _POOLED_SIDE, 1 / stride, 2, aligned=True).to(
            pooled.dtype
        )
    return pooled


class SampledRoIs(NamedTuple):
    """The boxes that a stage trains on, over a whole batch."""

    boxes: Tensor
    batch_idx: Tensor
    matched_gt_idx: Tensor
    """The ground-truth box that each one learns, or `BACKGROUND`."""
    proposed: Tensor
    """False for a ground-truth box that was added to the proposals."""

    def labels(self, targets: Targets) -> Tensor:
        """0 for the background, and otherwise the object's class plus one."""
        return F.pad(targets.labels + 1, (0, 1))[self.matched_gt_idx]


def choose_regions(proposals: Sequence[Tensor], targets: Targets, pos_iou: float, size: int) -> SampledRoIs:
    """Sample `size` boxes for each image from its proposals and its objects, a quarter of them positive at most."""
    parts = []
    for image, (start, end) in enumerate(targets.spans(len(proposals))):
        boxes = torch.cat([proposals[image], targets.boxes[start:end]])
        matches = match(targets.boxes[start:end], boxes, pos_iou, pos_iou)
        regions, centres = (
            targets.ignored[targets.ignored_batch_idx == image],
            (boxes[:, None, :2] + boxes[:, None, 2:]) / 2,
        )
        ignored = ((centres >= regions[:, :2]) & (centres <= regions[:, 2:])).all(2).any(1)
        picks = sample(matches.masked_fill(ignored & (matches < 0), UNDECIDED), size, 0.25)
        gt_idx = torch.where(matches[picks] >= 0, matches[picks] + start, BACKGROUND)
        parts.append((boxes[picks], torch.full_like(picks, image), gt_idx, picks < len(proposals[image])))
    return SampledRoIs(*map(torch.cat, zip(*parts, strict=True)))


class StageConfig(NamedTuple):
    """How one second stage is trained."""

    pos_iou: float
    """The IoU from which a region is positive."""
    target_stds: tuple[float, float]
    """Standard deviations of the centre and the size deltas."""
    loss_weight: float = 1.0
    per_class: bool = True
    """Whether each class has its own deltas."""
    beta: float | None = None
    """Beta of the smooth L1 box loss. None leaves it to the detector."""


class StageOutput(NamedTuple):
    """A second stage's training forward: its sampled regions, and what `RoIStage` gives for them."""

    regions: SampledRoIs
    features: Tensor
    logits: Tensor
    deltas: Tensor


class RoIStage(nn.Module):
    """A box head: two wide layers, then logits with the background first, and deltas."""

    target_stds: Tensor

    def __init__(self, width: int, hidden: int, num_classes: int, config: StageConfig) -> None:
        super().__init__()
        self.config, self.layers = config, TwoMLPHead(width * _POOLED_SIDE**2, hidden)
        self.classifier = nn.Linear(hidden, num_classes + 1)
        self.regressor = nn.Linear(hidden, 4 * (num_classes + 1 if config.per_class else 1))
        for layer, deviation in ((self.classifier, 0.01), (self.regressor, 0.001)):
            nn.init.normal_(layer.weight, std=deviation)
            nn.init.zeros_(layer.bias)
        self.register_buffer("target_stds", torch.tensor(config.target_stds).repeat_interleave(2), persistent=False)

    def forward(self, pooled: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`[n, hidden]` features, `[n, num_classes + 1]` logits and `[n, num_classes + 1, 4]` deltas."""
        features = self.layers(pooled)
        logits, deltas = self.classifier(features).float(), self.regressor(features).float().unflatten(1, (-1, 4))
        return features, logits, deltas.expand(-1, logits.shape[1], -1)

    def boxes(self, deltas: Tensor, references: Tensor) -> Tensor:
        """Apply this stage's deltas."""
        return decode_deltas(deltas * self.target_stds, references)

    def losses(self, logits: Tensor, deltas: Tensor, regions: SampledRoIs, targets: Targets, beta: float) -> Tensor:
        """Cross-entropy, and the smooth L1 loss of each positive's own class, both over the number of regions."""
        positive, labels = (regions.matched_gt_idx >= 0).nonzero()[:, 0], regions.labels(targets)
        gt_deltas = (
            encode_deltas(targets.boxes[regions.matched_gt_idx[positive]], regions.boxes[positive]) / self.target_stds
        )
        beta = beta if self.config.beta is None else self.config.beta
        box_loss = F.smooth_l1_loss(deltas[positive, labels[positive]], gt_deltas, beta=beta, reduction="sum")
        return torch.stack([F.cross_entropy(logits, labels, reduction="sum"), box_loss]) / max(len(logits), 1)
