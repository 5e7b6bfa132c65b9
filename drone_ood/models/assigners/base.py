"""The interface between a detector and its assigner."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from drone_ood.models.detectors.anchors import Anchors
from drone_ood.sparse.layout import Layout
from drone_ood.structures import Targets

BACKGROUND, UNDECIDED = -1, -2
"""The `matched_gt_idx` of a negative prior, and of one that is left out of the loss."""


Predict = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""From broadcasting images, positions and labels to the head's scores and boxes there."""


class Priors(NamedTuple):
    """A detector's priors: `anchors.count` priors at each position of `layout`."""

    layout: Layout
    strides: Tensor
    """`[levels]`."""
    anchors: Anchors

    def boxes(self, indices: Tensor | None = None) -> Tensor:
        """`[..., 4]` anchors of one image at `indices`, counted position by position. All of them by default."""
        return self.anchors(self.layout, self.strides, indices)

    def per_prior(self, values: Tensor) -> Tensor:
        """Repeat `[batch, positions]` values for each prior of a position."""
        return values.repeat_interleave(self.anchors.count, 1)


class Assigner:
    """Any assigner works with any detector."""

    def __call__(self, targets: Targets, priors: Priors) -> Tensor:
        """`[batch, priors]` `matched_gt_idx`: an index into `targets.boxes`, `BACKGROUND` or `UNDECIDED`."""
        raise NotImplementedError

    def refine(self, targets: Targets, priors: Priors, predict: Predict) -> tuple[Tensor, Tensor] | None:
        """After the head has run, a new `matched_gt_idx` within the first one's positives, and each one's target score.

        Only one-stage detectors with one prior a position ask for it.
        """
        return None
