"""Which devices run the Triton kernels."""

import os
import shutil
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor


def runs_kernels(x: Tensor) -> bool:
    """Whether `x` goes to the Triton kernels. Everything else takes the gather and matmul path."""
    return x.dtype != torch.float64 and has_kernels(x.device)


@cache
def has_kernels(device: torch.device) -> bool:
    """True for an Ampere or newer GPU with Triton, and the C compiler that Triton builds its launcher with."""
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    return bool(find_spec("triton") and (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")))
