"""The one place that builds a model from plain settings.

Settings name their parts, and names are looked up in the tables here, so a checkpoint cannot make us import anything.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from drone_ood.errors import InputError, choose, construct, require_count
from drone_ood.models.backbones.features import Backbone
from drone_ood.models.detectors.base import Detector
from drone_ood.models.detectors.cascade import CascadeRCNN
from drone_ood.models.detectors.fsaf import FSAF
from drone_ood.models.detectors.gfl import GFL
from drone_ood.models.detectors.rcnn import FasterRCNN
from drone_ood.models.detectors.retinanet import RetinaNet
from drone_ood.models.heads.base import Branch, Head
from drone_ood.models.heads.ceasc import CEASCHead
from drone_ood.models.heads.dense import DenseHead
from drone_ood.models.heads.guided import Guidance, GuidedHead
from drone_ood.models.heads.masks import FixedRatio, GlobalAMM, LayerwiseAMM, MaskTarget
from drone_ood.models.heads.querydet import QueryDetHead
from drone_ood.models.necks.fpn import FPN
from drone_ood.models.necks.nas_fpn import NASFPN
from drone_ood.structures import SIZE_MULTIPLE

Settings = Mapping[str, Any]

MODEL_KEYS = ("width", "backbone", "neck", "head", "mask", "detector", "loss")
"""The top-level settings that describe a model."""

DETECTORS: dict[str, type[Detector]] = {
    "gfl": GFL,
    "retinanet": RetinaNet,
    "fsaf": FSAF,
    "faster_rcnn": FasterRCNN,
    "cascade_rcnn": CascadeRCNN,
}
HEADS: dict[str, Callable[..., Head]] = {"dense": DenseHead, "ceasc": CEASCHead, "querydet": QueryDetHead}
MASKS: dict[str, Callable[..., MaskTarget | Guidance]] = {
    "amm": LayerwiseAMM,
    "amm_global": GlobalAMM,
    "fixed": FixedRatio,
    "guided": Guidance,
}
NECKS: dict[str, Callable[..., torch.nn.Module]] = {
    "fpn": FPN,
    "sparse_p2": partial(FPN, sparse_output=True),
    "nas_fpn": NASFPN,
}

_STRIDES = [4, 8, 16, 32, 64, 128, 256]


def build_model(settings: Settings, classes: int, *, download: bool = True) -> Detector:
    """Build the detector that `settings` describes. With `download=False`, backbone weights are not fetched."""
    width = require_count(settings["width"], "width", 8)
    neck_settings = dict(settings["neck"])
    strides = neck_settings.pop("strides")
    if strides not in [_STRIDES[first:end] for first in range(4) for end in range(first + 1, 8)]:
        raise InputError(f"neck.strides={strides} must be a run of {_STRIDES} that starts at 32 or less.")
    read = [stride for stride in _STRIDES if strides[0] <= stride <= SIZE_MULTIPLE]

    detector = choose(DETECTORS, settings["detector"]["name"], "detector.name")
    backbone = construct(
        Backbone, "backbone", settings["backbone"], settings["backbone"]["name"], read, download=download
    )
    neck_kind = choose(NECKS, neck_settings["name"], "neck.name")
    neck = construct(neck_kind, "neck", neck_settings, backbone.channels, width, len(strides))
    head = _build_head(settings, detector.branches(classes))
    head.check_levels(len(strides))
    model = construct(
        detector, "detector", settings["detector"], backbone, neck, head, strides=strides, classes=classes
    )
    return model.to(memory_format=torch.channels_last)


def uses_masks(settings: Settings) -> bool:
    """Whether the head reads the `mask` settings and the weights `loss.alpha` and `loss.beta`."""
    return "mask" in inspect.signature(choose(HEADS, settings["head"]["name"], "head.name")).parameters


def _build_head(settings: Settings, branches: list[Branch]) -> Head:
    kind, extras = choose(HEADS, settings["head"]["name"], "head.name"), {}
    if uses_masks(settings):
        mask = construct(choose(MASKS, settings["mask"]["name"], "mask.name"), "mask", settings["mask"])
        extras = {"mask": mask, "alpha": settings["loss"]["alpha"], "beta": settings["loss"]["beta"]}
        kind = GuidedHead if isinstance(mask, Guidance) else kind
    if settings["neck"]["name"] == "sparse_p2":
        if kind is not GuidedHead:
            raise InputError("neck=sparse_p2 leaves a convolution to the head, which takes head=ceasc mask=guided.")
        extras["finishes_neck"] = True
    return construct(kind, "head", settings["head"], settings["width"], branches, **extras)
