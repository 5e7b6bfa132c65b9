"""Training: masked 3x3 convolutions whose backward pass touches only the active rows and their neighbours.

The gradient that reaches a masked convolution is zero at inactive rows. So the gradient of its input is zero beyond the
*ring*, the inactive rows next to an active one. Tensors that carry gradients hold only the active rows or the ring.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drone_ood.sparse.conv import Patches
from drone_ood.sparse.dense import linear, tap_matrix
from drone_ood.sparse.layout import Layout


class Support:
    """The active rows of a `[rows]` mask and the ring around them."""

    def __init__(self, keep: Tensor, layout: Layout) -> None:
        touched = F.pad(keep, (0, 1))[layout.neighbours].any(1)
        self.active, self.ring = keep.nonzero()[:, 0], (touched & ~keep).nonzero()[:, 0]
        self._rows = torch.cat([self.active, self.ring])

        slots = torch.arange(len(self._rows) + 1, device=keep.device)
        slot_of = slots.new_full((layout.rows + 1,), -1).index_copy_(0, self._rows, slots[:-1])
        near = slot_of[layout.neighbours[self.active]]
        self._near = near
        self.patches = Patches(near)
        sources, order = near.flatten().sort(stable=True)
        self._readers = order[len(self.patches.outside) :]
        self._first_readers = torch.searchsorted(sources, slots[:-1]) - len(self.patches.outside)

    def take(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The active rows and the ring of `[rows, ...]`."""
        return self.separate(x.index_select(0, self._rows))

    def separate(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Split values listed for the active rows and then for the ring."""
        active, ring = x.split([len(self.active), len(self.ring)])
        return active, ring

    def patches_at(self, active: Tensor, ring: Tensor, rows: Tensor) -> Tensor:
        """`[n, 9 * channels]` neighbourhoods of some of the active rows, from a layer's `active` and `ring` values."""
        return Patches(self._near[torch.searchsorted(self.active, rows)]).gather(torch.cat([active, ring]))

    def scatter_sum(self, patches: Tensor) -> Tensor:
        """The transpose of gathering: sum `[active * 9, channels]` onto the rows that they were read from."""
        return F.embedding_bag(self._readers, patches, self._first_readers, mode="sum")

    def conv(self, conv: nn.Conv2d, active: Tensor, ring: Tensor, full: Tensor | None = None) -> Tensor:
        """The active rows of `conv` of an input that holds `active` and `ring`, read from `full` if that is at hand."""
        result: Tensor = _SparseBackward.apply(full, conv.weight, conv.bias, active, ring, self)
        return result


class _SparseBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, full: Tensor | None, weight: Tensor, bias: Tensor, active: Tensor, ring: Tensor, support: Support
    ) -> Tensor:
        ctx.save_for_backward(weight, active, ring)
        ctx.support = support
        if full is None:
            return linear(support.patches.gather(torch.cat([active, ring])), tap_matrix(weight), bias)
        return full.index_select(0, support.active)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, active, ring = ctx.saved_tensors
        support, width = ctx.support, weight.shape[1]
        weight_grad = grad.T @ support.patches.gather(torch.cat([active, ring]))
        input_grad = support.scatter_sum(linear(grad, tap_matrix(weight).to(grad.dtype).T).view(-1, width))
        bias_grad = grad.sum(0, dtype=weight.dtype)
        return (
            None,
            weight_grad.view(-1, 3, 3, width).permute(0, 3, 1, 2),
            bias_grad,
            *support.separate(input_grad),
            None,
        )


def closed_gate(value: Tensor, gate: Tensor, slope: Tensor) -> Tensor:
    """`value + gate[:, None] * slope` for a `gate` of zeros: no work forward, and the gate's gradient backward."""
    result: Tensor = _ClosedGate.apply(value, gate, slope)
    return result


class _ClosedGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, gate: Tensor, slope: Tensor) -> Tensor:
        ctx.save_for_backward(slope)
        ctx.dtype = gate.dtype
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, (grad * ctx.saved_tensors[0]).sum(1, dtype=ctx.dtype), None
