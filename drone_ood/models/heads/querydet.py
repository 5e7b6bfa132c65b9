"""QueryDet: Yang et al., "Cascaded Sparse Query for Accelerating High-Resolution Small Object Detection", CVPR 2022.

Training is dense. An extra tower learns, on each level, where the finer levels hold objects. At inference the finest
levels run only around the positions that the level above asks about, and each asks about the next in turn.

The paper marks a disc around each small object. Here the query's target is any positive position on a finer level, so
the head needs no knowledge of boxes and works with every detector.
"""

import math
from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import sigmoid_focal_loss

from drone_ood.errors import InputError
from drone_ood.models.heads.base import Branch, Depth, Head, HeadOutput
from drone_ood.models.heads.dense import DenseTower, run_densely
from drone_ood.settings import Natural, Ratio
from drone_ood.sparse.conv import ActiveRows, Epilogue, active_rows
from drone_ood.sparse.layout import Layout
from drone_ood.sparse.norm import Affine

_QUERY = Branch("query", 1, bias=-math.log(99), inactive=-1e4)


class QueryDetHead(Head):
    """Towers without norms, of which the finest `sparse_levels` run sparsely. With 0 there is no cascade.

    A query over `threshold` opens its four finer positions and `margin` more on each side.
    """

    def __init__(
        self,
        width: int,
        branches: Sequence[Branch],
        *,
        depth: Depth = 4,
        sparse_levels: Natural = 1,
        threshold: Ratio = 0.15,
        margin: Natural = 2,
    ) -> None:
        super().__init__(width, branches)
        self.towers = nn.ModuleList(DenseTower(width, depth, branch, nn.Identity) for branch in branches)
        self.query = DenseTower(width, depth, _QUERY, nn.Identity)
        self.sparse_levels, self.threshold, self.margin = sparse_levels, threshold, margin

    def check_levels(self, count: int) -> None:
        if count <= max(self.sparse_levels, 1):
            raise InputError(
                f"head=querydet needs a dense level above its sparse ones, but neck.strides has only {count}."
            )

    def forward(
        self, levels: Sequence[Tensor], positives: Tensor | None = None, ignored: Tensor | None = None
    ) -> HeadOutput:
        layout = Layout.of(levels)
        if not self.training and self.sparse_levels:
            return self._cascade(levels, layout)
        losses = {} if positives is None else {"query": self._query_loss(levels, layout, positives)}
        return run_densely(self.towers, levels, losses)

    def _query_loss(self, levels: Sequence[Tensor], layout: Layout, positives: Tensor) -> Tensor:
        asking = levels[1 : max(self.sparse_levels, 1) + 1]
        finer, wanted = torch.zeros((), device=positives.device), []
        for level, shape in zip(positives.split(layout.areas, 1), layout.shapes[: len(asking)], strict=False):
            finer = F.max_pool2d(torch.maximum(finer, level.unflatten(1, (1, *shape)) > 0), 2, ceil_mode=True)
            wanted.append(finer)
        target = Layout.of(asking).pack(wanted)
        return sigmoid_focal_loss(self.query(asking).float(), target, reduction="sum") / target.sum().clamp(min=1)

    def _cascade(self, levels: Sequence[Tensor], layout: Layout) -> HeadOutput:
        dense = levels[self.sparse_levels :]
        outputs = [[tower(dense)] for tower in self.towers]
        keeps = [torch.ones(Layout.of(dense).rows, dtype=torch.bool, device=layout.device)]
        query = self.query(dense[:1])
        for at in reversed(range(self.sparse_levels)):
            level = Layout.of([levels[at]])
            keep = self._opened(Layout.of([levels[at + 1]]).unpack(query)[0], layout.shapes[at])
            x = level.pack([levels[at]])
            rows = active_rows(keep, x, level, self.crowded)
            for parts, tower in zip(outputs, self.towers, strict=True):
                parts.insert(0, _run_sparse(cast("DenseTower", tower), x, rows, level))
            keeps.insert(0, keep)
            query = _run_sparse(self.query, x, rows, level) if at else query
        masks = layout.by_image(torch.cat(keeps)).repeat(len(self.towers), 1, 1)
        return HeadOutput([layout.by_image(torch.cat(parts)) for parts in outputs], masks, {})

    def _opened(self, query: Tensor, shape: tuple[int, int]) -> Tensor:
        asked = F.interpolate((query.sigmoid() > self.threshold).float(), scale_factor=2.0)[..., : shape[0], : shape[1]]
        return F.max_pool2d(asked, 2 * self.margin + 1, 1, self.margin).flatten() > 0


@torch.no_grad()
def _run_sparse(tower: DenseTower, x: Tensor, rows: ActiveRows, layout: Layout) -> Tensor:
    """Closed positions hold zero in every layer."""
    ones = torch.ones(layout.batch, x.shape[1], device=x.device)
    canvas, relu = torch.zeros_like(x), Epilogue(Affine(ones, torch.zeros_like(ones)), torch.zeros_like(x))
    for conv in tower.convs:
        x = rows.conv(x, cast("nn.Conv2d", conv), canvas, relu)
    return rows.conv(x, tower.predictor, tower.inactive_outputs(x))
