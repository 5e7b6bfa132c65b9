"""Importing optional packages, and packages that bring along more than is wanted."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from drone_ood.errors import InputError

_EXTRAS = {
    "onnx": ("onnx", "onnxscript", "onnxruntime"),
    "openvino": ("openvino",),
    "maps": ("rasterio",),
    "supervision": ("supervision",),
}


def require(extra: str, purpose: str) -> None:
    """Refuse early if one of this package's extras is not installed."""
    if missing := [name for name in _EXTRAS[extra] if not find_spec(name)]:
        raise InputError(f"{purpose} needs more packages: pip install {' '.join(missing)}")


@contextmanager
def _hidden(name: str) -> Iterator[None]:
    """Make a module that is not loaded yet look as if it were not installed."""
    is_loaded = name in sys.modules
    sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if not is_loaded:
            del sys.modules[name]


def import_timm() -> Any:
    """timm, without the W&B that its own training script would use."""
    with _hidden("wandb"):
        return import_module("timm")


def import_openvino() -> Any:
    """OpenVINO's runtime, without its converter, which sends a usage event when it is imported."""
    require("openvino", "OpenVINO")
    with _hidden("openvino.tools.ovc"):
        return import_module("openvino")
