"""Inference: 3x3 convolutions computed only at the active rows of a packed pyramid."""

import copy
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drone_ood.sparse import backend
from drone_ood.sparse.dense import dense_conv, linear, tap_matrix
from drone_ood.sparse.layout import Layout
from drone_ood.sparse.norm import Affine

_PATCH_VALUES = 2**23
"""Most values in one gathered patch matrix on a CPU, which bounds memory for any image."""


class Epilogue(NamedTuple):
    """The operations fused after a convolution: `relu(affine(x) + residual)`, with a `[rows, channels]` residual."""

    affine: Affine
    residual: Tensor


class ActiveRows(Protocol):
    """The rows that one mask keeps, listed once and shared by every convolution under that mask."""

    def conv(self, x: Tensor, conv: nn.Conv2d, out: Tensor, epilogue: Epilogue | None = None) -> Tensor:
        """Overwrite the active rows of `out` with the convolution of `x`, and return it. `out` may be `x`."""


def break_even(width: int, device: torch.device) -> float:
    """The active ratio above which convolving every row is faster than gathering.

    Gathering costs in proportion to the width and multiplying to its square, so wide layers stay sparse for longer.
    The kernels gather as they multiply and launch once for all levels, so there narrow layers never reach it.
    """
    if backend.has_kernels(device):
        return 0.75 + 32 / width
    return width / (width + (96 if device.type == "cpu" else 160))


def active_rows(keep: Tensor, x: Tensor, layout: Layout, crowded: bool = False) -> ActiveRows:
    """Choose how to convolve matrices like `x` under the `[rows]` mask `keep`.

    The kernels never read the count back, so the caller says whether it expects a mask `crowded` past break-even.
    """
    if torch.compiler.is_exporting():
        return TracedRows(keep.nonzero()[:, 0], layout)
    if backend.runs_kernels(x):
        return KernelRows(keep, layout, dense=crowded)
    if not backend.is_gather_only() and keep.count_nonzero() > break_even(x.shape[1], x.device) * len(keep):
        return MaskedRows(keep, layout)
    return GatheredRows(keep, layout, x.shape[1])


class Patches:
    """The 3x3 neighbourhoods of some rows, given as an `[n, 9]` table with -1 outside the map."""

    def __init__(self, neighbours: Tensor) -> None:
        flat = neighbours.flatten()
        self.sources, self.outside = flat.clamp(min=0), (flat < 0).nonzero()[:, 0]

    def gather(self, x: Tensor) -> Tensor:
        """`[n, 9 * channels]`, with zeros outside the map."""
        return x.index_select(0, self.sources).index_fill_(0, self.outside, 0).view(-1, 9 * x.shape[1])


class GatheredRows:
    """Gather and matmul, for any device."""

    def __init__(self, keep: Tensor, layout: Layout, width: int) -> None:
        rows = keep.nonzero()[:, 0]
        count = 1 + len(rows) * 9 * width // (_PATCH_VALUES if keep.is_cpu else 32 * _PATCH_VALUES)
        self.pieces = [(part, Patches(layout.neighbours[part])) for part in rows.tensor_split(count)]
        self.layout = layout

    def conv(self, x: Tensor, conv: nn.Conv2d, out: Tensor, epilogue: Epilogue | None = None) -> Tensor:
        weight = tap_matrix(conv.weight)
        # Every piece is computed before any is stored, because `out` may be `x`.
        for rows, values in [(rows, linear(near.gather(x), weight, conv.bias)) for rows, near in self.pieces]:
            if epilogue:
                values = epilogue.affine.apply(values, self.layout.segments[rows])
                values.add_(epilogue.residual.index_select(0, rows)).relu_()
            out.index_copy_(0, rows, values.to(out.dtype))
        return out


class MaskedRows:
    """Convolves every row and keeps the active ones, for any device."""

    def __init__(self, keep: Tensor, layout: Layout) -> None:
        self.layout, self.skipped = layout, [(~part).nonzero()[:, 0] for part in keep.split(layout.level_rows)]

    def conv(self, x: Tensor, conv: nn.Conv2d, out: Tensor, epilogue: Epilogue | None = None) -> Tensor:
        layout = self.layout
        for at, (level, target) in enumerate(zip(layout.unpack(x), layout.split(out), strict=True)):
            values = conv(level).permute(0, 2, 3, 1).flatten(1, 2)
            kept = target.flatten(0, 1).index_select(0, self.skipped[at])
            if epilogue:
                scale, shift = (table.unflatten(0, (-1, layout.batch, 1))[at] for table in epilogue.affine)
                torch.addcmul(shift, values, scale, out=values)
                torch.add(values, layout.split(epilogue.residual)[at], out=target).relu_()
            else:
                target.copy_(values)
            target.flatten(0, 1).index_copy_(0, self.skipped[at], kept)
        return out


class KernelRows:
    """One fused Triton kernel a layer. The count stays on the device, so the work can replay as a CUDA graph."""

    def __init__(self, keep: Tensor, layout: Layout, dense: bool) -> None:
        self.rows = torch.nonzero_static(keep, size=len(keep))[:, 0]
        self.layout, self.dense = layout, dense

    def conv(self, x: Tensor, conv: nn.Conv2d, out: Tensor, epilogue: Epilogue | None = None) -> Tensor:
        from drone_ood.sparse import kernels

        assert conv.bias is not None
        after = (*epilogue.affine, epilogue.residual, True) if epilogue else (None, None, None, False)
        if self.dense:
            kernels.finish(dense_conv(x, self.layout, conv), out, self.rows, self.layout, *after)
            return out
        staged = torch.empty_like(out) if out is x else out
        kernels.conv(x, staged, tap_matrix(conv.weight).to(x.dtype), conv.bias, self.rows, self.layout, *after)
        if staged is not out:
            kernels.finish(staged, out, self.rows, self.layout)
        return out


class TracedRows:
    """Gather and matmul as `torch.export` can follow them: never in place, and with no branch on the count.

    Of the listed `rows`, only the `valid` ones change, which lets a list have a fixed length.
    """

    def __init__(self, rows: Tensor, layout: Layout, valid: Tensor | None = None) -> None:
        near = layout.neighbours_of(rows)
        self.rows, self.valid, self.segments = rows, valid, layout.segments[rows].long()
        self.sources = torch.where(near >= 0, near, layout.rows)  # a row of zeros stands for what is outside the map
        self.layout = layout

    @cached_property
    def narrowed(self) -> tuple["TracedRows", Tensor, Tensor]:
        """The same for matrices of only the rows that are read, since a graph copies its matrix at every step.

        Also those rows, and each row's place among them, which is one past the end for the others.
        """
        is_read = torch.zeros(self.layout.rows + 1).index_put((self.sources.flatten(),), torch.ones(()))
        support = is_read[:-1].nonzero()[:, 0]
        places = torch.full((self.layout.rows + 1,), support.shape[0]).index_put(
            (support,), torch.arange(support.shape[0])
        )
        narrow = copy.copy(self)
        narrow.rows, narrow.sources = places[self.rows], places[self.sources]
        return narrow, support, places[:-1]

    def conv(self, x: Tensor, conv: nn.Conv2d, out: Tensor, epilogue: Epilogue | None = None) -> Tensor:
        patches = F.embedding(self.sources, torch.cat([x, x.new_zeros(1, x.shape[1])]))
        values = F.linear(patches.flatten(1), tap_matrix(conv.weight), conv.bias)
        if epilogue:
            values = (epilogue.affine.apply(values, self.segments) + F.embedding(self.rows, epilogue.residual)).relu()
        values = values.to(out.dtype)
        if self.valid is not None:
            values = torch.where(self.valid[:, None], values, F.embedding(self.rows, out))
        return out.index_put((self.rows,), values)
