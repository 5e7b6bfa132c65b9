"""The one place that builds a model from plain settings.

Settings name their parts, and names are looked up in the tables here, so a checkpoint cannot make us import anything.
"""

from collections.abc import Mapping
from typing import Any

import torch

from drone_ood.errors import InputError, choose, construct, require_count
from drone_ood.models.backbones.timm_features import TimmBackbone
from drone_ood.models.detectors.base import Detector
from drone_ood.models.detectors.gfl import GFL
from drone_ood.models.heads.base import Branch, Head
from drone_ood.models.heads.ceasc import CEASCHead
from drone_ood.models.heads.dense import DenseHead
from drone_ood.models.heads.masks import LayerwiseAMM
from drone_ood.models.necks.fpn import FPN
from drone_ood.structures import SIZE_MULTIPLE

Settings = Mapping[str, Any]

MODEL_KEYS = ("width", "backbone", "neck", "head", "mask", "detector", "loss")
"""The top-level settings that describe a model."""


def _dense(settings: Settings, branches: list[Branch]) -> Head:
    return construct(DenseHead, "head", settings["head"], settings["width"], branches)


def _ceasc(settings: Settings, branches: list[Branch]) -> Head:
    mask = construct(choose(MASKS, settings["mask"]["name"], "mask.name"), "mask", settings["mask"])
    weights = {name: settings["loss"][name] for name in ("alpha", "beta")}
    return construct(CEASCHead, "head", settings["head"], settings["width"], branches, mask=mask, **weights)


DETECTORS = {"gfl": GFL}
HEADS = {"dense": _dense, "ceasc": _ceasc}
MASKS = {"amm": LayerwiseAMM}
NECKS = {"fpn": FPN}


def build_model(settings: Settings, classes: int, *, download: bool = True) -> Detector:
    """Build the detector that `settings` describes. With `download=False`, backbone weights are not fetched."""
    width = require_count(settings["width"], "width", 8)
    strides = _checked_strides(settings["neck"]["strides"])
    read = [stride for stride in strides if stride <= SIZE_MULTIPLE]
    backbone = construct(
        TimmBackbone, "backbone", settings["backbone"], settings["backbone"]["name"], read, download=download
    )
    neck = choose(NECKS, settings["neck"]["name"], "neck.name")(backbone.channels, width, len(strides) - len(read))
    detector = choose(DETECTORS, settings["detector"]["name"], "detector.name")
    head = choose(HEADS, settings["head"]["name"], "head.name")(settings, detector.branches(classes))
    model = construct(
        detector, "detector", settings["detector"], backbone, neck, head, strides=strides, classes=classes
    )
    model.to(memory_format=torch.channels_last)
    return model


def _checked_strides(strides: Any) -> list[int]:
    known = [4, 8, 16, 32, 64, 128, 256]
    if strides not in [known[first:end] for first in range(4) for end in range(4, 8)]:
        raise InputError(f"neck.strides={strides} must be a run of {known} that includes 32.")
    return list(strides)
