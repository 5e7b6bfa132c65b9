"""Which images share a batch, and the loader that fetches them."""

import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from itertools import groupby, islice

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Sampler

from drone_ood.data.images import Resize, padded
from drone_ood.data.samples import DetectionDataset, SampleKey
from drone_ood.structures import Batch, Record


class TrainBatchSampler(Sampler[list[SampleKey]]):
    """Shuffled batches of like-shaped images, for `repeats` passes an epoch.

    Each sample has its own seed, so augmentation differs between workers, ranks and epochs, and does not depend on how
    many of them there are. `batch_size` counts all ranks, and each takes an equal part of every batch. Given each
    image's number in `domains`, batches take the domains in turn instead, so rare ones repeat.
    """

    def __init__(
        self,
        shapes: Sequence[tuple[int, int]],
        batch_size: int,
        repeats: int,
        seed: int,
        rank: int = 0,
        ranks: int = 1,
        domains: np.ndarray | None = None,
    ) -> None:
        self.kinds, self.domains = np.unique(shapes, axis=0, return_inverse=True)[1].ravel(), domains
        self.batch_size, self.repeats, self.seed = batch_size, repeats, seed
        self.shard = slice(rank * batch_size // ranks, (rank + 1) * batch_size // ranks)
        self.epoch, self.resumed_at = 0, (0, 0)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next iteration gives."""
        self.epoch = epoch

    def __len__(self) -> int:
        return self.repeats * -(-len(self.kinds) // self.batch_size)

    def __iter__(self) -> Iterator[list[SampleKey]]:
        # Lightning starts a resumed run's loader before it says which epoch it is in.
        epoch, done = max((self.epoch, 0), self.resumed_at)
        return islice(self._epoch(np.random.default_rng([self.seed, epoch])), done, None)

    def _epoch(self, random: np.random.Generator) -> Iterator[list[SampleKey]]:
        total = len(self) // self.repeats * self.batch_size
        for _ in range(self.repeats):
            order = random.permutation(len(self.kinds))
            if self.domains is None:
                order = np.resize(order, total)
                order = order[self.kinds[order].argsort(kind="stable")]
            else:
                turns = [np.resize(order[self.domains[order] == domain], total) for domain in np.unique(self.domains)]
                order = np.column_stack(turns).ravel()[:total]
            for batch in random.permutation(order.reshape(-1, self.batch_size)):
                yield list(map(SampleKey, batch.tolist(), random.integers(2**32, size=len(batch)).tolist()))[self.shard]


def evaluation_batches(records: Sequence[Record], resize: Resize, batch_size: int) -> list[list[SampleKey]]:
    """Every image once, batched only with images of the same padded shape.

    Padding enters the norms' statistics, so this is what keeps scores independent of the batch size.
    """
    shapes = [padded(resize.size(record.size)) for record in records]
    batches, batch_size = [], 1 if resize.native else batch_size
    for _, positions in groupby(sorted(range(len(records)), key=shapes.__getitem__), shapes.__getitem__):
        keys = [SampleKey(position) for position in positions]
        batches += [keys[start : start + batch_size] for start in range(0, len(keys), batch_size)]
    return sorted(batches)


def make_loader(
    dataset: DetectionDataset,
    order: TrainBatchSampler | list[list[SampleKey]],
    workers: int | str,
    device: torch.device,
) -> DataLoader[Batch]:
    """`workers="auto"` keeps a GPU fed, and leaves most cores to a model that runs on the CPU."""
    if isinstance(workers, str):
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        workers = min(cores // 4 if device.type == "cpu" else cores - 1, 8, len(order) // 4)
    # A spawned rank would spawn its workers too, and threads that their imports start would not block SIGTERM.
    if forks := workers and sys.platform == "linux":
        dataset.preload()
    return DataLoader(
        dataset,
        batch_size=None,
        sampler=order,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=device.type == "cuda",
        worker_init_fn=_start_worker,
        multiprocessing_context="fork" if forks else None,
        generator=torch.Generator(),  # or starting a loader would advance the random state that the masks draw from
    )


def _start_worker(_: int) -> None:
    cv2.setNumThreads(0)
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_exit_when_the_parent_says, daemon=True).start()


def _exit_when_the_parent_says() -> None:
    """A scheduler sends SIGTERM to a whole job. A worker that died of it would crash the run before it had saved."""
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
        pass
    os._exit(0)
