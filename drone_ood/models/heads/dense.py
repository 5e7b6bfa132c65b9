"""The ordinary head: every tower runs at every position."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from drone_ood.models.heads.base import Branch, Head, HeadOutput, Tower
from drone_ood.sparse import backend
from drone_ood.sparse.dense import dense_conv
from drone_ood.sparse.layout import Layout
from drone_ood.sparse.norm import group_norm_relu_


class DenseTower(Tower):
    """Convolution, group norm and ReLU, then the predictor."""

    def forward(self, levels: Sequence[Tensor], layout: Layout) -> Tensor:
        """Returns `[rows, outputs]`."""
        if not torch.is_grad_enabled() and backend.runs_kernels(levels[0]):
            # PyTorch's CUDA group norm leaves channels-last and comes back, which costs as much as the convolution.
            x = layout.pack(levels)
            for conv, norm in self.layers():
                x = group_norm_relu_(dense_conv(x, layout, conv), layout, norm)
            return dense_conv(x, layout, self.predictor)
        for conv, norm in self.layers():
            levels = [torch.group_norm(conv(x), norm.num_groups, norm.weight, norm.bias).relu_() for x in levels]
        return layout.pack([self.predictor(x) for x in levels])


class DenseHead(Head):
    """One dense tower for each branch."""

    def __init__(self, width: int, branches: Sequence[Branch], *, depth: int = 4) -> None:
        super().__init__(width, branches)
        self.towers = nn.ModuleList(DenseTower(width, depth, branch) for branch in branches)

    def forward(self, levels: Sequence[Tensor], positives: Tensor | None = None) -> HeadOutput:
        layout = Layout.of(levels)
        return HeadOutput([layout.by_image(tower(levels, layout)) for tower in self.towers], None, {})
