"""Adaptive training sample selection: Zhang et al., CVPR 2020.

Each position has one square anchor, centred on `(x, y) * stride`. A box's nine nearest centres on a level lie in one
window, so the cost grows with the boxes and not with boxes times anchors. Nothing here waits for the device.
"""

import torch
from torch import Tensor

from drone_ood.boxes import paired_iou
from drone_ood.models.assigners.base import BACKGROUND, Assigner, Priors
from drone_ood.sparse.layout import Layout
from drone_ood.structures import Targets

_NEAREST = 9
_WINDOW = 5
_ANCHOR_STRIDES = 8
_INSIDE_MARGIN = 0.01
_ROUNDING = 1 - 1e-6
"""On a single level all candidates can have the same IoU, and their rounded mean must not exceed it."""


class ATSS(Assigner):
    """A box's positives are those of its nearest anchors whose IoU reaches their mean plus their deviation."""

    def __call__(self, targets: Targets, priors: Priors) -> Tensor:
        layout, strides = priors.layout, priors.strides[:, None, None]
        cells, real = nearest_cells((targets.boxes[:, :2] + targets.boxes[:, 2:]) / 2, layout, priors.strides)
        centres, reach, gt_boxes = cells * strides, _ANCHOR_STRIDES / 2 * strides, targets.boxes[:, None, None]
        iou = paired_iou(torch.cat([centres - reach, centres + reach], -1), gt_boxes) * real

        count = real.sum((1, 2), keepdim=True)
        mean = iou.sum((1, 2), keepdim=True) / count
        deviation = (((iou - mean) * real).square().sum((1, 2), keepdim=True) / (count - 1).clamp(min=1)).sqrt()
        inside = torch.minimum(centres - gt_boxes[..., :2], gt_boxes[..., 2:] - centres).amin(-1) > _INSIDE_MARGIN
        positive = real & inside & (iou >= (mean + deviation) * _ROUNDING)
        return priors.per_prior(resolve_candidates(cells, positive, iou, targets.batch_idx, layout))


def resolve_candidates(
    cells: Tensor, is_candidate: Tensor, priority: Tensor, batch_idx: Tensor, layout: Layout
) -> Tensor:
    """`[batch, positions]`: the box of highest `priority` among those with a candidate there."""
    # A positive float orders as its bits do, so one maximum picks the highest and, among equals, the first box.
    later_boxes, positions = torch.arange(len(cells) - 1, -1, -1, device=cells.device)[:, None, None], sum(layout.areas)
    claims = torch.where(is_candidate, priority.float().view(torch.int32).long() << 32 | later_boxes, -1)
    slots = torch.where(is_candidate, batch_idx[:, None, None] * positions + layout.positions_of(cells), 0).flatten()
    best = claims.new_full((layout.batch * positions,), -1).scatter_reduce_(0, slots, claims.flatten(), "amax")
    return torch.where(best >= 0, len(cells) - 1 - (best & 0xFFFFFFFF), BACKGROUND).view(layout.batch, positions)


def nearest_cells(points: Tensor, layout: Layout, strides: Tensor) -> tuple[Tensor, Tensor]:
    """`[points, levels, 9, 2]` cells, and which of them exist: a level may have fewer than nine."""
    sides = layout.grids[:, :2]
    # On a level one cell thick the nine nearest lie in a row, so the window is a row too.
    columns = torch.where(sides[:, 0] == 1, 1, torch.where(sides[:, 1] == 1, _WINDOW**2, _WINDOW))[:, None]
    window = torch.cat([columns, _WINDOW**2 // columns], 1)
    step = torch.arange(_WINDOW**2, device=points.device)
    points = points[:, None] / strides[:, None]
    corner = torch.minimum(points.round().long() - window // 2, sides - window).clamp(min=0)
    cells = corner[:, :, None] + torch.stack([step % columns, step // columns], -1)
    distance = (cells - points[:, :, None]).square().sum(-1).masked_fill((cells >= sides[:, None]).any(-1), torch.inf)
    distance, order = distance.sort(stable=True)
    return cells.take_along_dim(order[..., :_NEAREST, None], 2), distance[..., :_NEAREST].isfinite()
