"""An FPN rewritten for inference: the same outputs from about half the operations at width 512.

The FPN is linear, so each lateral 1x1 folds into the 3x3 that follows it. An upsampled term repeats every value four
times, so its products with the nine taps are taken once, at its own resolution, and then summed into place. The lateral
biases ride on those products, which keeps the zero padding at the borders exact.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drone_ood.models.necks.fpn import FPN, merge_down
from drone_ood.sparse.layout import Layout


def _conv(weight: Tensor, bias: Tensor | None) -> nn.Conv2d:
    outputs, inputs, size, _ = weight.shape
    conv = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False, device="meta")
    conv.weight = nn.Parameter(weight)
    conv.bias = None if bias is None else nn.Parameter(bias)
    return conv


class _FoldedLevel(nn.Module):
    """One output level, read straight from the backbone's map of that level and the coarser ones."""

    def __init__(self, output: nn.Module, laterals: Sequence[nn.Module]) -> None:
        super().__init__()
        kernel = output.get_parameter("weight")
        own, *coarser = (lateral.get_parameter("weight").flatten(1) for lateral in laterals)
        self.own = _conv(torch.einsum("omyx,mi->oiyx", kernel, own), output.get_parameter("bias"))
        taps = kernel.permute(2, 3, 0, 1).flatten(0, 2)
        bias = taps @ torch.stack([lateral.get_parameter("bias") for lateral in laterals]).sum(0)
        self.coarser = nn.ModuleList(
            _conv((taps @ weight)[:, :, None, None], bias if weight is coarser[-1] else None) for weight in coarser
        )

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        level = self.own(features[0])
        products = merge_down([conv(x) for conv, x in zip(self.coarser, features[1:], strict=True)])[0]
        terms, offsets = Layout.of([products]).upsampled_taps
        summed = F.embedding_bag(terms, products.permute(0, 2, 3, 1).reshape(-1, level.shape[1]), offsets, mode="sum")
        level += Layout.of([level]).unpack(summed)[0]
        return level


class FoldedFPN(FPN):
    """A snapshot of `fpn`'s weights, folded."""

    @torch.no_grad()
    def __init__(self, fpn: FPN) -> None:
        nn.Module.__init__(self)
        laterals, outputs = list(fpn.laterals), list(fpn.outputs)
        below_top = outputs[: len(laterals) - 1]
        self.folded = nn.ModuleList(_FoldedLevel(output, laterals[at:]) for at, output in enumerate(below_top))
        self.top = nn.ModuleList(nn.Sequential(laterals[-1], output) for output in outputs[len(below_top) :])
        self.extras, self.extras_read_input = fpn.extras, fpn.extras_read_input

    @staticmethod
    def saves_work(fpn: FPN) -> bool:
        """Whether folding saves a third of the operations, which it does when the neck is wider than the backbone."""
        if not isinstance(fpn.outputs[0], nn.Conv2d):
            return False
        shapes = [lateral.get_parameter("weight").shape for lateral in fpn.laterals]
        width, reads = shapes[0][0], [shape[1] / 4**at for at, shape in enumerate(shapes)]
        plain = sum(reads) + sum(9 * width / 4**at for at in range(len(fpn.outputs)))
        return sum(9 * sum(reads[at:]) for at in range(len(fpn.outputs))) < plain * 2 / 3

    def main_levels(self, features: Sequence[Tensor]) -> list[Tensor]:
        return [level(features[at:]) for at, level in enumerate(self.folded)] + [top(features[-1]) for top in self.top]
