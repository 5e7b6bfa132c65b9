"""Per-class non-maximum suppression for a batch, with a result of fixed shape."""

from torch import Tensor

from drone_ood.boxes import nms
from drone_ood.sparse import backend


def suppress(candidates: Tensor, min_score: float, iou: float, limit: int) -> Tensor:
    """Reduce `[batch, n, 6]` rows of box, score and label, best first, to `[batch, limit, 6]` padded with zeros.

    Boxes without area, such as those that lay wholly in the padding, are dropped.
    """
    kept = candidates.new_zeros(len(candidates), limit, 6)
    if backend.runs_kernels(candidates):
        from drone_ood.models.detectors import nms_kernel

        nms_kernel.suppress(candidates, kept, min_score, iou)
        return kept
    for rows, out in zip(candidates, kept, strict=True):
        rows = rows[(rows[:, 4] > min_score) & (rows[:, 2:4] > rows[:, :2]).all(1)]
        order = nms(rows[:, :4], rows[:, 4], rows[:, 5], iou)[:limit]
        out[: len(order)] = rows[order]
    return kept
