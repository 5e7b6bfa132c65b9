"""The DataModule for any dataset."""

import numpy as np
from lightning import LightningDataModule
from torch.utils.data import DataLoader

from drone_ood.data.augment import Augment
from drone_ood.data.images import Resize, padded
from drone_ood.data.loading import TrainBatchSampler, evaluation_batches, make_loader
from drone_ood.data.samples import DetectionDataset
from drone_ood.data.splits import Splits
from drone_ood.data.zoom import ZoomCrop
from drone_ood.errors import InputError
from drone_ood.structures import Batch


class DetectionData(LightningDataModule):
    """Every part of the dataset is read at once, so bad input fails before training starts."""

    def __init__(self, splits: Splits, seed: int, balance_domains: bool = False) -> None:
        super().__init__()
        self.splits, self.source, self.config, self.seed = splits, splits.source, (config := splits.data), seed
        self.train_records, self.val_records = splits.for_training
        self.resize, self.augment = Resize.of(config), Augment(config.augment, config.tile or config.crop)
        if config.augment == "zoom":
            labels = np.concatenate([record.labels for record in self.train_records])
            self.augment = ZoomCrop(self.augment.crop, np.bincount(labels, minlength=len(self.source.class_names)))
        self.has_separate_test = self.val_records is not self.splits.scored
        """Whether the reported scores come from other images than those that choose the checkpoint."""
        self.domains, self.domain_numbers = np.unique(self.train_records.columns["domain"], return_inverse=True)
        self.balanced = len(self.domains) > 1 and (self.splits.shift is not None or balance_domains)
        self.position: tuple[int, int] = (0, 0)
        """The epoch and batch that training starts at."""
        if not self.splits.is_labelled:
            raise InputError(f"data.split={config.split} has no annotations to score against.")

    def train_dataloader(self) -> DataLoader[Batch]:
        assert self.trainer is not None
        rank, ranks = self.trainer.global_rank, self.trainer.world_size
        if self.config.batch_size % ranks:
            raise InputError(f"data.batch_size={self.config.batch_size} counts all devices, so {ranks} must divide it.")
        crop, sizes = self.augment.crop, self.train_records.columns["size"].tolist()
        shapes = [(crop, crop) if crop else padded(self.resize.size(size)) for size in sizes]
        balance = self.domain_numbers if self.balanced else None
        order = TrainBatchSampler(shapes, self.config.batch_size, self.config.repeats, self.seed, rank, ranks, balance)
        order.resumed_at = self.position
        batches = DetectionDataset(
            self.train_records, self.resize, self.augment, self.domain_numbers, self.config.cache_gb
        )
        return make_loader(batches, order, self.config.workers, self.trainer.strategy.root_device)

    def val_dataloader(self) -> DataLoader[Batch]:
        assert self.trainer is not None and self.val_records is not None
        rank, ranks = self.trainer.global_rank, self.trainer.world_size
        order = evaluation_batches(self.val_records, self.resize, self.config.batch_size // ranks)
        # Every rank gets as many batches as the others. The metrics count a repeated image once.
        order = (order * ranks)[: len(order) + -len(order) % ranks][rank::ranks]
        return make_loader(
            DetectionDataset(self.val_records, self.resize),
            order,
            self.config.workers,
            self.trainer.strategy.root_device,
        )
