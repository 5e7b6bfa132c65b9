"""Any timm feature model as a backbone."""

import difflib
from collections.abc import Sequence
from typing import Any

import timm
import torch
from torch import Tensor, nn

from drone_ood.errors import InputError, require_count


class TimmBackbone(nn.Module):
    """Takes RGB bytes, normalises them as the weights expect, and returns one map for each of `strides`.

    With `pretrained` weights, batch-norm statistics stay fixed if `freeze_norm`, and nothing is trained up to and
    including the stage of stride `freeze_stride`. `download=False` builds it for weights stored elsewhere.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        name: str,
        strides: Sequence[int],
        *,
        pretrained: bool = False,
        freeze_stride: int = 4,
        freeze_norm: bool = True,
        download: bool = True,
    ) -> None:
        super().__init__()
        self.body, info = _create(str(name), pretrained and download)
        available = info.reduction()
        if not set(strides) <= set(available):
            raise InputError(f"backbone.name={name} has strides {available}, but the neck needs {list(strides)}.")
        last_of = {stride: index for index, stride in enumerate(available)}
        self.picks = [last_of[stride] for stride in strides]
        self.channels = [info.channels()[index] for index in self.picks]
        self.channels_last = getattr(self.body, "output_fmt", "NCHW") == "NHWC"
        settings: Any = self.body.pretrained_cfg
        for statistic in ("mean", "std"):
            self.register_buffer(statistic, 255 * torch.tensor(settings[statistic]).view(3, 1, 1))

        self.freeze_norm = pretrained and freeze_norm
        if pretrained:
            self._freeze(
                sum(stride <= require_count(freeze_stride, "backbone.freeze_stride", 0) for stride in available)
            )
        self.train()

    def _freeze(self, stages: int) -> None:
        """Stop training whatever the first `stages` maps depend on, and whatever no chosen map depends on."""
        parameters = list(self.body.parameters())
        maps = self.body.eval()(torch.zeros(1, 3, 64, 64))

        def reached(outputs: list[Tensor]) -> list[bool]:
            total = sum((x.sum() for x in outputs), torch.zeros((), requires_grad=True))
            return [g is not None for g in torch.autograd.grad(total, parameters, retain_graph=True, allow_unused=True)]

        early, used = reached(maps[:stages]), reached([maps[index] for index in self.picks])
        for parameter, is_early, is_used in zip(parameters, early, used, strict=True):
            parameter.requires_grad_(is_used and not is_early)

    def train(self, mode: bool = True) -> "TimmBackbone":
        super().train(mode)
        if self.freeze_norm:
            for module in self.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.eval()
        return self

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self.body((images.contiguous(memory_format=torch.channels_last) - self.mean).div_(self.std))
        return [maps[index].permute(0, 3, 1, 2) if self.channels_last else maps[index] for index in self.picks]


def _create(name: str, pretrained: bool) -> tuple[nn.Module, Any]:
    # Only timm's own names pass: a hub address in a checkpoint must not make loading reach the network.
    if ":" in name or not timm.is_model(name):
        close = difflib.get_close_matches(name, timm.list_models())
        raise InputError(
            f"backbone.name={name} is not a timm model." + (f" Close: {', '.join(close)}." if close else "")
        )
    try:
        body = timm.create_model(name, features_only=True, pretrained=pretrained)
    except (OSError, RuntimeError) as error:
        hint = " To train without ImageNet weights, pass backbone.pretrained=false." if pretrained else ""
        raise InputError(f"backbone.name={name} cannot be loaded: {error}{hint}") from error
    return body, body.feature_info
