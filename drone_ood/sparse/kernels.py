"""Triton kernels on packed rows. None synchronises with the host, and none uses atomics, so results repeat exactly.

A list of rows ends at its first -1. Grids cover the whole list and idle tiles exit, so the count stays on the device.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from drone_ood.sparse.layout import CHUNK_ROWS, Layout


@triton.jit
def _epilogue(
    value: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    segments: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    residual: tl.tensor,
    WIDTH: tl.constexpr,
    RELU: tl.constexpr,
) -> tl.tensor:
    inside = (column < WIDTH)[None, :]
    if scale is not None:
        at = tl.load(segments + row)[:, None] * WIDTH + column[None, :]
        value = value.to(tl.float32) * tl.load(scale + at, mask=inside) + tl.load(shift + at, mask=inside)
    if residual is not None:
        value += tl.load(residual + row[:, None] * WIDTH + column[None, :], mask=inside)
    if RELU:
        value = tl.maximum(value, 0.0)
    return value


@triton.jit(do_not_specialize=["count"])
def conv_kernel(
    source: tl.tensor,
    target: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    neighbours: tl.tensor,
    segments: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    residual: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    RELU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    column_tiles: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    steps: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH
    first = tl.program_id(0) // column_tiles * ROWS
    if tl.load(rows + first) >= 0:
        slot = first + tl.arange(0, ROWS)
        listed = tl.load(rows + slot, mask=slot < count, other=-1)
        row = tl.maximum(listed, 0)
        column = tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS)
        filters = weight + tl.minimum(column, OUTPUTS - 1)[None, :] * (9 * INPUTS)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(9 * steps):
            tap = step // steps
            channel = step % steps * DEPTH + tl.arange(0, DEPTH)
            near = tl.load(neighbours + row * 9 + tap)
            patch_at = source + near.to(tl.int64)[:, None] * INPUTS + channel[None, :]
            filter_at = filters + tap * INPUTS + channel[:, None]
            if INPUTS % DEPTH == 0:
                patch = tl.load(patch_at, mask=(near >= 0)[:, None], other=0.0)
                taps = tl.load(filter_at)
            else:
                patch = tl.load(patch_at, mask=(near >= 0)[:, None] & (channel < INPUTS)[None, :], other=0.0)
                taps = tl.load(filter_at, mask=(channel < INPUTS)[:, None], other=0.0)
            total = tl.dot(patch, taps, total, input_precision="ieee")
        total += tl.load(bias + column, mask=column < OUTPUTS)[None, :]
        total = _epilogue(total, row, column, segments, scale, shift, residual, OUTPUTS, RELU)
        wanted = (listed >= 0)[:, None] & (column < OUTPUTS)[None, :]
        tl.store(target + row[:, None] * OUTPUTS + column[None, :], total, mask=wanted)


@triton.jit(do_not_specialize=["count"])
def finish_kernel(
    source: tl.tensor,
    target: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    segments: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    residual: tl.tensor,
    WIDTH: tl.constexpr,
    RELU: tl.constexpr,
    COMPACT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    slot = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    listed = tl.where(slot < count, slot, -1) if rows is None else tl.load(rows + slot, mask=slot < count, other=-1)
    if tl.max(listed) >= 0:
        row = tl.maximum(listed, 0)
        for start in range(0, WIDTH, COLUMNS):
            column = start + tl.arange(0, COLUMNS)
            wanted = (listed >= 0)[:, None] & (column < WIDTH)[None, :]
            value = tl.load(source + row[:, None] * WIDTH + column[None, :], mask=wanted)
            value = _epilogue(value, row, column, segments, scale, shift, residual, WIDTH, RELU)
            tl.store(target + (slot if COMPACT else row)[:, None] * WIDTH + column[None, :], value, mask=wanted)


@triton.jit
def chunk_moments_kernel(
    source: tl.tensor,
    bounds: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    chunk = tl.program_id(0)
    start, end = tl.load(bounds + chunk), tl.load(bounds + chunk + 1)
    row = start.to(tl.int64) + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = (row < end)[:, None] & (column < WIDTH)[None, :]
    value = tl.load(source + row[:, None] * WIDTH + column[None, :], mask=inside, other=0.0).to(tl.float32)
    mean = tl.sum(value, 0) / (end - start)
    centred = tl.where(inside, value - mean[None, :], 0.0)
    tl.store(means + chunk * WIDTH + column, mean, mask=column < WIDTH)
    tl.store(squares + chunk * WIDTH + column, tl.sum(centred * centred, 0), mask=column < WIDTH)


@triton.jit
def merge_moments_kernel(
    means: tl.tensor,
    squares: tl.tensor,
    bounds: tl.tensor,
    firsts: tl.tensor,
    mean_out: tl.tensor,
    rstd_out: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    CORRECTION: tl.constexpr,
    EPS: tl.constexpr,
    CHUNKS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    segment = tl.program_id(0)
    first, last = tl.load(firsts + segment), tl.load(firsts + segment + 1)
    member = tl.arange(0, COLUMNS) < GROUP
    column = tl.program_id(1) * GROUP + tl.arange(0, COLUMNS)
    seen, mean, square = 0.0, 0.0, 0.0
    while first < last:
        chunk = first + tl.arange(0, CHUNKS)
        inside = (chunk < last)[:, None] & member[None, :]
        size = tl.load(bounds + chunk + 1, mask=chunk < last) - tl.load(bounds + chunk, mask=chunk < last)
        weight = tl.where(inside, size[:, None], 0).to(tl.float32)
        at = chunk[:, None] * WIDTH + column[None, :]
        part = tl.load(means + at, mask=inside, other=0.0)
        count = tl.sum(weight)
        centre = tl.sum(weight * part) / count
        spread = tl.sum(tl.load(squares + at, mask=inside, other=0.0) + weight * (part - centre) * (part - centre))
        share = count / (seen + count)
        square += spread + (centre - mean) * (centre - mean) * seen * share
        mean += (centre - mean) * share
        seen += count
        first += CHUNKS
    tl.store(mean_out + segment * WIDTH + column, mean, mask=member)
    tl.store(rstd_out + segment * WIDTH + column, tl.rsqrt(square / tl.maximum(seen - CORRECTION, 1.0) + EPS), member)


def conv_tile(rows: int, outputs: int, itemsize: int) -> dict[str, int]:
    """Tile sizes within 99 KiB of shared memory. Short lists get short tiles, so that every multiprocessor has one."""
    columns = min(128, max(16, triton.next_power_of_2(outputs)))
    tall = rows > 50_000 and outputs > 128
    return {
        "ROWS": 128 if tall else 64,
        "COLUMNS": columns,
        "DEPTH": 128 // itemsize,
        "num_warps": 8 if tall else 4,
        "num_stages": 7,
    }


def conv(
    x: Tensor,
    out: Tensor,
    weight: Tensor,
    bias: Tensor,
    rows: Tensor,
    layout: Layout,
    scale: Tensor | None,
    shift: Tensor | None,
    residual: Tensor | None,
    relu: bool,
) -> None:
    """Gather, multiply by `[outputs, 9 * inputs]` weights and apply the epilogue, into `rows` of `out`."""
    tile = conv_tile(len(rows), len(weight), x.element_size())
    grid = (triton.cdiv(len(rows), tile["ROWS"]) * triton.cdiv(len(weight), tile["COLUMNS"]),)
    tables = layout.neighbours, layout.segments, scale, shift, residual
    conv_kernel[grid](x, out, weight, bias, rows, len(rows), *tables, x.shape[1], len(weight), relu, **tile)


def finish(
    x: Tensor,
    out: Tensor,
    rows: Tensor | None,
    layout: Layout,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    residual: Tensor | None = None,
    relu: bool = False,
    compact: bool = False,
) -> None:
    """Apply the epilogue to `rows` of `x` (all, if None), into the same rows of `out`, or end to end if `compact`."""
    count = len(x if rows is None else rows)
    if count:
        tables = layout.segments, scale, shift, residual
        finish_kernel[(triton.cdiv(count, 16),)](x, out, rows, count, *tables, x.shape[1], relu, compact, 16, 128)


def moments(x: Tensor, layout: Layout, groups: int, correction: int, eps: float) -> tuple[Tensor, Tensor]:
    """Each segment's group mean and inverse deviation, merged from centred moments so large means cost no precision."""
    bounds, firsts = layout.chunks
    width, group = x.shape[1], x.shape[1] // groups
    parts = [x.new_empty(len(bounds) - 1, width, dtype=torch.float32) for _ in range(2)]
    mean, rstd = (x.new_empty(len(firsts) - 1, width, dtype=torch.float32) for _ in range(2))
    chunk_moments_kernel[len(bounds) - 1, triton.cdiv(width, 64)](x, bounds, *parts, width, CHUNK_ROWS, 64)
    merge_moments_kernel[len(mean), groups](
        *parts, bounds, firsts, mean, rstd, width, group, correction, eps, 128, triton.next_power_of_2(group)
    )
    return mean, rstd
