"""The loader on one core, on the VisDrone folder that `DRONE_OOD_VISDRONE` names."""

import os
from itertools import islice
from pathlib import Path
from time import perf_counter

import cv2
import torch

from drone_ood.data.augment import Augment
from drone_ood.data.images import Resize, padded
from drone_ood.data.loading import TrainBatchSampler
from drone_ood.data.readers.visdrone import VisDrone
from drone_ood.data.samples import DetectionDataset


def loader(device: torch.device, folder: Path) -> dict[str, float]:
    """Seconds to read the train split, and augmented images a second at 1333x800."""
    if "DRONE_OOD_VISDRONE" not in os.environ:
        print("Skipped: set DRONE_OOD_VISDRONE to a VisDrone folder.")
        return {}
    cv2.setNumThreads(0)
    start = perf_counter()
    records, resize = VisDrone(os.environ["DRONE_OOD_VISDRONE"]).read("train"), Resize([1333, 800])
    reading = perf_counter() - start
    batches = DetectionDataset(records, resize, Augment("paper"))
    order = TrainBatchSampler([padded(resize.size(record.size)) for record in records], 4, 1, seed=0)
    start = perf_counter()
    images = sum(len(batches[picks].ids) for picks in islice(order, 100))
    rate = images / (perf_counter() - start)
    return {f"index of {len(records)} images/seconds": reading, "paper augmentation/images per second": rate}
