"""Ways to train so that a detector holds up in domains that it has not seen."""

from drone_ood.ood.base import ERM
from drone_ood.ood.baselines import IRM, RSC, VREx
from drone_ood.ood.feat_orth import FeatOrth

METHODS: dict[str, type[ERM]] = {"erm": ERM, "feat_orth": FeatOrth, "irm": IRM, "vrex": VREx, "rsc": RSC}
