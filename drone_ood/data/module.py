"""The DataModule for any dataset."""

from collections.abc import Mapping
from typing import Any

from lightning import LightningDataModule
from torch.utils.data import DataLoader

from drone_ood.data.augment import Augment
from drone_ood.data.catalog import open_source
from drone_ood.data.images import Fit, padded
from drone_ood.data.loading import TrainingOrder, make_loader, scoring_order
from drone_ood.data.samples import Batches
from drone_ood.errors import InputError, require_count
from drone_ood.structures import Batch


class DetectionData(LightningDataModule):
    """Trains on the train split and scores on `data["split"]`. Both are read at once, so bad input fails early."""

    def __init__(self, data: Mapping[str, Any], seed: int) -> None:
        super().__init__()
        self.seed, self.workers = seed, data["workers"]
        self.batch_size = require_count(data["batch_size"], "data.batch_size")
        self.repeats = require_count(data["repeats"], "data.repeats")
        self.fit, self.augment = Fit(data["image_size"]), Augment(data["augment"], data["crop"])
        self.source = open_source(data)
        if not self.source.is_labelled(data["split"]):
            raise InputError(f"data.split={data['split']} has no annotations to validate on.")
        self.train_records, self.val_records = self.source.read("train"), self.source.read(data["split"])

    def train_dataloader(self) -> DataLoader[Batch]:
        assert self.trainer is not None
        rank, ranks = self.trainer.global_rank, self.trainer.world_size
        if self.batch_size % ranks:
            raise InputError(f"data.batch_size={self.batch_size} counts all devices, so {ranks} must divide it.")
        crop = self.augment.crop
        shapes = [(crop, crop) if crop else padded(self.fit.size(record.size)) for record in self.train_records]
        order = TrainingOrder(shapes, self.batch_size, self.repeats, self.seed, rank, ranks)
        batches = Batches(self.train_records, self.fit, self.augment)
        return make_loader(batches, order, self.workers, self.trainer.strategy.root_device)

    def val_dataloader(self) -> DataLoader[Batch]:
        assert self.trainer is not None
        rank, ranks = self.trainer.global_rank, self.trainer.world_size
        order = scoring_order(self.val_records, self.fit, self.batch_size // ranks)[rank::ranks]
        return make_loader(Batches(self.val_records, self.fit), order, self.workers, self.trainer.strategy.root_device)
