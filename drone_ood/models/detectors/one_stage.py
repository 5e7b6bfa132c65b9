"""Detectors whose head predicts classes and boxes directly."""

from collections.abc import Sequence

import torch
from torch import Tensor

from drone_ood.models.assigners.base import UNDECIDED
from drone_ood.models.detectors.base import ClassifierOutput, Detector, TrainOutput, as_candidates, computed_only
from drone_ood.models.heads.base import HeadOutput
from drone_ood.sparse.dense import tap_matrix
from drone_ood.sparse.layout import Layout
from drone_ood.structures import Targets


class OneStage(Detector):
    """The first branch holds class logits and the second raw boxes, each for every anchor of a position."""

    def boxes(self, raw: Tensor, priors: Tensor, layout: Layout) -> Tensor:
        """`[..., 4]` boxes in pixels, for raw outputs at `[...]` priors of one image, counted position by position."""
        raise NotImplementedError

    def by_prior(self, output: HeadOutput) -> list[Tensor]:
        """Each branch as `[batch, priors, outputs]`."""
        return [x.unflatten(2, (self.anchors.count, -1)).flatten(1, 2) for x in output.outputs]

    def forward_train(self, images: Tensor, targets: Targets) -> TrainOutput:
        output = super().forward_train(images, targets)
        logits, raw = (x.detach() for x in output.head.outputs[:2])

        def predict(image: Tensor, position: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
            boxes = self.boxes(raw[image, position].float(), position, output.priors.layout).detach()
            return logits[image, position, label].float().sigmoid(), boxes

        if self.anchors.count > 1 or not (refined := self.assigner.refine(targets, output.priors, predict)):
            return output
        matched, quality = refined
        return output._replace(
            matched_gt_idx=matched.masked_fill(output.ignored & (matched < 0), UNDECIDED), quality=quality
        )

    def classifier_weights(self) -> list[str]:
        return ["head.towers.0.predictor.weight"]

    def _computed_positives(self, output: TrainOutput) -> Tensor:
        computed = True if output.head.masks is None else output.priors.per_prior(output.head.masks[0])
        return ((output.matched_gt_idx >= 0) & computed).nonzero().T

    def classifiers(self, output: TrainOutput) -> list[ClassifierOutput]:
        assert output.head.patches is not None
        image, prior = self._computed_positives(output)
        features = output.head.patches(output.priors.layout.rows_of(image, prior // self.anchors.count))
        rows = prior[:, None] % self.anchors.count * self.num_classes + torch.arange(self.num_classes).to(prior)
        logits, labels = self.by_prior(output.head)[0][image, prior], output.targets.labels
        weight, gt_idx = tap_matrix(self.head.tower(0).predictor.weight), output.matched_gt_idx[image, prior]
        return [ClassifierOutput(features, weight, rows, logits.float(), labels[gt_idx], image, False)]

    def with_logits(self, output: TrainOutput, logits: Sequence[Tensor]) -> TrainOutput:
        first, *others = output.head.outputs
        changed = self.by_prior(output.head)[0].index_put(tuple(self._computed_positives(output)), logits[0].to(first))
        return output._replace(head=output.head._replace(outputs=[changed.view_as(first), *others]))

    def with_scaled_logits(self, output: TrainOutput, scales: Tensor) -> TrainOutput:
        first, *others = output.head.outputs
        factors = scales[:, None] if output.head.masks is None else scales[:, None].where(output.head.masks[0], 1)
        return output._replace(head=output.head._replace(outputs=[first * factors[..., None], *others]))

    def score_logits(self, output: HeadOutput) -> Tensor:
        """`[batch, positions, outputs]`: the logit of each prior's score for each class."""
        return output.outputs[0]

    def decode(self, output: HeadOutput, levels: Sequence[Tensor], sizes: Tensor) -> Tensor:
        logits = computed_only(self.score_logits(output), output.masks).flatten(1)
        best, index = logits.topk(torch.sym_min(self.candidates, logits.shape[1]))
        return self.decode_at(best, index, output, levels, sizes)

    def decode_at(
        self, best: Tensor, index: Tensor, output: HeadOutput, levels: Sequence[Tensor], sizes: Tensor
    ) -> Tensor:
        """Candidates for `[batch, n]` indices of prior and class pairs, whose logits are `best`."""
        raw = self.by_prior(output)[1]
        priors = index // self.num_classes
        chosen = raw.gather(1, priors[..., None].expand(-1, -1, raw.shape[2])).float()
        boxes = self.boxes(chosen, priors, Layout.of(levels))
        return as_candidates(boxes, best.float().sigmoid(), index % self.num_classes, sizes)
