"""Object detectors that are fast on drone imagery. `load` opens a trained one."""

import os
from typing import TYPE_CHECKING, Any

from drone_ood.errors import InputError

if TYPE_CHECKING:
    from drone_ood.inference.model import Model, Result, load

__all__ = ["InputError", "Model", "Result", "load"]

# albumentations asks PyPI for a newer version on import, which stalls a machine without a network.
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")


def __getattr__(name: str) -> Any:
    # PyTorch loads only when it is needed, so the command's help is instant.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from drone_ood.inference import model

    return getattr(model, name)
