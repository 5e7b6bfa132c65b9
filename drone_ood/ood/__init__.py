"""Ways to train so that a detector holds up in domains that it has not seen."""

from collections.abc import Callable

from torch import nn

from drone_ood.ood.base import ERM
from drone_ood.ood.baselines import IRM, RSC, VREx
from drone_ood.ood.feat_orth import FeatOrth
from drone_ood.ood.novel_domain import NovelDomain

METHODS: dict[str, type[ERM]] = {
    "erm": ERM,
    "feat_orth": FeatOrth,
    "irm": IRM,
    "vrex": VREx,
    "rsc": RSC,
    "novel_domain": NovelDomain,
}

LOSSES: dict[str, Callable[..., nn.Module]] = {}
"""Extra losses from plug-ins. Each is built on the detector, and turns a `TrainOutput` into named terms."""
