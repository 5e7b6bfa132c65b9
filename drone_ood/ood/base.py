"""The interface that the methods share."""

from typing import NamedTuple

from torch import Tensor, nn

from drone_ood.models.detectors.base import Detector, TrainOutput
from drone_ood.structures import Batch


class Step(NamedTuple):
    """A method's losses for one batch."""

    losses: dict[str, Tensor]
    """Weighted terms, whose sum is the loss."""
    output: TrainOutput
    logged: dict[str, Tensor] = {}  # noqa: RUF012
    """Values to log that are not part of the loss."""

    @staticmethod
    def of(model: Detector, output: TrainOutput, **penalties: Tensor) -> "Step":
        """The detector's losses and the head's, and then any `penalties`."""
        return Step(model.losses(output) | output.head.losses | penalties, output)


class ERM(nn.Module):
    """Empirical risk minimisation: the detector's own loss. The other methods add to it.

    A method owns the weights that only training needs.
    """

    compares_domains = False
    """Whether it needs at least two domains in the training data."""
    splits_batches = False
    """Whether the number of its losses in a step can differ between ranks."""
    needs_search = False
    """Whether its own weights must come from the search that found the genotype."""
    own_rate: float | None = None
    """The rate of an Adam of its own. Otherwise its weights learn with the detector's."""

    def __init__(self, model: Detector, num_domains: int) -> None:
        super().__init__()
        self.num_domains, self.progress = num_domains, 0.0
        """Training keeps `progress` at the fraction of the run that is done."""

    def forward(self, model: Detector, batch: Batch, step: int) -> Step:
        return Step.of(model, model.forward_train(batch.images, batch.targets))

    def restarts_optimizer(self, step: int) -> bool:
        """Whether the loss changes so much at this step that the optimizer should forget its moments."""
        return False

    def finalize(self, model: Detector) -> None:
        """Make `model` alone behave as it did under this method. Called before it is scored or saved."""
