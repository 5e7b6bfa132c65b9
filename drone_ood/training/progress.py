"""How far a run has come, and how long it has left."""

import logging
import math
from datetime import timedelta
from time import monotonic
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Timer, TQDMProgressBar

from drone_ood.devices import device_report
from drone_ood.settings import TrainerConfig

log = logging.getLogger(__name__)


def time_budget(trainer: Trainer) -> tuple[float, float]:
    """The seconds of `max_time` that are used, and those that are left."""
    for timer in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(timer, Timer) and (left := timer.time_remaining()) is not None:
            return timer.time_elapsed(), max(left, 0)
    return 0.0, math.inf


class Progress(Callback):
    """Says a run's device and length, and after each epoch its scores and the time left."""

    def __init__(self, config: TrainerConfig) -> None:
        self.config = config

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._start, steps, seconds = (monotonic(), trainer.global_step), self._steps(trainer), time_budget(trainer)[1]
        limits = [f"{steps:,} steps (epochs: {steps / self._steps_an_epoch(trainer):.4g})"] if steps < math.inf else []
        limits += [str(timedelta(seconds=round(seconds)))] if seconds < math.inf else []
        devices = f"{trainer.world_size} x " * (trainer.world_size > 1) + device_report(module.device, self.config)
        log.info("Training on %s in %s, for %s.", devices, trainer.precision, " or ".join(limits) or "ever")

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        pace = (monotonic() - self._start[0]) / max(trainer.global_step - self._start[1], 1)
        left = min(pace * (self._steps(trainer) - trainer.global_step), time_budget(trainer)[1])
        shown: dict[str, Any] = trainer.progress_bar_metrics
        shown["left"] = str(timedelta(seconds=round(left))) if left < math.inf else "?"

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.progress_bar_callback is None:
            shown = trainer.progress_bar_metrics.items()
            values = (f"{name} {value:.3g}" if isinstance(value, float) else f"{value} {name}" for name, value in shown)
            log.info("Epoch %d: %s", trainer.current_epoch + 1, ", ".join(values))

    @staticmethod
    def _steps_an_epoch(trainer: Trainer) -> int:
        return math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)

    @staticmethod
    def _steps(trainer: Trainer) -> float:
        return steps if (steps := trainer.estimated_stepping_batches) > 0 else math.inf


class ProgressBar(TQDMProgressBar):
    """Shows the loss, the score and the time left for the whole run."""

    def get_metrics(self, trainer: Trainer, module: Any) -> dict[str, Any]:
        return dict(trainer.progress_bar_metrics)
