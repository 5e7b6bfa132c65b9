"""Keeping a run's checkpoints and scores, so that it can be resumed whenever it stops."""

import signal
import threading
from pathlib import Path
from time import monotonic
from typing import Any, cast

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities.exceptions import SIGTERMException

from drone_ood.errors import InputError
from drone_ood.files import replacing, write_json
from drone_ood.metrics.base import Scores
from drone_ood.training.detect import DetectionTask

POSITION = "position"
"""A checkpoint's entry for the epoch and batch that come next."""


def _on_any_rank(trainer: Trainer, holds: bool) -> bool:
    return trainer.strategy.reduce_boolean_decision(holds, all=False)


class RunCheckpoint(Callback):
    """Writes the `last` checkpoint after each epoch, every few `minutes` and on SIGTERM.

    Whenever the best score is matched, it writes the `best` one and its `metrics`.
    """

    def __init__(
        self, last: Path, best: Path, metrics: Path, minutes: float, position: tuple[int, int] = (0, 0)
    ) -> None:
        self.paths, self.metrics, self.seconds = {"last": last, "best": best}, metrics, 60 * minutes
        self.best: Scores | None = None
        self.scored_step, self.position = -1, position
        self._saved_at, self._mid_epoch, self._terminated = monotonic(), False, False

    def restore_best(self, best: dict[str, Any]) -> None:
        """Take up the record of `best.ckpt`, which may be newer than the checkpoint that is being resumed."""
        if best.get("scores"):
            self.best = Scores(best["scores"], {name: np.array(curve) for name, curve in best["curves"].items()})

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, content: dict[str, Any]) -> None:
        content[POSITION] = self.position

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        # Lightning's handler talks to the other ranks at once, wherever each one is, which can crash them all.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_terminated", True))

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, index: int
    ) -> None:
        self.position = trainer.current_epoch, index + 1
        self._mid_epoch = not trainer.is_last_batch
        if not self._mid_epoch or (index + 1) % trainer.accumulate_grad_batches:
            return
        if _on_any_rank(trainer, self._terminated or monotonic() - self._saved_at >= self.seconds):
            self._save_last(trainer)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        task = cast("DetectionTask", module)
        if trainer.sanity_checking or task.scores is None:
            return
        self.scored_step, monitor = trainer.global_step, task.evaluator.monitor
        if self.best is None or task.keeps_latest or task.scores.values[monitor] >= self.best.values[monitor]:
            self.keep_as_best(trainer, task.scores)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        cast("DetectionTask", module).finish_epoch()
        if not self._mid_epoch:  # a run that a limit stopped resumes where it was
            self.position = trainer.current_epoch + 1, 0
        self._save_last(trainer)

    def _save_last(self, trainer: Trainer) -> None:
        """Write `last.ckpt`, and then stop if any rank has had SIGTERM."""
        self._save(trainer, "last")
        if _on_any_rank(trainer, self._terminated):
            raise SIGTERMException

    def keep_as_best(self, trainer: Trainer, scores: Scores) -> None:
        """Record the present weights as the best, with their scores."""
        task = cast("DetectionTask", trainer.lightning_module)
        self.best = task.recorded = scores
        self._save(trainer, "best")
        if trainer.is_global_zero:
            write_json(self.metrics, task.named(scores))

    def _save(self, trainer: Trainer, name: str) -> None:
        task = cast("DetectionTask", trainer.lightning_module)
        task.log_steps()
        if not torch.stack([parameter.isfinite().all() for parameter in task.parameters()]).all():
            raise InputError(
                "The weights are no longer finite. The last good checkpoint is untouched. Lower optimizer.lr."
            )
        trainer.save_checkpoint(self.paths[name], weights_only=name == "best")
        if name == "last":
            self._saved_at = monotonic()


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes beside the old checkpoint and then replaces it, so a crash or a full disk leaves that one whole.

    It resumes from the `entries` that it is given, which are already read and migrated.
    """

    def __init__(self, entries: dict[str, Any]) -> None:
        self.entries = entries

    def load_checkpoint(self, *_: Any, **__: Any) -> dict[str, Any]:
        entries, self.entries = self.entries, {}
        return entries

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        try:
            with replacing(Path(path)) as partial, partial.open("wb") as file:
                torch.save(checkpoint, file)
        except (OSError, RuntimeError) as error:
            cause = error.__context__ or error
            raise InputError(f"{path} could not be written: {cause}. The previous checkpoint is untouched.") from error
