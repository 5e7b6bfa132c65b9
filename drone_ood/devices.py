"""The device and precision that the `trainer` settings ask for."""

from functools import cache

import torch

from drone_ood.errors import InputError
from drone_ood.settings import TrainerConfig


def choose_device(trainer: TrainerConfig) -> torch.device:
    """The first device of the run. `auto` is a CUDA GPU where there is one, and otherwise the CPU."""
    if trainer.accelerator != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", trainer.devices[0] if isinstance(trainer.devices, list) else 0)
    if trainer.accelerator not in ("auto", "cpu"):
        raise InputError(f"trainer.accelerator={trainer.accelerator} needs a CUDA GPU, and PyTorch finds none.")
    return torch.device("cpu")


def device_name(device: torch.device) -> str:
    """The device as a user knows it."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def make_current(device: torch.device) -> None:
    """Triton kernels and CUDA graphs go to the current GPU, wherever their tensors are."""
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies in bfloat16 natively."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.cpu._is_avx512_bf16_supported()


def training_precision(asked: str | int, device: torch.device) -> str | int:
    """`auto` is mixed precision on a GPU, in bfloat16 where that is native. `mixed` adds the CPUs that have it."""
    if asked not in ("auto", "mixed"):
        return asked
    if device.type == "cpu":
        return "bf16-mixed" if asked == "mixed" and has_bfloat16(device) else "32-true"
    return "bf16-mixed" if has_bfloat16(device) else "16-mixed"


def allows_half(asked: str | int) -> bool:
    """Whether inference on a GPU may use half precision."""
    return not str(asked).startswith(("32", "64"))
