"""A one-stage detector as `torch.export` can follow it, for any input size and without branching on a mask."""

import torch
from torch import Tensor, nn

from drone_ood.models.detectors.base import Detector
from drone_ood.models.heads.base import HeadOutput
from drone_ood.models.heads.ceasc import CEASCHead
from drone_ood.sparse.conv import ActiveRows, TracedRows
from drone_ood.sparse.dense import thin_conv
from drone_ood.sparse.layout import Layout


class TracedDetector(nn.Module):
    """From one padded image to its candidates for NMS.

    With a `budget`, each branch computes that many positions at most, the likeliest first, so every shape is fixed.
    """

    def __init__(self, model: Detector, budget: int | None) -> None:
        super().__init__()
        self.model, self.budget = model, budget

    def forward(self, images: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`[1, candidates, 6]` rows, the active share, and how many wanted positions the budget left out."""
        levels, head = self.model.pyramid(images.float()), self.model.head
        if self.budget is not None and isinstance(head, CEASCHead):
            output, overflow = _within_budget(head, levels, self.budget)
        else:
            output, overflow = head(levels), sizes.new_zeros(())
        active = sizes.new_ones(()) if output.masks is None else output.masks.float().mean()
        return self.model.decode(output, levels, sizes), active, overflow.long()


def _within_budget(head: CEASCHead, levels: list[Tensor], budget: int) -> tuple[HeadOutput, Tensor]:
    layout = Layout.of(levels)
    x, missed = layout.pack(levels), []
    lists: list[tuple[Tensor, ActiveRows]] = []
    for conv in head.mask_convs():
        logits = thin_conv(x, layout, conv) - head.cut
        best, chosen = logits.topk(min(budget, layout.rows))
        kept = torch.zeros_like(logits).index_put((chosen,), (best >= 0).float())
        lists.append((kept > 0, TracedRows(chosen, layout, best >= 0)))
        missed.append((logits >= 0).float().sum() - kept.sum())
    return head.infer(x, layout, lists), torch.stack(missed).sum()
