"""Greedy NMS as one Triton kernel.

torchvision's CUDA NMS waits for the host and handles one image at a time, which would cost more than the sparse head.
Here each image has one program. It takes candidates a block at a time, tests them against the boxes kept, settles
the block's own conflicts by iterating to the fixed point, and stops at the score threshold or when the output is full.
"""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _fields(rows: tl.tensor, valid: tl.tensor) -> tl.tuple:
    return (
        tl.load(rows, mask=valid, other=0.0),
        tl.load(rows + 1, mask=valid, other=0.0),
        tl.load(rows + 2, mask=valid, other=0.0),
        tl.load(rows + 3, mask=valid, other=0.0),
        tl.load(rows + 5, mask=valid, other=-1.0),
    )


@triton.jit
def _clashes(first: tl.tuple, second: tl.tuple, iou: tl.tensor) -> tl.tensor:
    width = tl.minimum(first[2][:, None], second[2][None, :]) - tl.maximum(first[0][:, None], second[0][None, :])
    height = tl.minimum(first[3][:, None], second[3][None, :]) - tl.maximum(first[1][:, None], second[1][None, :])
    shared = tl.maximum(width, 0.0) * tl.maximum(height, 0.0)
    first_area = (first[2] - first[0]) * (first[3] - first[1])
    second_area = (second[2] - second[0]) * (second[3] - second[1])
    union = first_area[:, None] + second_area[None, :] - shared
    return (shared > iou * union) & (first[4][:, None] == second[4][None, :])


@triton.jit(do_not_specialize=["count", "limit"])
def nms_kernel(
    candidates: tl.tensor,
    kept: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    min_score: tl.tensor,
    iou: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    candidates += tl.program_id(0) * count * 6
    kept += tl.program_id(0) * limit * 6
    lane = tl.arange(0, BLOCK)
    start, filled = 0, 0
    while (start < count) & (filled < limit):
        rows, listed = candidates + (start + lane) * 6, start + lane < count
        block, score = _fields(rows, listed), tl.load(rows + 4, mask=listed, other=0.0)
        eligible = (score > min_score) & (block[2] > block[0]) & (block[3] > block[1])
        beaten = tl.zeros((BLOCK, BLOCK), tl.int1)
        earlier = 0
        while earlier < filled:
            beaten |= _clashes(block, _fields(kept + (earlier + lane) * 6, earlier + lane < filled), iou)
            earlier += BLOCK
        eligible &= tl.max(beaten.to(tl.int32), 1) == 0

        rivals = _clashes(block, block, iou) & (lane[None, :] < lane[:, None])
        alive, changes = eligible, 1
        while changes > 0:
            survives = eligible & (tl.max((rivals & alive[None, :]).to(tl.int32), 1) == 0)
            changes = tl.sum((survives != alive).to(tl.int32))
            alive = survives

        slot = filled + tl.cumsum(alive.to(tl.int32)) - 1
        for field in tl.static_range(6):
            tl.store(kept + slot * 6 + field, tl.load(rows + field, mask=listed), mask=alive & (slot < limit))
        filled += tl.sum(alive.to(tl.int32))
        start = tl.where(tl.min(score) > min_score, start + BLOCK, count)
        tl.debug_barrier()


def suppress(candidates: Tensor, kept: Tensor, min_score: float, iou: float) -> None:
    """Write each image's survivors to the first rows of `kept`."""
    sizes = candidates.shape[1], kept.shape[1]
    nms_kernel[(len(kept),)](candidates.contiguous(), kept, *sizes, float(min_score), float(iou), 128, num_warps=16)
