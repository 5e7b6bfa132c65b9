"""Which devices run the Triton kernels."""

import logging
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch
from torch import Tensor

log = logging.getLogger(__name__)

_gather_only = ContextVar("gather_only", default=False)


def runs_kernels(x: Tensor) -> bool:
    """Whether `x` goes to the Triton kernels. Everything else takes the gather and matmul path."""
    return x.dtype != torch.float64 and has_kernels(x.device) and not is_gather_only()


def is_gather_only() -> bool:
    """Whether the caller is inside `gather_only`."""
    return _gather_only.get()


@contextmanager
def gather_only() -> Iterator[None]:
    """Run with PyTorch's own operators and no dense fallback, so that the work can be counted."""
    token = _gather_only.set(True)
    try:
        yield
    finally:
        _gather_only.reset(token)


@cache
def has_kernels(device: torch.device) -> bool:
    """True for an Ampere or newer GPU on which Triton works. It needs a C compiler and Python's headers to start."""
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    try:
        import triton

        triton.runtime.driver.active.get_current_target()
    except (ImportError, RuntimeError, OSError, subprocess.CalledProcessError) as error:
        log.warning("Triton cannot run here, so the head takes the slower gather path: %s", error)
        return False
    return True
