"""Faster R-CNN: Ren et al., NeurIPS 2015. The head is the tower of its region proposal network."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from drone_ood.errors import require_count, require_number
from drone_ood.models.detectors.anchors import UNDECIDED, Anchors, from_offsets, match_batch, to_offsets
from drone_ood.models.detectors.base import Detector, Losses, as_candidates, computed_only
from drone_ood.models.detectors.nms import suppress
from drone_ood.models.detectors.roi import RoIStage, choose_regions, pool, sample
from drone_ood.models.heads.base import Branch, HeadOutput
from drone_ood.sparse.layout import Layout
from drone_ood.structures import SIZE_MULTIPLE, Targets

_ANCHORS = 3
_RPN_SAMPLES = 256
_RPN_NMS_IOU = 0.7


class FasterRCNN(Detector):
    """`proposals` boxes an image reach the second stage, which trains on `regions` of them and is `hidden` wide.

    `box_beta` is where the box losses turn from quadratic to linear. At 0 they are L1. An object's best anchor is
    positive if their IoU reaches `rescue_iou`.
    """

    class_layers: tuple[str, ...] = ("stage.predictor.",)
    fixed_shapes = False

    def __init__(
        self,
        *parts: Any,
        anchor_side: float = 8.0,
        proposals: int = 1000,
        regions: int = 512,
        hidden: int = 1024,
        box_beta: float = 0.0,
        rescue_iou: float = 0.3,
        **shared: Any,
    ) -> None:
        super().__init__(*parts, **shared)
        self.anchors = Anchors([require_number(anchor_side, "detector.anchor_side", 0.1)])
        self.proposals = require_count(proposals, "detector.proposals")
        self.regions = require_count(regions, "detector.regions", 4)
        self.box_beta = require_number(box_beta, "detector.box_beta")
        self.rescue_iou = require_number(rescue_iou, "detector.rescue_iou", 0, 1)
        self.stage = RoIStage(
            self.head.width, require_count(hidden, "detector.hidden"), self.classes, (0.1, 0.1, 0.2, 0.2)
        )

    @staticmethod
    def branches(classes: int) -> list[Branch]:
        """One tower, whose outputs are each anchor's objectness and then each anchor's four offsets."""
        return [Branch("rpn", 5 * _ANCHORS, inactive=(-5.0,) * _ANCHORS + (0.0,) * 4 * _ANCHORS)]

    def _pool(self, levels: Sequence[Tensor], boxes: Tensor, images: Tensor) -> Tensor:
        count = sum(stride <= SIZE_MULTIPLE for stride in self.strides)
        return pool(levels[:count], self.strides[:count], boxes, images)

    @torch.no_grad()
    def propose(self, output: HeadOutput, layout: Layout, sizes: Tensor) -> list[Tensor]:
        """Each image's best boxes, after NMS within each level."""
        raw = output.outputs[0].float()
        logits, offsets = computed_only(raw[..., :_ANCHORS], output.masks), raw[..., _ANCHORS:].reshape(len(raw), -1, 4)
        each_level, start, picks = self.proposals * (2 if self.training else 1), 0, []
        for level in logits.flatten(1).split([area * _ANCHORS for area in layout.areas], 1):
            picks.append(level.topk(min(each_level, level.shape[1])).indices + start)
            start += level.shape[1]
        scores, order = logits.flatten(1).gather(1, torch.cat(picks, 1)).sort(descending=True)
        index = torch.cat(picks, 1).gather(1, order)
        boxes = from_offsets(
            offsets.take_along_dim(index[..., None], 1), self.anchors(layout, self.stride_table, index)
        )
        candidates = as_candidates(boxes, scores.sigmoid(), layout.cells[index // _ANCHORS, 2], sizes)
        return [rows[rows[:, 4] > 0, :4] for rows in suppress(candidates, 0.0, _RPN_NMS_IOU, self.proposals)]

    def decode(self, output: HeadOutput, levels: Sequence[Tensor], sizes: Tensor) -> Tensor:
        proposals = self.propose(output, Layout.of(levels), sizes)
        counts = [len(boxes) for boxes in proposals]
        images = torch.repeat_interleave(torch.tensor(counts)).to(sizes.device)
        scores, boxes = self.second_stage(levels, torch.cat(proposals), images)
        scores, boxes = (
            torch.nn.utils.rnn.pad_sequence(list(x.split(counts)), True).flatten(1, 2) for x in (scores, boxes)
        )
        best, index = scores.topk(min(self.candidates, scores.shape[1]))
        return as_candidates(boxes.take_along_dim(index[..., None], 1), best, index % self.classes, sizes)

    def second_stage(self, levels: Sequence[Tensor], proposals: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        """`[n, classes]` scores and `[n, classes, 4]` boxes."""
        logits, offsets = self.stage(self._pool(levels, proposals, images))
        return logits.softmax(1)[:, 1:], self.stage.boxes(offsets[:, 1:], proposals[:, None])

    def losses(self, images: Tensor, targets: Targets) -> Losses:
        levels = self.pyramid(images)
        layout = Layout.of(levels)
        anchors = self.anchors(layout, self.stride_table)
        matches = match_batch(targets, layout.batch, anchors, low=0.3, high=0.7, rescue=self.rescue_iou)
        ignored = self.ignored_positions(targets, layout).repeat_interleave(_ANCHORS, 1)
        sampled = torch.zeros_like(ignored)
        for chosen, own in zip(sampled, matches.masked_fill(ignored & (matches < 0), UNDECIDED), strict=True):
            chosen[sample(own, _RPN_SAMPLES, 0.5)] = True
        positive = sampled & (matches >= 0)
        output = self.head(levels, positive.unflatten(1, (-1, _ANCHORS)).float().mean(2))

        raw, count = output.outputs[0].float(), sampled.sum().clamp(min=1)
        logits, offsets = (
            raw[..., :_ANCHORS].flatten(1)[sampled],
            raw[..., _ANCHORS:].reshape(len(raw), -1, 4)[positive],
        )
        wanted = to_offsets(targets.boxes[matches[positive]], anchors[positive.nonzero()[:, 1]])
        terms = {
            "rpn_class": F.binary_cross_entropy_with_logits(logits, positive[sampled].float(), reduction="sum") / count,
            "rpn_box": F.smooth_l1_loss(offsets, wanted, beta=self.box_beta, reduction="sum") / count,
        }
        sizes = torch.tensor([images.shape[:1:-1]] * len(images), dtype=torch.float32, device=images.device)
        return Losses.of(
            terms | self.stage_losses(levels, self.propose(output, layout, sizes), targets), output, layout
        )

    def stage_losses(self, levels: Sequence[Tensor], proposals: list[Tensor], targets: Targets) -> dict[str, Tensor]:
        """The terms of everything after the proposals."""
        regions = choose_regions(proposals, targets, 0.5, self.regions)
        outputs = self.stage(self._pool(levels, regions.boxes, regions.images))
        return dict(
            zip(("roi_class", "roi_box"), self.stage.losses(*outputs, regions, targets, self.box_beta), strict=True)
        )
