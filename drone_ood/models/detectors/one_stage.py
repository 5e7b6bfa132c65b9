"""Detectors whose head predicts classes and boxes directly."""

from collections.abc import Sequence

import torch
from torch import Tensor

from drone_ood.models.detectors.base import Detector, as_candidates, computed_only
from drone_ood.models.detectors.classified import Classified, Observer
from drone_ood.models.heads.base import HeadOutput
from drone_ood.sparse.dense import tap_matrix
from drone_ood.sparse.layout import Layout
from drone_ood.structures import Targets


class OneStage(Detector):
    """The first branch holds class logits and the second raw boxes, each for `priors_per_position` priors."""

    priors_per_position = 1

    def boxes(self, raw: Tensor, priors: Tensor, layout: Layout) -> Tensor:
        """`[..., 4]` boxes in pixels, for raw outputs at `[...]` priors of one image, counted position by position."""
        raise NotImplementedError

    def by_prior(self, output: HeadOutput) -> list[Tensor]:
        """Each branch as `[batch, priors, outputs]`."""
        return [x.unflatten(2, (self.priors_per_position, -1)).flatten(1, 2) for x in output.outputs]

    def classifier_weights(self) -> list[str]:
        return ["head.towers.0.predictor.weight"]

    def observed(
        self, observer: Observer | None, output: HeadOutput, layout: Layout, assigned: Tensor, targets: Targets
    ) -> HeadOutput:
        """Show `observer` the computed priors that `[batch, priors]` assigns a box to, and use its logits there."""
        if observer is None:
            return output
        assert output.patches is not None
        computed = True if output.masks is None else output.masks[0].repeat_interleave(self.priors_per_position, 1)
        image, prior = ((assigned >= 0) & computed).nonzero().T
        features, logits = (
            output.patches(layout.rows_of(image, prior // self.priors_per_position)),
            self.by_prior(output)[0],
        )
        rows = prior[:, None] % self.priors_per_position * self.classes + torch.arange(
            self.classes, device=prior.device
        )
        weight, labels = tap_matrix(self.head.tower(0).predictor.weight), targets.labels[assigned[image, prior]]
        changed = observer(Classified(features, weight, rows, logits[image, prior].float(), labels, image, False))
        logits = logits.index_put((image, prior), changed.to(logits.dtype)).view_as(output.outputs[0])
        return output._replace(outputs=[logits, *output.outputs[1:]])

    def decode(self, output: HeadOutput, levels: Sequence[Tensor], sizes: Tensor) -> Tensor:
        logits, raw = computed_only(output.outputs[0], output.masks).flatten(1), self.by_prior(output)[1]
        best, index = logits.topk(torch.sym_min(self.candidates, logits.shape[1]))
        priors = index // self.classes
        chosen = raw.gather(1, priors[..., None].expand(-1, -1, raw.shape[2])).float()
        boxes = self.boxes(chosen, priors, Layout.of(levels))
        return as_candidates(boxes, best.float().sigmoid(), index % self.classes, sizes)
