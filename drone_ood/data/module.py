"""The DataModule for any dataset."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from lightning import LightningDataModule
from torch.utils.data import DataLoader

from drone_ood.data.augment import Augment
from drone_ood.data.images import Fit, padded
from drone_ood.data.loading import TrainingOrder, make_loader, scoring_order
from drone_ood.data.samples import Batches
from drone_ood.data.splits import Splits
from drone_ood.errors import InputError, require_count
from drone_ood.structures import SIZE_MULTIPLE, Batch


class DetectionData(LightningDataModule):
    """Every part of the dataset is read at once, so bad input fails before training starts."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__()
        data = settings["data"]
        self.seed, self.workers = settings["seed"], data["workers"]
        self.batch_size = require_count(data["batch_size"], "data.batch_size")
        self.repeats = require_count(data["repeats"], "data.repeats")
        crop = data["crop"] if data["tile"] is None else require_count(data["tile"], "data.tile", SIZE_MULTIPLE)
        self.fit, self.augment = Fit.of(data), Augment(data["augment"], crop)
        self.splits = Splits(settings)
        self.source = self.splits.source
        self.train_records, self.val_records = self.splits.for_training
        self.scores_apart = self.val_records is not self.splits.scored
        """Whether the reported scores come from other images than those that choose the checkpoint."""
        self.domains, self.domain_numbers = np.unique(self.train_records.columns["domain"], return_inverse=True)
        self.balanced = len(self.domains) > 1 and (self.splits.shift is not None or settings["ood"]["name"] != "erm")
        self.position: tuple[int, int] = (0, 0)
        """The epoch and batch that training starts at."""
        if not self.splits.is_labelled:
            raise InputError(f"data.split={data['split']} has no annotations to score against.")

    def train_dataloader(self) -> DataLoader[Batch]:
        assert self.trainer is not None
        rank, ranks = self.trainer.global_rank, self.trainer.world_size
        if self.batch_size % ranks:
            raise InputError(f"data.batch_size={self.batch_size} counts all devices, so {ranks} must divide it.")
        crop, sizes = self.augment.crop, self.train_records.columns["size"].tolist()
        shapes = [(crop, crop) if crop else padded(self.fit.size(size)) for size in sizes]
        balance = self.domain_numbers if self.balanced else None
        order = TrainingOrder(shapes, self.batch_size, self.repeats, self.seed, rank, ranks, balance)
        order.resumed_at = self.position
        batches = Batches(self.train_records, self.fit, self.augment, self.domain_numbers)
        return make_loader(batches, order, self.workers, self.trainer.strategy.root_device)

    def val_dataloader(self) -> DataLoader[Batch]:
        assert self.trainer is not None and self.val_records is not None
        rank, ranks = self.trainer.global_rank, self.trainer.world_size
        order = scoring_order(self.val_records, self.fit, self.batch_size // ranks)
        # Every rank gets as many batches as the others. The metrics count a repeated image once.
        order = (order * ranks)[: len(order) + -len(order) % ranks][rank::ranks]
        return make_loader(Batches(self.val_records, self.fit), order, self.workers, self.trainer.strategy.root_device)
