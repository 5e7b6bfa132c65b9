"""The interface that the methods share."""

from typing import NamedTuple

from torch import Tensor, nn

from drone_ood.models.detectors.base import Detector, Losses
from drone_ood.structures import Batch


class Step(NamedTuple):
    """What a method makes of one batch."""

    losses: Losses
    watched: dict[str, Tensor]
    """Values to log that are not part of the loss."""


class ERM(nn.Module):
    """Empirical risk minimisation: the detector's own loss. The other methods add to it.

    A method owns weights that only training needs, and is told how many `domains` the batches count.
    """

    compares_domains = False
    """Whether it needs at least two domains in the training data."""

    def __init__(self, model: Detector, domains: int) -> None:
        super().__init__()
        self.domains = domains

    def forward(self, model: Detector, batch: Batch, step: int) -> Step:
        return Step(model.losses(batch.images, batch.targets), {})

    def settle(self, model: Detector) -> None:
        """Make `model` alone behave as it did under this method. Called before it is scored or saved."""
