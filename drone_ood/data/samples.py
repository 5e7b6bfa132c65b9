"""From records to batches."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, get_worker_info

from drone_ood.data.images import Resize, padded, read_pixels
from drone_ood.structures import ANY_CLASS, PADDING, Batch, Record, Targets


class Sample(NamedTuple):
    """An image and its boxes. Ignored regions are among them, with a negative label, so they move alike."""

    pixels: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray

    def resized(self, resize: Resize) -> "Sample":
        """At the network's scale."""
        return Sample(resize(self.pixels), self.boxes / np.tile(resize.scale(self.pixels.shape[1::-1]), 2), self.labels)


Alter = Callable[[Sample, Resize, int], Sample]
"""Takes a sample at its own size and a seed, and gives it changed and resized."""


class SampleKey(NamedTuple):
    """Which record to load, and the seed of its augmentation."""

    position: int
    seed: int = 0


class DetectionDataset(Dataset[Batch]):
    """Loads a list of keys as one batch. `domains` numbers each record's domain.

    Up to `cache_gb` of decoded images stay in memory.
    """

    def __init__(
        self,
        records: Sequence[Record],
        resize: Resize,
        augment: Alter | None = None,
        domains: np.ndarray | None = None,
        cache_gb: float = 0.0,
    ) -> None:
        self.records, self.resize, self.augment, self.domains = records, resize, augment, domains
        self._cache: dict[int, np.ndarray] = {}
        self._room = cache_gb * 1e9

    def preload(self) -> None:
        """Fill the cache now, so that the workers that are forked afterwards share it."""
        with ThreadPoolExecutor() as pool:
            sizes = np.cumsum([3 * record.size[0] * record.size[1] for record in self.records] if self._room else [])
            fitting = range(sizes.searchsorted(self._room))
            self._cache, self._room = dict(enumerate(pool.map(lambda at: read_pixels(self.records[at]), fitting))), 0

    def _pixels(self, position: int, record: Record) -> np.ndarray:
        if position in self._cache:
            return self._cache[position]
        if (pixels := read_pixels(record)).nbytes < self._room and get_worker_info() is None:
            self._cache[position], self._room = pixels, self._room - pixels.nbytes
        return pixels

    def __getitem__(self, keys: Sequence[SampleKey]) -> Batch:
        samples, scales = [], []
        for position, seed in keys:
            record = self.records[position]
            labels = np.concatenate([record.labels, np.full(len(record.ignored), ANY_CLASS)])
            sample = Sample(self._pixels(position, record), np.vstack([record.boxes, record.ignored]), labels)
            samples.append(self.augment(sample, self.resize, seed) if self.augment else sample.resized(self.resize))
            scales.append(self.resize.scale(record.size))
        images, sizes = stack_images([sample.pixels for sample in samples])
        ids = [key.position for key in keys]
        domains = None if self.domains is None else torch.from_numpy(self.domains[ids])
        return Batch(images, sizes, torch.from_numpy(np.stack(scales)), _targets(samples), ids, domains)


def single_batch(pixels: np.ndarray, resize: Resize) -> Batch:
    """A batch of one image that has no labels."""
    record = Record("", pixels, (pixels.shape[1], pixels.shape[0]), np.zeros((0, 4)), np.zeros(0, np.int64))
    return DetectionDataset([record], resize)[[SampleKey(0)]]


def stack_images(images: Sequence[np.ndarray]) -> tuple[torch.Tensor, torch.Tensor]:
    """Pad images at the right and bottom into one channels-last tensor. Also returns their sizes."""
    sizes = np.array([image.shape[1::-1] for image in images])
    width, height = padded(sizes.max(0).tolist())
    stacked, blank = np.empty((len(images), height, width, 3), np.uint8), np.full((width, 3), PADDING, np.uint8)
    for canvas, image, (used_width, used_height) in zip(stacked, images, sizes, strict=True):
        canvas[:used_height, :used_width] = image
        canvas[used_height:], canvas[:used_height, used_width:] = blank, blank[used_width:]
    return torch.from_numpy(stacked).permute(0, 3, 1, 2), torch.from_numpy(sizes).float()


def _targets(samples: Sequence[Sample]) -> Targets:
    boxes = torch.from_numpy(np.vstack([sample.boxes for sample in samples])).float()
    labels = torch.from_numpy(np.concatenate([sample.labels for sample in samples])).long()
    batch_idx = torch.from_numpy(np.repeat(range(len(samples)), [len(sample.labels) for sample in samples]))
    is_gt = labels >= 0
    return Targets(boxes[is_gt], labels[is_gt], batch_idx[is_gt], boxes[~is_gt], batch_idx[~is_gt])
