"""Datasets by name."""

from collections.abc import Callable, Mapping
from typing import Any

from drone_ood.data.demo import DemoScenes
from drone_ood.data.source import Source
from drone_ood.data.visdrone import VisDrone
from drone_ood.errors import choose

SOURCES: dict[str, Callable[[Mapping[str, Any]], Source]] = {
    "demo": lambda data: DemoScenes(data["scenes"], data["root"]),
    "visdrone": lambda data: VisDrone(data["root"], data["url"]),
}


def open_source(data: Mapping[str, Any]) -> Source:
    """The dataset that the `data` settings describe."""
    return choose(SOURCES, data["name"], "data")(data)
