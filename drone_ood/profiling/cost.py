"""Counting multiply-accumulates, which the CEASC paper calls FLOPs."""

import torch
from torch.utils.flop_counter import FlopCounterMode

from drone_ood.models.detectors.base import Detector
from drone_ood.sparse.backend import gather_only
from drone_ood.structures import Batch


def count_gmac(model: Detector, batch: Batch) -> float:
    """Billions of multiply-accumulates for an average image of `batch`, counted as the model runs on its real masks.

    Give it the model as trained, before any folding, to get figures that compare with the paper's.
    """
    device = model.stride_table.device
    with torch.no_grad(), gather_only(), FlopCounterMode(display=False) as counter:
        model.eval()(batch.images.to(device), batch.sizes.to(device))
    return counter.get_total_flops() / 2e9 / len(batch.images)
