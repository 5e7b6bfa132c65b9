"""The device and precision that the `trainer` settings ask for."""

import os
import shutil
from functools import cache

import torch

from drone_ood.errors import InputError
from drone_ood.settings import TrainerConfig


def choose_device(trainer: TrainerConfig) -> torch.device:
    """The first device of the run. `auto` is a CUDA GPU where there is one, and otherwise the CPU."""
    if trainer.accelerator in ("auto", "gpu", "cuda") and torch.cuda.is_available():
        return torch.device("cuda", trainer.devices[0] if isinstance(trainer.devices, list) else 0)
    if trainer.accelerator in ("gpu", "mps") and torch.backends.mps.is_available():
        return torch.device("mps")
    if trainer.accelerator not in ("auto", "cpu"):
        raise InputError(
            f"trainer.accelerator={trainer.accelerator} needs a GPU, and PyTorch finds none. {_unused_gpu()}".strip()
        )
    return torch.device("cpu")


def _unused_gpu() -> str:
    """Why a GPU that this machine has is of no use, if it has one."""
    if torch.backends.mps.is_available():
        return "Apple's GPU is untested, and runs only with trainer.accelerator=mps"
    if not shutil.which("nvidia-smi"):
        return ""
    if torch.version.cuda is None:
        return "The NVIDIA GPU is unused, as this build of PyTorch is for the CPU alone"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "The NVIDIA GPU is unused, as CUDA_VISIBLE_DEVICES hides it"
    return (
        f"The NVIDIA GPU is unused: its driver may be too old for this build of PyTorch, with CUDA {torch.version.cuda}"
    )


def device_name(device: torch.device) -> str:
    """The device as a user knows it."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()


def device_report(device: torch.device, trainer: TrainerConfig) -> str:
    """The device's name, with the reason if `auto` passed a GPU over."""
    reason = _unused_gpu() if (device.type, trainer.accelerator) == ("cpu", "auto") else ""
    return device_name(device) + (f" ({reason})" if reason else "")


def make_current(device: torch.device) -> None:
    """Triton kernels and CUDA graphs go to the current GPU, wherever their tensors are."""
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies in bfloat16 natively."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def training_precision(asked: str | int, device: torch.device) -> str | int:
    """`auto` is mixed precision on a GPU, in bfloat16 where that is native. `mixed` adds the CPUs that have it."""
    if asked not in ("auto", "mixed"):
        return asked
    if device.type != "cuda":
        return "bf16-mixed" if asked == "mixed" and has_bfloat16(device) else "32-true"
    return "bf16-mixed" if has_bfloat16(device) else "16-mixed"


def allows_half(asked: str | int) -> bool:
    """Whether inference on a GPU may use half precision."""
    return not str(asked).startswith(("32", "64"))
