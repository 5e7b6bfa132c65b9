"""A one-stage detector as `torch.export` can follow it, for any input size and without branching on a mask."""

from torch import Tensor, nn

from drone_ood.models.detectors.base import Detector
from drone_ood.models.heads.masks import mask_policies


class TracedDetector(nn.Module):
    """From one padded image to its candidates for NMS.

    With a `budget`, each branch computes that many positions at most, the likeliest first, so every shape is fixed.
    """

    def __init__(self, model: Detector, budget: int | None) -> None:
        super().__init__()
        self.model = model
        for policy in mask_policies(model):
            policy.budget = budget

    def forward(self, images: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`[1, candidates, 6]` rows, the active ratio, and how many wanted positions the budget left out."""
        levels = self.model.pyramid(images.float())
        output = self.model.head(levels)
        active = sizes.new_ones(()) if output.masks is None else output.masks.float().mean()
        overflow = sizes.new_zeros(()) if output.overflow is None else output.overflow
        return self.model.decode(output, levels, sizes), active, overflow.long()
