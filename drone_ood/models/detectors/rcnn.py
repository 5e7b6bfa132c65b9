"""Faster R-CNN: Ren et al., NeurIPS 2015. The head is the tower of its region proposal network."""

from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drone_ood.errors import require_count, require_number
from drone_ood.models.detectors.anchors import UNDECIDED, Anchors, from_offsets, match_batch, to_offsets
from drone_ood.models.detectors.base import Detector, Losses, as_candidates, computed_only
from drone_ood.models.detectors.classified import Classified, Observer
from drone_ood.models.detectors.nms import suppress
from drone_ood.models.detectors.roi import RoIStage, StageRecipe, choose_regions, pool, sample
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

    recipes: tuple[StageRecipe, ...] = (StageRecipe(0.5, (0.1, 0.2)),)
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
        sizes = self.head.width, require_count(hidden, "detector.hidden"), self.classes
        self.stages = nn.ModuleList(RoIStage(*sizes, recipe) for recipe in self.recipes)
        layers = ("classifier", "regressor") if self.recipes[0].per_class else ("classifier",)
        self.class_layers = tuple(f"stages.{at}.{layer}." for at in range(len(self.stages)) for layer in layers)

    def classifier_weights(self) -> list[str]:
        return [f"stages.{at}.classifier.weight" for at in range(len(self.stages))]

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
        scores, boxes = self._second_stages(levels, torch.cat(proposals), images, sizes)
        scores, boxes = (
            torch.nn.utils.rnn.pad_sequence(list(x.split(counts)), True).flatten(1, 2) for x in (scores, boxes)
        )
        best, index = scores.topk(min(self.candidates, scores.shape[1]))
        return as_candidates(boxes.take_along_dim(index[..., None], 1), best, index % self.classes, sizes)

    def _second_stages(
        self, levels: Sequence[Tensor], boxes: Tensor, images: Tensor, sizes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`[n, classes]` scores and `[n, classes, 4]` boxes."""
        all_logits = []
        for stage in cast("list[RoIStage]", self.stages):
            _, logits, offsets = stage(self._pool(levels, boxes, images))
            refined = stage.boxes(offsets[:, 1:], boxes[:, None])
            boxes = _clipped(refined[:, 0], sizes[images])
            all_logits.append(logits)
        return torch.stack(all_logits).mean(0).softmax(1)[:, 1:], refined

    def losses(self, images: Tensor, targets: Targets, observer: Observer | None = None) -> Losses:
        levels = self.pyramid(images)
        layout = Layout.of(levels)
        anchors = self.anchors(layout, self.stride_table)
        matches = match_batch(targets, layout.batch, anchors, low=0.3, high=0.7, rescue=self.rescue_iou)
        ignored = self.ignored_positions(targets, layout).repeat_interleave(_ANCHORS, 1)
        sampled = torch.zeros_like(ignored)
        for chosen, own in zip(sampled, matches.masked_fill(ignored & (matches < 0), UNDECIDED), strict=True):
            chosen[sample(own, _RPN_SAMPLES, 0.5)] = True
        positive = sampled & (matches >= 0)
        unknown = (ignored | (matches >= 0)).unflatten(1, (-1, _ANCHORS)).any(2)  # matches left unsampled are not empty
        output = self.head(levels, positive.unflatten(1, (-1, _ANCHORS)).float().mean(2), unknown)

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
        terms |= self._stage_losses(levels, self.propose(output, layout, sizes), targets, sizes, observer)
        return Losses.of(terms, output, layout)

    def _stage_losses(
        self,
        levels: Sequence[Tensor],
        proposals: list[Tensor],
        targets: Targets,
        sizes: Tensor,
        observer: Observer | None,
    ) -> dict[str, Tensor]:
        terms = {}
        for at, stage in enumerate(cast("list[RoIStage]", self.stages), 1):
            regions, importance = (
                choose_regions(proposals, targets, stage.recipe.iou, self.regions),
                stage.recipe.importance,
            )
            features, logits, offsets = stage(self._pool(levels, regions.boxes, regions.images))
            if observer:
                rows = torch.arange(logits.shape[1], device=logits.device).expand_as(logits)
                about = regions.labels(targets), regions.images, True, importance
                logits = observer(Classified(features, stage.classifier.weight, rows, logits, *about))
            name = f"roi{at}" if len(self.stages) > 1 else "roi"
            both = importance * stage.losses(logits, offsets, regions, targets, self.box_beta)
            terms[f"{name}_class"], terms[f"{name}_box"] = both
            if at < len(self.stages):
                refined = _clipped(stage.boxes(offsets[:, 0].detach(), regions.boxes), sizes[regions.images])
                usable = regions.proposed & (refined[:, 2:] > refined[:, :2]).all(1)
                proposals = [refined[usable & (regions.images == image)] for image in range(len(proposals))]
        return terms


def _clipped(boxes: Tensor, sizes: Tensor) -> Tensor:
    return torch.minimum(boxes.clamp(min=0), sizes.repeat(1, 2))
