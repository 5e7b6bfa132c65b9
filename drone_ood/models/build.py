"""Building a model from its config.

A config names its parts, and names are looked up in the tables here, so a checkpoint cannot make us import anything.
"""

from collections.abc import Callable

import torch
from torch import nn

from drone_ood.errors import InputError
from drone_ood.models.assigners.atss import ATSS
from drone_ood.models.assigners.base import Assigner
from drone_ood.models.assigners.center_region import CenterRegion
from drone_ood.models.assigners.center_sampling import CenterSampling
from drone_ood.models.assigners.max_iou import MaxIoU
from drone_ood.models.assigners.tal import TaskAligned
from drone_ood.models.backbones.features import Backbone
from drone_ood.models.detectors.base import Detector
from drone_ood.models.detectors.cascade import CascadeRCNN
from drone_ood.models.detectors.fcos import FCOS
from drone_ood.models.detectors.fsaf import FSAF
from drone_ood.models.detectors.gfl import GFL
from drone_ood.models.detectors.rcnn import FasterRCNN
from drone_ood.models.detectors.retinanet import RetinaNet
from drone_ood.models.heads.base import Head
from drone_ood.models.heads.ceasc import CEASCHead
from drone_ood.models.heads.dense import DenseHead
from drone_ood.models.heads.masks import FixedRatio, GlobalAMM, GuidedMask, LayerwiseAMM, MaskPolicy, MaskTarget
from drone_ood.models.heads.querydet import QueryDetHead
from drone_ood.models.necks.fpn import FPN, SparseOutputFPN
from drone_ood.models.necks.nas_fpn import NASFPN
from drone_ood.models.necks.residual_fpn import ResidualFPN
from drone_ood.settings import ModelConfig
from drone_ood.structures import SIZE_MULTIPLE

DETECTORS: dict[str, type[Detector]] = {
    "gfl": GFL,
    "retinanet": RetinaNet,
    "fsaf": FSAF,
    "fcos": FCOS,
    "faster_rcnn": FasterRCNN,
    "cascade_rcnn": CascadeRCNN,
}
HEADS: dict[str, Callable[..., Head]] = {"dense": DenseHead, "ceasc": CEASCHead, "querydet": QueryDetHead}
MASKS: dict[str, Callable[..., MaskPolicy | MaskTarget]] = {
    "amm": LayerwiseAMM,
    "amm_global": GlobalAMM,
    "fixed": FixedRatio,
    "guided": GuidedMask,
}
NECKS: dict[str, Callable[..., nn.Module]] = {
    "fpn": FPN,
    "sparse_p2": SparseOutputFPN,
    "nas_fpn": NASFPN,
    "residual_fpn": ResidualFPN,
}
ASSIGNERS: dict[str, Callable[..., Assigner]] = {
    "atss": ATSS,
    "max_iou": MaxIoU,
    "center_region": CenterRegion,
    "center_sampling": CenterSampling,
    "tal": TaskAligned,
}

_STRIDES = [4, 8, 16, 32, 64, 128, 256]


def build_model(config: ModelConfig, num_classes: int, *, download: bool = True) -> Detector:
    """Build the detector that `config` describes. With `download=False`, backbone weights are not fetched."""
    strides = list(config.neck.options["strides"])
    if strides not in [_STRIDES[first:end] for first in range(4) for end in range(first + 1, 8)]:
        raise InputError(f"neck.strides={strides} must be a run of {_STRIDES} that starts at 32 or less.")
    read = [stride for stride in _STRIDES if strides[0] <= stride <= SIZE_MULTIPLE]
    backbone = Backbone(config.backbone.name, read, download, **config.backbone.options)
    neck = config.neck.build(NECKS, backbone.channels, config.width)

    masking = {"mask": config.mask.build(MASKS)} if config.mask else {}
    branches = DETECTORS[config.detector.name].branches(num_classes)
    head = config.head.build(HEADS, config.width, branches, **masking, **config.loss.weights("alpha", "beta"))
    head.check_levels(len(strides))
    if isinstance(neck, SparseOutputFPN):
        head.finish_neck()
    model = config.detector.build(
        DETECTORS, backbone, neck, head, config.assigner.build(ASSIGNERS), strides, num_classes
    )
    return model.to(memory_format=torch.channels_last)
