"""Backbones: any timm feature model, torchvision's ShuffleNets, which timm lacks, and registered networks."""

import difflib
import logging
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
import torchvision
from torch import Tensor, nn

from drone_ood.errors import InputError
from drone_ood.imports import import_timm
from drone_ood.models.backbones.contrast import auto_contrast
from drone_ood.models.backbones.statistics import STRIDE, find_picture, moments
from drone_ood.settings import Natural, Ratio
from drone_ood.structures import PADDING

BACKBONES: dict[str, Callable[..., nn.Module]] = {}
"""Networks that give a list of feature maps, besides timm's and torchvision's."""

PROBE = 128, 192
"""The height and width of the image that finds a network's strides."""


class Backbone(nn.Module):
    """Takes RGB bytes, normalises them as the weights expect, and returns one map for each of `strides`.

    With `pretrained` weights, batch-norm statistics stay fixed if `freeze_norm`, and nothing is trained up to and
    including the stage of stride `freeze_stride`. `download=False` builds it for weights stored elsewhere.
    `expansion=False` leaves out the wide 1x1 convolution that ends a MobileNet for the sake of its classifier.
    `auto_contrast` applies outside training alone, since a crop's statistics are not its photo's. `norm_adaptation` is
    built in by predictors and exports.
    `options` are for an entry of `BACKBONES`.
    """

    mean: Tensor
    std: Tensor
    padding: Tensor
    is_std_folded = False
    """Whether the first convolution has been divided by `std`, for inference."""
    is_adapted = False
    """Whether `norm_adaptation` has been built into the body, for inference."""

    def __init__(
        self,
        name: str,
        strides: Sequence[int],
        download: bool = True,
        *,
        pretrained: bool = False,
        freeze_stride: Natural = 4,
        freeze_norm: bool = True,
        expansion: bool = True,
        auto_contrast: bool = False,
        norm_adaptation: Ratio = 0.0,
        **options: Any,
    ) -> None:
        super().__init__()
        self.body = BACKBONES[name](**options) if name in BACKBONES else _create(name, pretrained and download)
        if not expansion:
            if not name.startswith("mobilenetv4"):
                raise InputError(f"backbone.expansion=false is for MobileNetV4, and not for {name}.")
            cast("nn.Sequential", self.body.blocks)[-1] = nn.Identity()
        for conv in self.body.modules():
            if (
                type(conv) is nn.Conv2d
                and conv.groups == conv.in_channels
                and (conv.kernel_size, conv.stride) != ((3, 3), (1, 1))
            ):
                conv.__class__ = DepthwiseConv
        self.auto_contrast, self.norm_adaptation = auto_contrast, norm_adaptation
        self.register_buffer("padding", torch.tensor(PADDING).float().view(3, 1, 1), persistent=False)
        self.channels_last = getattr(self.body, "output_fmt", "NCHW") == "NHWC"
        defaults = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}  # ImageNet's
        for statistic, default in defaults.items():
            values = getattr(self.body, "pretrained_cfg", {}).get(statistic, default)
            self.register_buffer(statistic, 255 * torch.tensor(values).view(3, 1, 1))

        try:
            maps = self._channels_first(self.body.eval()(torch.zeros(1, 3, *PROBE)))
        except (AssertionError, RuntimeError) as error:
            raise InputError(f"backbone.name={name} does not take images of any size: {error}") from error
        available = [PROBE[0] / x.shape[2] for x in maps]
        last_of = {stride: index for index, stride in enumerate(available)}
        if not set(strides) <= set(last_of):
            found = ", ".join(f"{stride:g}" for stride in last_of)
            raise InputError(f"backbone.name={name} has strides {found}, but the neck needs {list(strides)}.")
        self.picks = [last_of[stride] for stride in strides]
        self.channels = [maps[index].shape[1] for index in self.picks]

        self.freeze_norm = pretrained and freeze_norm
        limit = freeze_stride if pretrained else 0
        if not getattr(self.body, "is_searched", False):  # its choice of operations may change
            self._freeze(
                [x for x, stride in zip(maps, available, strict=True) if stride <= limit], maps[self.picks[-1]]
            )
        self.train()

    def _freeze(self, early: list[Tensor], last: Tensor) -> None:
        """Train only what the `last` map depends on and the `early` maps do not."""
        parameters = list(self.body.parameters())

        def reached(outputs: list[Tensor]) -> list[bool]:
            total = sum((x.sum() for x in outputs), torch.zeros((), requires_grad=True))
            return [g is not None for g in torch.autograd.grad(total, parameters, retain_graph=True, allow_unused=True)]

        if last.requires_grad:
            for parameter, is_early, is_used in zip(parameters, reached(early), reached([last]), strict=True):
                parameter.requires_grad_(is_used and not is_early)

    def _channels_first(self, maps: Sequence[Tensor]) -> list[Tensor]:
        return [x.permute(0, 3, 1, 2) if self.channels_last else x for x in maps]

    def train(self, mode: bool = True) -> "Backbone":
        super().train(mode)
        if self.freeze_norm:
            for module in self.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.eval()
        return self

    def forward(self, images: Tensor) -> list[Tensor]:
        # Whole lines at a time, since no runtime vectorises over a pixel's three values.
        lines = images.permute(0, 2, 3, 1).flatten(2)
        stretches = self.auto_contrast and not self.training
        if stretches or self.is_adapted:
            sample = images[..., ::STRIDE, ::STRIDE].to(self.padding.dtype)
            picture = find_picture(sample, self.padding)
        if stretches:
            lines = auto_contrast(lines, *moments(sample / 255, picture))
        centred = (lines - self.mean.flatten().repeat(images.shape[3])).unflatten(2, (-1, 3)).permute(0, 3, 1, 2)
        scaled = centred if self.is_std_folded else centred.div_(self.std)
        maps = self.body(scaled, picture) if self.is_adapted else self.body(scaled)
        return self._channels_first([maps[index] for index in self.picks])


class DepthwiseConv(nn.Conv2d):
    """Stays in single precision under a CPU's autocast, where oneDNN's backward pass would be ten times slower."""

    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_autocast_enabled("cpu"):
            return super().forward(x)
        with torch.autocast("cpu", enabled=False):
            return super().forward(x.float()).to(x.dtype)


class _ShuffleNetStages(nn.ModuleList):
    def __init__(self, network: Any) -> None:
        super().__init__(
            [nn.Sequential(network.conv1, network.maxpool), network.stage2, network.stage3, network.stage4]
        )

    def forward(self, x: Tensor) -> list[Tensor]:
        return [x := stage(x) for stage in self]


def _create(name: str, pretrained: bool) -> nn.Module:
    timm = import_timm()  # it takes a second to load, which commands without a model need not wait for
    logging.getLogger("timm").setLevel(logging.ERROR)  # it reports the classifier's weights as unexpected
    shufflenets = torchvision.models.list_models(include="shufflenet*")
    # Only the libraries' own names pass: a hub address in a checkpoint must not make loading reach the network.
    if name not in shufflenets and (":" in name or not timm.is_model(name)):
        close = difflib.get_close_matches(name, timm.list_models())
        hint = f" Close: {', '.join(close)}." if close else ""
        raise InputError(f"backbone.name={name} is not a timm model.{hint}")
    try:
        if name in shufflenets:
            return _ShuffleNetStages(torchvision.models.get_model(name, weights="DEFAULT" if pretrained else None))
        any_size: dict[str, Any] = {"strict_img_size": False} if name.startswith("swin") else {}
        return timm.create_model(name, features_only=True, pretrained=pretrained, **any_size)
    except (OSError, RuntimeError) as error:
        hint = " To train without ImageNet weights, pass backbone.pretrained=false." if pretrained else ""
        raise InputError(f"backbone.name={name} cannot be loaded: {error}{hint}") from error
