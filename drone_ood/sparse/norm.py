"""Group normalisation on packed rows, as statistics and then one multiply-add for each segment and channel."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from drone_ood.sparse import backend
from drone_ood.sparse.layout import Layout

_CACHED_VALUES = 2**18
"""Work on a CPU proceeds in pieces of this many values, so that temporaries stay in cache."""


class Affine(NamedTuple):
    """`x * scale + shift`, where both are `[segments, channels]`."""

    scale: Tensor
    shift: Tensor

    def apply(self, x: Tensor, segments: Tensor) -> Tensor:
        """Transform `[n, channels]` values that lie in the given `[n]` segments."""
        return torch.addcmul(self.shift.index_select(0, segments), x, self.scale.index_select(0, segments))

    @torch.no_grad()
    def take(self, x: Tensor, layout: Layout, rows: Tensor) -> Tensor:
        """Gather `rows` of a packed matrix and transform them, with no gradient."""
        out = x.new_empty(len(rows), x.shape[1])
        if backend.runs_kernels(x):
            from drone_ood.sparse import kernels

            kernels.finish(x, out, rows, layout, self.scale, self.shift, compact=True)
        else:
            step = _piece_rows(x)
            for piece, part in zip(rows.split(step), out.split(step), strict=True):
                part.copy_(self.apply(x.index_select(0, piece), layout.segments[piece]))
        return out


class Moments(NamedTuple):
    """The mean and inverse standard deviation of each channel's group, as `[segments, channels]`."""

    mean: Tensor
    rstd: Tensor

    def affine(self, norm: nn.GroupNorm) -> Affine:
        """Normalise with these statistics, then apply `norm`'s weight and bias."""
        scale = self.rstd * norm.weight
        return Affine(scale, torch.addcmul(norm.bias, self.mean, scale, value=-1))


def _piece_rows(x: Tensor) -> int:
    """How many rows of `x` to process at a time."""
    return max(1, _CACHED_VALUES // x.shape[1] if x.device.type == "cpu" else len(x))


def group_moments(x: Tensor, layout: Layout, norm: nn.GroupNorm, correction: int = 0) -> Moments:
    """Statistics of `[rows, channels]` in each segment and each of `norm`'s groups. `correction=1` is unbiased."""
    compute = _two_pass_moments if torch.compiler.is_exporting() else _GroupMoments.apply
    return Moments(*compute(x, layout, norm.num_groups, correction, norm.eps))


def weighted_moments(x: Tensor, weights: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """Group mean and variance of `[n, channels]` over disjoint `[sets, n]` of ones, as `[sets, channels]`."""
    with torch.autocast(x.device.type, enabled=False):
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        weights = weights.to(x.dtype)
        fractions = weights / weights.sum(1, keepdim=True).clamp(min=1)
        mean = _group_mean(fractions @ x, groups)
        return mean, _group_mean(fractions @ (x - weights.T @ mean).square(), groups)


def group_norm_relu_(x: Tensor, layout: Layout, norm: nn.GroupNorm) -> Tensor:
    """`relu(norm(x))` on every row, in place and in two passes. Needs the Triton kernels."""
    from drone_ood.sparse import kernels

    kernels.finish(x, x, None, layout, *group_moments(x, layout, norm).affine(norm), relu=True)
    return x


def _group_mean(x: Tensor, groups: int) -> Tensor:
    grouped = x.unflatten(-1, (groups, -1))
    return grouped.mean(-1, keepdim=True).expand_as(grouped).flatten(-2)


def _sum_positions(level: Tensor, dtype: torch.dtype, scale: Any) -> Tensor:
    if torch.compiler.is_exporting():  # ONNX Runtime reduces over a middle axis far more slowly than it multiplies
        return ((level.new_ones(1, level.shape[1]) * scale) @ level)[:, 0]
    return level.sum(1, dtype=dtype)


def _two_pass_moments(x: Tensor, layout: Layout, groups: int, correction: int, eps: float) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(x.dtype, torch.float32)
    means: list[Tensor] = []
    variances: list[Any] = []
    for level in layout.split(x.to(dtype) if torch.compiler.is_exporting() else x):
        # An export may run in half precision, where a plain sum overflows, so its terms are scaled down first.
        scale = 2**-12 if torch.compiler.is_exporting() else 1
        mean = _group_mean(_sum_positions(level, dtype, scale) / (level.shape[1] * scale), groups)
        pieces = [level] if torch.compiler.is_exporting() else level.split(max(1, _piece_rows(x) // layout.batch), 1)
        squares = torch.stack(
            [_sum_positions((piece - mean[:, None]).square_(), dtype, scale) for piece in pieces]
        ).sum(0)
        group = x.shape[1] // groups
        means.append(mean)
        count = torch.sym_max(level.shape[1] * scale - correction * scale / group, scale / group)
        variances.append(_group_mean(squares, groups) / count)
    return torch.cat(means), (torch.cat(variances) + eps).rsqrt()


class _GroupMoments(torch.autograd.Function):
    """The gradient of both statistics is one multiply-add on the input, so nothing else of its size is kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layout: Layout, groups: int, correction: int, eps: float) -> tuple[Tensor, Tensor]:
        if backend.runs_kernels(x):
            from drone_ood.sparse import kernels

            mean, rstd = kernels.moments(x, layout, groups, correction, eps)
        else:
            mean, rstd = _two_pass_moments(x, layout, groups, correction, eps)
        ctx.save_for_backward(x, mean, rstd)
        ctx.settings = layout, groups, correction
        return mean, rstd

    @staticmethod
    def backward(ctx: Any, mean_grad: Tensor, rstd_grad: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, rstd = ctx.saved_tensors
        layout, groups, correction = ctx.settings
        sizes, group = layout.segment_sizes[:, None], x.shape[1] // groups
        slope = _group_mean(rstd_grad, groups) * -group * rstd**3 / (sizes * group - correction).clamp(min=1)
        offset = _group_mean(mean_grad, groups) / sizes - slope * mean
        every_row = torch.arange(len(x), device=x.device)
        return Affine(slope, offset).take(x, layout, every_row), None, None, None, None
