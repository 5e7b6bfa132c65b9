"""Folding batch norm, and on CUDA the residual sum and ReLU too, into convolutions."""

from typing import Any, cast

import torch
from timm.models import get_notrace_functions, get_notrace_modules
from torch import Tensor, fx, nn
from torch.nn.utils import fuse_conv_bn_eval

from drone_ood.models.backbones.features import DepthwiseConv
from drone_ood.models.detectors.base import Detector


class _Tracer(fx.Tracer):
    """Stops at batch norms, which timm subclasses to add an activation, and sees through identities."""

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        opaque = isinstance(module, (nn.BatchNorm2d, DepthwiseConv, *get_notrace_modules())) or super().is_leaf_module(
            module, name
        )
        return opaque and not isinstance(module, nn.Identity)


class ConvReLU(nn.Module):
    """`relu(conv(x) + shortcut)` as one cuDNN call."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        conv: Any = self.conv
        geometry = conv.stride, conv.padding, conv.dilation, conv.groups
        if shortcut is None:
            return torch.cudnn_convolution_relu(x, conv.weight, conv.bias, *geometry)
        return torch.cudnn_convolution_add_relu(x, conv.weight, shortcut, 1, conv.bias, *geometry)


def fuse_detector(model: Detector, cudnn: bool) -> None:
    """Fuse the backbone and the neck of `model`, which is in evaluation mode."""
    model.backbone.body, model.neck = fuse(model.backbone.body, cudnn), fuse(model.neck, cudnn)


def fuse(body: nn.Module, cudnn: bool) -> nn.Module:
    """An equivalent of `body`, which is in evaluation mode and is consumed."""
    if not any(isinstance(module, nn.BatchNorm2d) for module in body.modules()):
        return body
    try:
        traced = fx.GraphModule(body, _Tracer(autowrap_functions=tuple(get_notrace_functions())).trace(body))
    except (
        fx.proxy.TraceError,
        TypeError,
        RuntimeError,
    ):  # its control flow depends on the input, so it runs as written
        return body
    for node in list(traced.graph.nodes):
        _fold_norm(traced, node)
    for node in list(traced.graph.nodes) if cudnn else []:
        _fuse_relu(traced, node)
    traced.delete_all_unused_submodules()
    traced.recompile()
    return traced


def _module(traced: fx.GraphModule, node: object) -> nn.Module | None:
    is_call = isinstance(node, fx.Node) and node.op == "call_module"
    return traced.get_submodule(str(cast("fx.Node", node).target)) if is_call else None


def _sole_conv(traced: fx.GraphModule, node: Any) -> nn.Conv2d | None:
    """The plain convolution that `node` calls, if nothing else reads its output."""
    conv = _module(traced, node)
    return (
        conv
        if isinstance(conv, nn.Conv2d) and type(conv) in (nn.Conv2d, DepthwiseConv) and len(node.users) == 1
        else None
    )


def _redirect(traced: fx.GraphModule, node: Any, module: nn.Module, *args: Any) -> None:
    # A new name each time, because one module may be called from several places.
    name = f"fused_{len(list(traced.children()))}"
    traced.add_module(name, module)
    node.target, node.args = name, args


def _fold_norm(traced: fx.GraphModule, node: Any) -> None:
    norm = _module(traced, node)
    if isinstance(norm, nn.BatchNorm2d) and (conv := _sole_conv(traced, source := node.args[0])):
        _redirect(traced, source, fuse_conv_bn_eval(conv, norm), *source.args)
        activation = getattr(norm, "act", nn.Identity())
        if isinstance(activation, nn.Identity):
            node.replace_all_uses_with(source)
            traced.graph.erase_node(node)
        else:
            _redirect(traced, node, activation, source)


def _fuse_relu(traced: fx.GraphModule, node: Any) -> None:
    if not isinstance(_module(traced, node), nn.ReLU):
        return
    chain, shortcut = [node.args[0]], []
    if getattr(chain[0].target, "__name__", "") in ("add", "iadd") and len(chain[0].users) == 1:
        source, *shortcut = chain[0].args
        chain.append(source)
    conv = _sole_conv(traced, chain[-1])
    # cuDNN's fused kernels are fast only for ungrouped channels in multiples of eight.
    if conv and conv.bias is not None and conv.groups == 1 and conv.in_channels % 8 == conv.out_channels % 8 == 0:
        _redirect(traced, node, ConvReLU(conv), chain[-1].args[0], *shortcut)
        for replaced in chain:
            traced.graph.erase_node(replaced)
