"""Timing the real training loop."""

from time import perf_counter
from typing import Any

from lightning import Callback, Trainer

from drone_ood.profiling.timing import wait_for


class Throughput(Callback):
    """Times the steps after the first `warmup`, waiting for the loader included."""

    def __init__(self, warmup: int) -> None:
        self.warmup, self.steps = warmup, 0
        self.start = self.seconds = 0.0

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self.steps += 1
        if self.steps == self.warmup or trainer.global_step == trainer.max_steps:
            wait_for(trainer.strategy.root_device)
            self.start = self.start or perf_counter()
            self.seconds = perf_counter() - self.start

    @property
    def seconds_per_step(self) -> float:
        """The mean over the timed steps."""
        return self.seconds / (self.steps - self.warmup)
