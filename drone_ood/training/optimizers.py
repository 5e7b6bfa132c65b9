"""The optimizer and its learning-rate schedule."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from drone_ood.errors import choose, construct, require_count, require_number

OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}

_WARMUP_START = 0.001


def build_optimizer(
    groups: Iterable[Iterable[nn.Parameter]], settings: Mapping[str, Any], fused: bool = False
) -> torch.optim.Optimizer:
    """The named optimizer, over those parameters of each group that are not frozen."""
    for key in settings.keys() & {"lr", "momentum", "weight_decay"}:
        require_number(settings[key], f"optimizer.{key}")
    kind = choose(OPTIMIZERS, settings["name"], "optimizer.name")
    trained = [{"params": [parameter for parameter in group if parameter.requires_grad]} for group in groups]
    return construct(kind, "optimizer", settings, trained, fused=fused or None)


def _steps(progress: float, settings: Mapping[str, Any]) -> float:
    return math.pow(0.1, sum(progress >= epoch / settings["of_epochs"] for epoch in settings["drops_after"]))


def _cosine(progress: float, settings: Mapping[str, Any]) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


SCHEDULES = {"steps": _steps, "cosine": _cosine}


def rate_factor(settings: Mapping[str, Any], total_steps: float) -> Callable[[int], float]:
    """The share of the learning rate at each step. It stretches with the run, and warm-up takes at most a quarter."""
    decay = choose(SCHEDULES, settings["name"], "schedule.name")
    total = total_steps if total_steps > 0 else math.inf
    warmup = min(require_count(settings["warmup_steps"], "schedule.warmup_steps", 0), total / 4)

    def factor(step: int) -> float:
        ramp = _WARMUP_START + (1 - _WARMUP_START) * step / warmup if step < warmup else 1.0
        return ramp * decay(min(step / total, 1.0), settings)

    return factor
