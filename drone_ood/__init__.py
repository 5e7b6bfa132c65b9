"""Object detectors that are fast on drone imagery. Each command is a function here, and `load` opens a model."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from drone_ood.errors import InputError

if TYPE_CHECKING:
    from drone_ood.api.benchmark import benchmark
    from drone_ood.api.evaluate import evaluate
    from drone_ood.api.export import export
    from drone_ood.api.inspect import inspect
    from drone_ood.api.load import load
    from drone_ood.api.model import Model
    from drone_ood.api.predict import predict
    from drone_ood.api.report import report
    from drone_ood.api.run_folder import Run
    from drone_ood.api.train import train
    from drone_ood.config.registry import register
    from drone_ood.reporting.result import Result

__all__ = ["InputError", "Model", "Result", "Run", "load", "register"]
__all__ += ["benchmark", "evaluate", "export", "inspect", "predict", "report", "train"]

_HOMES = {
    "Model": "api.model",
    "Result": "reporting.result",
    "Run": "api.run_folder",
    "register": "config.registry",
}

# albumentations asks PyPI for a newer version on import, which stalls a machine without a network.
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")


def __getattr__(name: str) -> Any:
    # PyTorch loads only when it is needed, so the command's help is instant.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"drone_ood.{_HOMES.get(name, f'api.{name}')}"), name)
