"""The optimizers and their learning-rate schedules."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from drone_ood.settings import Count, Natural, NonNegative, Part, Probability, Ratio
from drone_ood.training.muon import Muon

_WARMUP_START = 0.001


def _sgd(
    groups: Any,
    on_cpu: bool,
    lr: NonNegative = 0.01,
    momentum: Ratio = 0.9,
    weight_decay: NonNegative = 1e-4,
    dampening: Ratio = 0.0,
    nesterov: bool = False,
) -> torch.optim.Optimizer:
    # The fused SGD cannot take parameters that join in after its first step.
    return torch.optim.SGD(groups, lr, momentum, dampening, weight_decay, nesterov)


def _adamw(
    groups: Any,
    on_cpu: bool,
    lr: NonNegative = 1e-4,
    weight_decay: NonNegative = 0.05,
    betas: tuple[Ratio, Ratio] = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    amsgrad: bool = False,
) -> torch.optim.Optimizer:
    return torch.optim.AdamW(groups, lr, betas, eps, weight_decay, amsgrad, fused=on_cpu or None)  # a GPU's is fast


def _muon(groups: Any, on_cpu: bool, lr: NonNegative = 2e-3, weight_decay: NonNegative = 0.05) -> torch.optim.Optimizer:
    return Muon(groups, lr, weight_decay=weight_decay, fused=on_cpu or None)


OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {"sgd": _sgd, "adamw": _adamw, "muon": _muon}


class SideAdam:
    """For an architecture or a generator, which shares the weights' backward pass but not their optimizer."""

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float, weight_decay: float = 0.0) -> None:
        self.parameters, self.lr = list(parameters), lr
        self._adam = torch.optim.Adam(self.parameters, lr, (0.5, 0.999), weight_decay=weight_decay)
        self.stored: dict[str, Any] | None = None
        """A checkpoint's state. It is taken up at the first step, when the parameters are on their device."""

    def step(self, factor: float, loss_scale: float | None) -> None:
        """Step at `factor` times the rate, and clear the gradients."""
        if self.stored:
            self._adam.load_state_dict(self.stored)
        for gradient in (each.grad for each in self.parameters if each.grad is not None) if loss_scale else ():
            gradient.div_(loss_scale or 1).nan_to_num_(0, 0, 0)
        self._adam.param_groups[0]["lr"], self.stored = self.lr * factor, None
        self._adam.step()
        self._adam.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        """What `stored` takes."""
        return self.stored or self._adam.state_dict()


def _steps(
    progress: float, warmup_steps: Natural = 500, drops_after: tuple[NonNegative, ...] = (11, 14), of_epochs: Count = 15
) -> float:
    """The rate drops tenfold after these fractions of the run, whatever its length."""
    return math.pow(0.1, sum(progress >= epoch / of_epochs for epoch in drops_after))


def _cosine(progress: float, warmup_steps: Natural = 200) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def _linear(progress: float, warmup_steps: Natural = 200, hold: Probability = 0.5) -> float:
    """The rate stays at its peak for the fraction `hold` of the run, so a run can be lengthened until then."""
    return min((1 - progress) / (1 - hold), 1.0)


SCHEDULES: dict[str, Callable[..., float]] = {"steps": _steps, "cosine": _cosine, "linear": _linear}


def lr_factor(schedule: Part, step: int, total_steps: float, time_used: float = 0.0) -> float:
    """The factor on the learning rate. The run ends at `total_steps`, or when the fraction `time_used` reaches 1.

    The schedule stretches with the run, and warm-up takes at most a quarter of it.
    """
    total = total_steps if total_steps > 0 else math.inf
    if step and time_used > 0:
        total = min(total, step / time_used)
    warmup = min(schedule.options["warmup_steps"], total / 4)
    ramp = _WARMUP_START + (1 - _WARMUP_START) * step / warmup if step < warmup else 1.0
    return ramp * schedule.build(SCHEDULES, min(step / total, 1.0))
