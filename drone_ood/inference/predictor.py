"""Images in, boxes out."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from drone_ood.inference.fusion import fuse_backbone
from drone_ood.inference.graphs import GraphCache
from drone_ood.models.backbones.pretrained import Backbone
from drone_ood.models.detectors.base import Detector
from drone_ood.models.necks.folded_fpn import FoldedFPN
from drone_ood.models.necks.fpn import FPN
from drone_ood.sparse import backend
from drone_ood.sparse.conv import break_even
from drone_ood.structures import Batch, Detections


class Found(NamedTuple):
    """The result for one image, on the CPU."""

    detections: Detections
    """In the original image's pixels."""
    masks: Tensor | None
    """`[branches, positions]`: what the head computed. None for a dense head."""

    @property
    def active(self) -> float:
        """The share of positions that the head computed."""
        return 1.0 if self.masks is None else int(self.masks.count_nonzero()) / self.masks.numel()


@torch.no_grad()
def optimise(model: Detector, device: torch.device, half: bool) -> Detector:
    """A copy of `model` for inference alone, with its norms and neck folded."""
    model = copy.deepcopy(model).to(device).eval()
    if isinstance(model.backbone, Backbone):
        model.backbone.body = fuse_backbone(model.backbone.body, cudnn=half and backend.has_kernels(device))
    if isinstance(model.neck, FPN) and FoldedFPN.pays(model.neck):
        model.neck = FoldedFPN(model.neck)
    if half:  # the head's norms and all decoding stay in single precision
        layers = [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
        for part in (model.backbone, model.neck, *layers):
            part.half()
    model.to(memory_format=torch.channels_last)
    return model.requires_grad_(False)


class Predictor:
    """Runs a snapshot of `model` on `device`. On CUDA it uses graphs, and half precision unless `half=False`."""

    def __init__(self, model: Detector, device: torch.device, half: bool = True) -> None:
        self.device, self.half = device, half and device.type == "cuda"
        self.model = optimise(model, device, self.half)
        self.graphs = GraphCache(self.model, device) if backend.has_kernels(device) and model.fixed_shapes else None

    @torch.no_grad()
    def __call__(self, batch: Batch) -> list[Found]:
        head = self.model.head
        with torch.autocast(self.device.type, enabled=False):
            if self.graphs:
                with torch.cuda.device(self.device):
                    rows, masks = self.graphs(batch.images, batch.sizes, variant=head.crowded)
            else:
                rows, masks = self.model(batch.images.to(self.device), batch.sizes.to(self.device))
        rows, masks = rows.cpu(), None if masks is None else masks.cpu()
        boxes, counts = rows[..., :4] * batch.scales.cpu().repeat(1, 2)[:, None], rows[..., 4].count_nonzero(1).tolist()
        found = [
            Found(
                Detections(boxes[at, :count], rows[at, :count, 4], rows[at, :count, 5].long()),
                None if masks is None else masks[:, at],
            )
            for at, count in enumerate(counts)
        ]
        active = sum(result.active for result in found) / len(found)
        head.crowded = masks is not None and active > break_even(head.width, self.device)
        return found
