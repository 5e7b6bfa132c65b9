"""Faster R-CNN: Ren et al., NeurIPS 2015. The head is the tower of its region proposal network."""

from collections.abc import Sequence
from typing import Annotated, Any, cast

import torch
import torch.nn.functional as F
from msgspec import Meta
from torch import Tensor, nn

from drone_ood.models.assigners.base import UNDECIDED
from drone_ood.models.detectors.anchors import Anchors, AnchorSide, decode_deltas, encode_deltas
from drone_ood.models.detectors.base import (
    ClassifierOutput,
    Detector,
    TrainOutput,
    as_candidates,
    clip_boxes,
    computed_only,
)
from drone_ood.models.detectors.nms import suppress
from drone_ood.models.detectors.roi import RoIStage, StageConfig, StageOutput, choose_regions, pool, sample
from drone_ood.models.heads.base import Branch, HeadOutput
from drone_ood.settings import Cap, NonNegative
from drone_ood.sparse.layout import Layout
from drone_ood.structures import SIZE_MULTIPLE, Targets

_ANCHORS = 3
_RPN_SAMPLES = 256
_RPN_NMS_IOU = 0.7


class FasterRCNN(Detector):
    """`proposals` boxes an image reach the second stage, which trains on `regions` of them and is `hidden` wide.

    `box_beta` is where the box losses turn from quadratic to linear. At 0 they are L1.
    """

    stage_configs: tuple[StageConfig, ...] = (StageConfig(0.5, (0.1, 0.2)),)
    fixed_shapes = False

    def __init__(
        self,
        *parts: Any,
        anchor_side: AnchorSide = 8.0,
        proposals: Cap = 1000,
        regions: Annotated[int, Meta(ge=4)] = 512,
        hidden: Annotated[int, Meta(ge=1, le=8192)] = 1024,
        box_beta: NonNegative = 0.0,
        **shared: Any,
    ) -> None:
        super().__init__(*parts, **shared)
        self.anchors = Anchors([anchor_side])
        self.proposals, self.regions, self.box_beta = proposals, regions, box_beta
        self.stages = nn.ModuleList(
            RoIStage(self.head.width, hidden, self.num_classes, config) for config in self.stage_configs
        )
        layers = ("classifier", "regressor") if self.stage_configs[0].per_class else ("classifier",)
        self.class_layers = tuple(f"stages.{at}.{layer}." for at in range(len(self.stages)) for layer in layers)

    @property
    def _stages(self) -> list[RoIStage]:
        return cast("list[RoIStage]", self.stages)

    def class_rows(self, weight: Tensor) -> Tensor:
        return weight.unflatten(0, (self.num_classes + 1, -1))[1:]

    def classifier_weights(self) -> list[str]:
        return [f"stages.{at}.classifier.weight" for at in range(len(self.stages))]

    @staticmethod
    def branches(num_classes: int) -> list[Branch]:
        """One tower, whose outputs are each anchor's objectness and then each anchor's four deltas."""
        return [Branch("rpn", 5 * _ANCHORS, inactive=(-5.0,) * _ANCHORS + (0.0,) * 4 * _ANCHORS)]

    def _pool(self, levels: Sequence[Tensor], boxes: Tensor, batch_idx: Tensor) -> Tensor:
        count = sum(stride <= SIZE_MULTIPLE for stride in self.strides)
        return pool(levels[:count], self.strides[:count], boxes, batch_idx)

    @torch.no_grad()
    def propose(self, output: HeadOutput, layout: Layout, sizes: Tensor) -> list[Tensor]:
        """Each image's best boxes, after NMS within each level."""
        raw = output.outputs[0].float()
        logits, deltas = computed_only(raw[..., :_ANCHORS], output.masks), raw[..., _ANCHORS:].reshape(len(raw), -1, 4)
        each_level, start, picks = self.proposals * (2 if self.training else 1), 0, []
        for level in logits.flatten(1).split([area * _ANCHORS for area in layout.areas], 1):
            picks.append(level.topk(min(each_level, level.shape[1])).indices + start)
            start += level.shape[1]
        scores, order = logits.flatten(1).gather(1, torch.cat(picks, 1)).sort(descending=True)
        index = torch.cat(picks, 1).gather(1, order)
        boxes = decode_deltas(
            deltas.take_along_dim(index[..., None], 1), self.anchors(layout, self.stride_table, index)
        )
        candidates = as_candidates(boxes, scores.sigmoid(), layout.cells[index // _ANCHORS, 2], sizes)
        return [rows[rows[:, 4] > 0, :4] for rows in suppress(candidates, 0.0, _RPN_NMS_IOU, self.proposals)]

    def decode(self, output: HeadOutput, levels: Sequence[Tensor], sizes: Tensor) -> Tensor:
        proposals = self.propose(output, Layout.of(levels), sizes)
        counts = [len(boxes) for boxes in proposals]
        batch_idx = torch.repeat_interleave(torch.tensor(counts)).to(sizes.device)
        scores, boxes = self._second_stages(levels, torch.cat(proposals), batch_idx, sizes)
        scores, boxes = (
            torch.nn.utils.rnn.pad_sequence(list(x.split(counts)), True).flatten(1, 2) for x in (scores, boxes)
        )
        best, index = scores.topk(min(self.candidates, scores.shape[1]))
        return as_candidates(boxes.take_along_dim(index[..., None], 1), best, index % self.num_classes, sizes)

    def _second_stages(
        self, levels: Sequence[Tensor], boxes: Tensor, batch_idx: Tensor, sizes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`[n, classes]` scores and `[n, classes, 4]` boxes."""
        all_logits = []
        for stage in self._stages:
            _, logits, deltas = stage(self._pool(levels, boxes, batch_idx))
            refined = stage.boxes(deltas[:, 1:], boxes[:, None])
            boxes = clip_boxes(refined[:, 0], sizes[batch_idx])
            all_logits.append(logits)
        return torch.stack(all_logits).mean(0).softmax(1)[:, 1:], refined

    def subsample(self, matched_gt_idx: Tensor) -> Tensor:
        sampled = torch.full_like(matched_gt_idx, UNDECIDED)
        for kept, own in zip(sampled, matched_gt_idx, strict=True):
            picks = sample(own, _RPN_SAMPLES, 0.5)
            kept[picks] = own[picks]
        return sampled

    def forward_train(self, images: Tensor, targets: Targets) -> TrainOutput:
        output, stages = super().forward_train(images, targets), []
        sizes = torch.tensor([images.shape[:1:-1]] * len(images), dtype=torch.float32, device=images.device)
        proposals = self.propose(output.head, output.priors.layout, sizes)
        for stage in self._stages:
            regions = choose_regions(proposals, targets, stage.config.pos_iou, self.regions)
            stages.append(StageOutput(regions, *stage(self._pool(output.features, regions.boxes, regions.batch_idx))))
            if len(stages) < len(self.stages):
                refined = stage.boxes(stages[-1].deltas[:, 0].detach(), regions.boxes)
                refined = clip_boxes(refined, sizes[regions.batch_idx])
                usable = regions.proposed & (refined[:, 2:] > refined[:, :2]).all(1)
                proposals = [refined[usable & (regions.batch_idx == image)] for image in range(len(images))]
        return output._replace(stages=stages)

    def losses(self, output: TrainOutput) -> dict[str, Tensor]:
        matched, raw = output.matched_gt_idx, output.head.outputs[0].float()
        sampled, positive = matched != UNDECIDED, matched >= 0
        logits, deltas = raw[..., :_ANCHORS].flatten(1), raw[..., _ANCHORS:].reshape(len(raw), -1, 4)
        gt_deltas = encode_deltas(
            output.targets.boxes[matched[positive]], output.priors.boxes(positive.nonzero()[:, 1])
        )
        sums = {
            "rpn_class": F.binary_cross_entropy_with_logits(
                logits[sampled], positive[sampled].float(), reduction="sum"
            ),
            "rpn_box": F.smooth_l1_loss(deltas[positive], gt_deltas, beta=self.box_beta, reduction="sum"),
        }
        terms = {name: total / sampled.sum().clamp(min=1) for name, total in sums.items()}
        for at, (stage, own) in enumerate(zip(self._stages, output.stages, strict=True), 1):
            name = f"roi{at}" if len(self.stages) > 1 else "roi"
            both = stage.losses(own.logits, own.deltas, own.regions, output.targets, self.box_beta)
            terms[f"{name}_class"], terms[f"{name}_box"] = stage.config.loss_weight * both
        return terms

    def for_images(self, output: TrainOutput, chosen: Tensor) -> TrainOutput:
        stages = []
        for regions, *results in output.stages:
            own = chosen[regions.batch_idx]
            stages.append(StageOutput(regions._make(x[own] for x in regions), *(x[own] for x in results)))
        return super().for_images(output, chosen)._replace(stages=stages)

    def classifiers(self, output: TrainOutput) -> list[ClassifierOutput]:
        found = []
        for stage, (regions, features, logits, _) in zip(self._stages, output.stages, strict=True):
            rows = torch.arange(logits.shape[1], device=logits.device).expand_as(logits)
            about = regions.labels(output.targets), regions.batch_idx, True, stage.config.loss_weight
            found.append(ClassifierOutput(features, stage.classifier.weight, rows, logits, *about))
        return found

    def with_logits(self, output: TrainOutput, logits: Sequence[Tensor]) -> TrainOutput:
        return output._replace(stages=[own._replace(logits=x) for own, x in zip(output.stages, logits, strict=True)])
