"""Folding batch norm, and where a library can the residual sum and ReLU too, into convolutions."""

from typing import Any, Literal, cast

import torch
from torch import Tensor, fx, nn
from torch.nn.utils import fuse_conv_bn_eval

from drone_ood.imports import import_timm
from drone_ood.inference.adaptation import adapt_norms
from drone_ood.models.backbones.features import Backbone, DepthwiseConv
from drone_ood.models.detectors.base import Detector

Library = Literal["cudnn", "onednn"] | None
"""Whose fused kernels to call. With None, the graph has only operators that can be exported."""


class _Tracer(fx.Tracer):
    """Stops at batch norms, which timm subclasses to add an activation, and sees through identities."""

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        kinds = nn.BatchNorm2d, DepthwiseConv, *import_timm().models.get_notrace_modules()
        opaque = isinstance(module, kinds) or super().is_leaf_module(module, name)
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


class OneDnnConv(nn.Module):
    """`conv(x) + shortcut`, with or without a ReLU, as one oneDNN call. Its weights are packed once for each shape."""

    def __init__(self, conv: nn.Conv2d, relu: bool) -> None:
        super().__init__()
        self.conv, self.activation = conv, "relu" if relu else "none"
        self._shape, self._packed = torch.Size(), torch.empty(0)

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        conv, ops = self.conv, torch.ops.mkldnn
        geometry = conv.padding, conv.stride, conv.dilation, conv.groups
        if x.shape != self._shape:
            self._shape, self._packed = x.shape, ops._reorder_convolution_weight(conv.weight, *geometry, x.shape)
        if shortcut is None:
            return ops._convolution_pointwise(x, self._packed, conv.bias, *geometry, self.activation, [], "")
        after: Any = "add", 1.0, None if self.activation == "none" else self.activation, [], ""
        return ops._convolution_pointwise.binary(x, shortcut, self._packed, conv.bias, *geometry, *after)


def build_in_adaptation(backbone: Backbone) -> None:
    """Make `norm_adaptation` take effect. The backbone is then for inference alone."""
    if backbone.norm_adaptation and not backbone.is_adapted:
        backbone.body = _trace(backbone.body)
        adapt_norms(backbone)


def fuse_detector(model: Detector, library: Library = None, half: bool = False) -> None:
    """Fuse the backbone and the neck of `model`, which is in evaluation mode."""
    build_in_adaptation(model.backbone)
    model.backbone.body, model.neck = fuse(model.backbone.body, library), fuse(model.neck, library)
    if not half:  # the divided weights would lose digits
        _fold_std(model.backbone)


def to_half(model: Detector) -> None:
    """The head's norms and all decoding stay in single precision."""
    layers = [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
    for part in (model.backbone, model.neck, *layers):
        part.half()


def fuse(body: nn.Module, library: Library = None) -> nn.Module:
    """An equivalent of `body`, which is in evaluation mode and is consumed."""
    if not isinstance(traced := _trace(body), fx.GraphModule):
        return body
    for node in list(traced.graph.nodes):
        _fold_norm(traced, node)
    for node in list(traced.graph.nodes) if library else []:
        _fuse_following(traced, node, library)
    traced.delete_all_unused_submodules()
    traced.recompile()
    return traced


def _trace(body: nn.Module) -> nn.Module:
    """`body` as a graph, if it has a batch norm and can be traced."""
    if isinstance(body, fx.GraphModule) or not any(isinstance(module, nn.BatchNorm2d) for module in body.modules()):
        return body
    try:
        tracer = _Tracer(autowrap_functions=tuple(import_timm().models.get_notrace_functions()))
        return fx.GraphModule(body, tracer.trace(body))
    except (fx.proxy.TraceError, TypeError, RuntimeError):  # its control flow depends on the input
        return body


def _fold_std(backbone: Backbone) -> None:
    if isinstance(body := backbone.body, fx.GraphModule) and len(readers := next(iter(body.graph.nodes)).users) == 1:
        first = _module(body, *readers)
        if type(conv := getattr(first, "conv", first)) is nn.Conv2d and conv.groups == 1:
            conv.weight.data /= backbone.std
            backbone.is_std_folded = True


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


def _fuse_following(traced: fx.GraphModule, node: Any, library: Library) -> None:
    """If `node` is a convolution, let it take over a sum and then a ReLU that alone read its output."""
    conv = _sole_conv(traced, node)
    if conv is None or conv.bias is None or isinstance(conv.padding, str):
        return
    chain, shortcut = [node], []
    (reader,) = node.users
    if getattr(reader.target, "__name__", "") in ("add", "iadd") and len(reader.all_input_nodes) == 2:
        chain, shortcut = [node, reader], [other for other in reader.args if other is not node]
    readers = list(chain[-1].users)
    relu = len(readers) == 1 and isinstance(_module(traced, readers[0]), nn.ReLU)
    # cuDNN's fused kernels are fast only for ungrouped channels in multiples of eight.
    if library == "cudnn" and not (relu and conv.groups == 1 and conv.in_channels % 8 == conv.out_channels % 8 == 0):
        return
    *replaced, last = chain + readers * relu
    last.op = "call_module"
    _redirect(traced, last, ConvReLU(conv) if library == "cudnn" else OneDnnConv(conv, relu), node.args[0], *shortcut)
    for each in reversed(replaced):
        traced.graph.erase_node(each)
