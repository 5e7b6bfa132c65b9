"""Images in, boxes out."""

import copy
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from drone_ood.data.samples import stack_images
from drone_ood.devices import allows_half, choose_device, make_current
from drone_ood.errors import require_count
from drone_ood.inference.fusion import fuse_backbone
from drone_ood.inference.graphs import GraphCache
from drone_ood.inference.placement import Placed, coverage, place, reached
from drone_ood.inference.tiles import merge_tiles, tile_windows
from drone_ood.models.backbones.features import Backbone
from drone_ood.models.build import Settings
from drone_ood.models.detectors.base import Detector
from drone_ood.models.necks.folded_fpn import FoldedFPN
from drone_ood.models.necks.fpn import FPN
from drone_ood.sparse import backend
from drone_ood.sparse.conv import break_even
from drone_ood.structures import SIZE_MULTIPLE, Batch, Detections, MaskUse

_TILE_PIXELS_AT_ONCE = 2**21


class Found(NamedTuple):
    """The result for one image, on the CPU."""

    detections: Detections
    """In the original image's pixels."""
    masks: Tensor | None
    """`[branches, positions]`: what the head computed. None if that is everything, or is not known."""
    active: float
    """The share of positions that the head computed."""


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


class BasePredictor:
    """Detects in batches. With a `tile`, it cuts each image into squares of that side and merges what it finds."""

    def __init__(self, device: torch.device, tile: int | None, nms_iou: float) -> None:
        self.device, self.nms_iou = device, nms_iou
        self.tile = None if tile is None else require_count(tile, "data.tile", SIZE_MULTIPLE)

    def run(self, batch: Batch) -> list[Found]:
        """One pass of the network, with no tiling."""
        raise NotImplementedError

    def placed(self, batch: Batch, image: int, found: Found) -> list[Placed]:
        """Where the masks that were `found` for one image of `batch` lie. Empty if there are none."""
        return []

    def coverage(self, batch: Batch, found: Found) -> np.ndarray | None:
        """For a batch of one image, a coarse map of where the head computed anything, if that is known."""
        levels, (width, height) = self.placed(batch, 0, found), batch.sizes[0].int().tolist()
        return coverage(levels, (width, height)) if levels else None

    def for_scoring(self, batch: Batch) -> Iterator[tuple[int, Detections, MaskUse]]:
        """Each image's position in its split, its detections, and what its masks did."""
        boxes, owners = batch.targets.boxes.cpu(), batch.targets.owners.cpu()
        for at, (image, found) in enumerate(zip(batch.ids, self(batch), strict=True)):
            levels = self.placed(batch, at, found)
            objects = reached(levels, boxes[owners == at].numpy()) if levels else None
            yield image, found.detections, MaskUse(found.active, objects)

    def __call__(self, batch: Batch) -> list[Found]:
        found = [result for part in self.inputs(batch) for result in self.run(part)]
        if self.tile is None:
            return found
        merged = []
        for width, height in batch.sizes.int().tolist():
            windows = tile_windows((width, height), self.tile)
            parts, found = found[: len(windows)], found[len(windows) :]
            detections = merge_tiles([part.detections for part in parts], windows, (width, height), self.nms_iou)
            masks = [part.masks for part in parts if part.masks is not None]
            merged.append(
                Found(detections, torch.cat(masks, 1) if masks else None, fmean(part.active for part in parts))
            )
        return merged

    def inputs(self, batch: Batch) -> Iterator[Batch]:
        """What the network is given for `batch`: itself, or a few of its tiles at a time."""
        if self.tile is None:
            yield batch
            return
        step = max(1, _TILE_PIXELS_AT_ONCE // self.tile**2)
        for image, (width, height) in zip(batch.images.cpu(), batch.sizes.int().tolist(), strict=True):
            pixels, windows = image.permute(1, 2, 0).numpy(), tile_windows((width, height), self.tile)
            for start in range(0, len(windows), step):
                images, sizes = stack_images(
                    [pixels[y:low, x:right] for x, y, right, low in windows[start : start + step]]
                )
                yield batch._replace(images=images, sizes=sizes, scales=torch.ones_like(sizes))


class Predictor(BasePredictor):
    """Runs a snapshot of `model` on `device`. On CUDA it uses graphs, and half precision unless `half=False`."""

    def __init__(self, model: Detector, device: torch.device, half: bool = True, tile: int | None = None) -> None:
        super().__init__(device, tile, model.nms_iou)
        make_current(device)
        with torch.autocast(device.type, enabled=False):  # or validation would fold the weights in half precision
            self.model = optimise(model, device, half and device.type == "cuda")
        self.graphs = GraphCache(self.model, device) if backend.has_kernels(device) and model.fixed_shapes else None

    @staticmethod
    def of(model: Detector, settings: Settings, device: torch.device | None = None) -> "Predictor":
        """The predictor that a command's settings ask for."""
        trainer = settings["trainer"]
        return Predictor(
            model, device or choose_device(trainer), allows_half(trainer["precision"]), settings["data"]["tile"]
        )

    def placed(self, batch: Batch, image: int, found: Found) -> list[Placed]:
        if found.masks is None:
            return []
        width, height = batch.images.shape[:1:-1] if self.tile is None else batch.sizes[image].int().tolist()
        return list(place(found.masks, (width, height), self.model.strides, self.tile))

    @torch.no_grad()
    def run(self, batch: Batch) -> list[Found]:
        head = self.model.head
        make_current(self.device)
        with torch.autocast(self.device.type, enabled=False):
            if self.graphs:
                rows, masks = self.graphs(batch.images, batch.sizes, variant=head.crowded)
            else:
                rows, masks = self.model(batch.images.to(self.device), batch.sizes.to(self.device))
        rows, masks = rows.cpu(), None if masks is None else masks.cpu()
        boxes, counts = rows[..., :4] * batch.scales.cpu().repeat(1, 2)[:, None], rows[..., 4].count_nonzero(1).tolist()
        found = [
            Found(
                Detections(boxes[at, :count], rows[at, :count, 4], rows[at, :count, 5].long()),
                None if masks is None else masks[:, at],
                1.0 if masks is None else int(masks[:, at].count_nonzero()) / masks[:, at].numel(),
            )
            for at, count in enumerate(counts)
        ]
        active = sum(result.active for result in found) / len(found)
        head.crowded = masks is not None and active > break_even(head.width, self.device)
        return found
