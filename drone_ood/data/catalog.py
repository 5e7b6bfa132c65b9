"""Datasets by name."""

from collections.abc import Callable

from drone_ood.data.readers.bdd100k import BDD100K
from drone_ood.data.readers.coco import CocoFolder
from drone_ood.data.readers.demo import DemoScenes
from drone_ood.data.readers.mot import MotFolder
from drone_ood.data.readers.table import CsvTable
from drone_ood.data.readers.uavdt import UAVDT
from drone_ood.data.readers.visdrone import VisDrone
from drone_ood.data.readers.voc import VocFolder
from drone_ood.data.readers.yolo import YoloFolder
from drone_ood.data.source import Source

SOURCES: dict[str, Callable[..., Source]] = {
    "demo": DemoScenes,
    "visdrone": VisDrone,
    "uavdt": UAVDT,
    "bdd100k": BDD100K,
    "coco": CocoFolder,
    "yolo": YoloFolder,
    "csv": CsvTable,
    "mot": MotFolder,
    "voc": VocFolder,
}
"""Each takes `data.root`, and then its own settings."""
