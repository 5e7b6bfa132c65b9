"""Datasets by name."""

from collections.abc import Callable, Mapping
from typing import Any

from drone_ood.data.readers.bdd100k import BDD100K
from drone_ood.data.readers.coco import CocoFolder
from drone_ood.data.readers.demo import DemoScenes
from drone_ood.data.readers.uavdt import UAVDT
from drone_ood.data.readers.visdrone import VisDrone
from drone_ood.data.readers.yolo import YoloFolder
from drone_ood.data.source import Source
from drone_ood.errors import choose

SOURCES: dict[str, Callable[[Mapping[str, Any]], Source]] = {
    "demo": lambda data: DemoScenes(data["scenes"], data["root"], data["bias"]),
    "visdrone": lambda data: VisDrone(data["root"], data["url"]),
    "uavdt": lambda data: UAVDT(data["root"], data["frame_stride"]),
    "bdd100k": lambda data: BDD100K(data["root"]),
    "coco": lambda data: CocoFolder(data["root"]),
    "yolo": lambda data: YoloFolder(data["root"]),
}


def open_source(data: Mapping[str, Any]) -> Source:
    """The dataset that the `data` settings describe."""
    return choose(SOURCES, data["name"], "data")(data)
