"""Detectors whose head predicts classes and boxes directly."""

from collections.abc import Sequence

from torch import Tensor

from drone_ood.models.detectors.base import Detector, as_candidates, computed_only
from drone_ood.models.heads.base import HeadOutput
from drone_ood.sparse.layout import Layout


class OneStage(Detector):
    """The first branch holds class logits and the second raw boxes, each for `priors_per_position` priors."""

    priors_per_position = 1

    def boxes(self, raw: Tensor, priors: Tensor, layout: Layout) -> Tensor:
        """`[..., 4]` boxes in pixels, for raw outputs at `[...]` priors of one image, counted position by position."""
        raise NotImplementedError

    def by_prior(self, output: HeadOutput) -> list[Tensor]:
        """Each branch as `[batch, priors, outputs]`."""
        return [x.reshape(len(x), x.shape[1] * self.priors_per_position, -1) for x in output.outputs]

    def decode(self, output: HeadOutput, levels: Sequence[Tensor], sizes: Tensor) -> Tensor:
        logits, raw = computed_only(output.outputs[0], output.masks).flatten(1), self.by_prior(output)[1]
        best, index = logits.topk(min(self.candidates, logits.shape[1]))
        priors = index // self.classes
        chosen = raw.gather(1, priors[..., None].expand(-1, -1, raw.shape[2])).float()
        boxes = self.boxes(chosen, priors, Layout.of(levels))
        return as_candidates(boxes, best.float().sigmoid(), index % self.classes, sizes)
