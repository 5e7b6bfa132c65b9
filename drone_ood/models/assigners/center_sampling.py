"""FCOS's assignment, in which each level takes the boxes of one range of sizes."""

import torch
from torch import Tensor

from drone_ood.models.assigners.base import Assigner, Priors
from drone_ood.models.assigners.center_region import assign_smallest
from drone_ood.settings import NonNegative
from drone_ood.structures import Targets

_REACH = 4, 8
"""The range of a position's distance to its box's furthest side, in strides. The first and last levels are open."""


class CenterSampling(Assigner):
    """A position learns the smallest box of its level's range that holds it within `radius` strides of its centre."""

    def __init__(self, radius: NonNegative = 1.5) -> None:
        self.radius = radius

    def __call__(self, targets: Targets, priors: Priors) -> Tensor:
        level = priors.layout.cells[:, 2]

        def claims(low: Tensor, high: Tensor) -> Tensor:
            reach = torch.maximum(-low, high).amax(-1)
            fits = ((reach > _REACH[0]) | (level == 0)) & ((reach <= _REACH[1]) | (level == len(priors.strides) - 1))
            return fits & ((low + high).abs() / 2 < self.radius).all(-1)

        return assign_smallest(targets, priors, claims)
