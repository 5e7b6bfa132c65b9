"""The super-net and a genotype's network as backbones and as heads.

The backbones need timm, which is loaded only when one is built.
"""

from torch import nn

from drone_ood.models.backbones.features import BACKBONES
from drone_ood.models.build import HEADS
from drone_ood.nas.genotype import Genotype, Space
from drone_ood.nas.towers import FoundHead, SuperHead


def _supernet(cells: Space) -> nn.Module:
    from drone_ood.nas.networks import SuperNet

    return SuperNet(cells)


def _subnet(cells: Genotype) -> nn.Module:
    from drone_ood.nas.networks import SubNet

    return SubNet(cells)


BACKBONES.update(supernet=_supernet, genotype=_subnet)
HEADS.update(supernet=SuperHead, genotype=FoundHead)
