"""Images in, boxes out."""

import logging
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from drone_ood.boxes import one_for_each_object
from drone_ood.data.images import Resize
from drone_ood.data.samples import stack_images
from drone_ood.inference.placement import LevelMasks, coverage, reached
from drone_ood.inference.tiles import merge_tiles, tile_windows
from drone_ood.structures import SIZE_MULTIPLE, Batch, Detections, MaskStats

log = logging.getLogger(__name__)

_TILE_PIXELS_AT_ONCE = 2**21


class Prediction(NamedTuple):
    """The result for one image, on the CPU."""

    detections: Detections
    """Boxes are in the original image's pixels."""
    masks: Tensor | None
    """`[branches, positions]`: what the head computed. None if that is everything, or is not known."""
    active: float
    """The ratio of positions that the head computed."""


class Predictor:
    """Detects in batches that `resize` prepared. With a `tile`, it merges what it finds in squares of that side."""

    def __init__(
        self, device: torch.device, resize: Resize, tile: int | None, nms_iou: float, under_protocol: bool
    ) -> None:
        self.device, self.resize, self.tile, self.nms_iou = device, resize, tile, nms_iou
        self.under_protocol = under_protocol
        """Whether a benchmark's usual limits on the boxes of an image hold. Otherwise none bites in silence."""
        self.window = tile or max(resize.short // SIZE_MULTIPLE, 1) * SIZE_MULTIPLE
        """The side of the squares in which it reads a mosaic."""
        self._warned: set[str] = set()

    def warn_of_cap(self, key: str, advice: str = "Raise it") -> None:
        """Say, once, that a limit has dropped boxes."""
        if not self.under_protocol and key not in self._warned:
            log.warning("An image has reached %s, so objects may be missing. %s.", key, advice)
        self._warned.add(key)

    def objects(self, batch: Batch) -> Prediction:
        """The prediction for a batch of one image, with one box for each object: that of its likeliest class."""
        found = [self.one_box_each(result) for part in self.inputs(batch) for result in self.run(part)]
        return (found if self.tile is None else self._merged(batch, found, by_class=False))[0]

    def one_box_each(self, found: Prediction) -> Prediction:
        """`found` with only each object's likeliest class."""
        boxes, scores, _ = found.detections
        return found._replace(detections=found.detections.take(one_for_each_object(boxes, scores, self.nms_iou)))

    def run(self, batch: Batch) -> list[Prediction]:
        """One pass of the network, with no tiling."""
        raise NotImplementedError

    def level_masks(self, batch: Batch, image: int, found: Prediction) -> list[LevelMasks]:
        """Where the masks that were `found` for one image of `batch` lie. Empty if there are none."""
        return []

    def coverage(self, batch: Batch, found: Prediction) -> np.ndarray | None:
        """For a batch of one image, a coarse map of where the head computed anything, if that is known."""
        levels, (width, height) = self.level_masks(batch, 0, found), batch.sizes[0].int().tolist()
        return coverage(levels, (width, height)) if levels else None

    def for_scoring(self, batch: Batch) -> Iterator[tuple[int, Detections, MaskStats]]:
        """Each image's position in its split, its detections, and what its masks did."""
        boxes, batch_idx = batch.targets.boxes.cpu(), batch.targets.batch_idx.cpu()
        for at, (image, found) in enumerate(zip(batch.ids, self(batch), strict=True)):
            levels = self.level_masks(batch, at, found)
            objects = reached(levels, boxes[batch_idx == at].numpy()) if levels else None
            yield image, found.detections, MaskStats(found.active, objects)

    def __call__(self, batch: Batch) -> list[Prediction]:
        found = [result for part in self.inputs(batch) for result in self.run(part)]
        return found if self.tile is None else self._merged(batch, found, by_class=True)

    def _merged(self, batch: Batch, found: list[Prediction], by_class: bool) -> list[Prediction]:
        assert self.tile is not None
        merged = []
        for width, height in batch.sizes.int().tolist():
            windows = tile_windows((width, height), self.tile)
            parts, found = found[: len(windows)], found[len(windows) :]
            detections = merge_tiles(
                [part.detections for part in parts], windows, (width, height), self.nms_iou, by_class
            )
            masks = [part.masks for part in parts if part.masks is not None]
            merged.append(
                Prediction(detections, torch.cat(masks, 1) if masks else None, fmean(part.active for part in parts))
            )
        return merged

    def inputs(self, batch: Batch) -> Iterator[Batch]:
        """The network's inputs for `batch`: itself, or a few of its tiles at a time."""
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
