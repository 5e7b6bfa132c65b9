"""Test-time adaptation of batch norm to each image: Schneider et al., 2020, with a batch of one."""

import logging

import torch
from torch import Tensor, fx, nn

from drone_ood.models.backbones.features import PROBE, Backbone
from drone_ood.models.backbones.statistics import STRIDE, moments

log = logging.getLogger(__name__)


class AdaptedNorm(nn.Module):
    """The rest of `norm`, for a map that its stored statistics have standardised. `share` is the image's in the mix."""

    def __init__(self, norm: nn.BatchNorm2d, share: float) -> None:
        super().__init__()
        self.weight, self.bias, self.eps, self.share = norm.weight, norm.bias, norm.eps, share
        self.activation = getattr(norm, "act", nn.Identity())

    def forward(self, x: Tensor, picture: Tensor) -> Tensor:
        mean, variance = moments(x[..., ::2, ::2], picture[..., ::2, ::2])
        gain = self.weight.view(-1, 1, 1) / (1 - self.share + self.eps + self.share * variance).sqrt()
        return self.activation((x * gain).add_(self.bias.view(-1, 1, 1) - self.share * mean * gain))


def adapt_norms(backbone: Backbone) -> None:
    """Split each batch norm at `STRIDE` into a standardisation, which can be folded, and an `AdaptedNorm`.

    The body, which has been traced if it can be, then takes `find_picture`'s map as a second input.
    """
    body = backbone.body
    if not isinstance(body, fx.GraphModule) or not (norms := _norms_at_stride(body, backbone.mean)):
        log.warning("backbone.norm_adaptation has no effect, as this backbone has no batch norm that it can reach.")
        backbone.norm_adaptation = 0.0
        return
    with body.graph.inserting_after(next(iter(body.graph.nodes))):
        picture = body.graph.placeholder("picture")
    for node, norm in norms.items():
        stored = nn.BatchNorm2d(norm.num_features, norm.eps, affine=False).eval()
        stored.running_mean, stored.running_var = norm.running_mean, norm.running_var
        body.add_module(first := f"{node.name}_stored", stored)
        body.add_module(second := f"{node.name}_adapted", AdaptedNorm(norm, backbone.norm_adaptation))
        with body.graph.inserting_before(node):
            node.target, node.args = second, (body.graph.call_module(first, node.args), picture)
    body.recompile()
    backbone.is_adapted = True


@torch.no_grad()
def _norms_at_stride(body: fx.GraphModule, like: Tensor) -> dict[fx.Node, nn.BatchNorm2d]:
    probe = fx.Interpreter(body, garbage_collect_values=False)
    probe.run(like.new_zeros(1, 3, *PROBE))
    modules = {node: body.get_submodule(str(node.target)) for node in body.graph.find_nodes(op="call_module")}
    return {
        node: norm
        for node, norm in modules.items()
        if isinstance(norm, nn.BatchNorm2d) and norm.affine and probe.env[node].shape[2] * STRIDE == PROBE[0]
    }
