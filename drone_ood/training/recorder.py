"""Keeping a run's checkpoints and scores in its folder."""

from pathlib import Path
from typing import Any, cast

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import TorchCheckpointIO

from drone_ood.files import replacing, write_json
from drone_ood.metrics.base import Scores
from drone_ood.training.detect import DetectionTask


class Recorder(Callback):
    """Writes `last.ckpt` after each epoch, and `best.ckpt` with its `metrics.json` whenever the score is matched."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.best: Scores | None = None
        self.scored_step = -1

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        task = cast("DetectionTask", module)
        if trainer.sanity_checking or task.scores is None:
            return
        self.scored_step, monitor = trainer.global_step, task.scoreboard.monitor
        if self.best is None or task.scores.values[monitor] >= self.best.values[monitor]:
            self.keep_as_best(trainer, task.scores)

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        self._save(trainer, "last", weights_only=False)

    def keep_as_best(self, trainer: Trainer, scores: Scores) -> None:
        """Record the present weights as the best, with their scores."""
        self.best = scores
        self._save(trainer, "best", weights_only=True)
        if trainer.is_global_zero:
            write_json(self.folder / "metrics.json", cast("DetectionTask", trainer.lightning_module).named(scores))

    def _save(self, trainer: Trainer, name: str, weights_only: bool) -> None:
        trainer.save_checkpoint(self.folder / "checkpoints" / f"{name}.ckpt", weights_only)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes beside the old checkpoint and then replaces it, so a crash or a full disk leaves that one whole."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with replacing(Path(path)) as partial, partial.open("wb") as file:
            torch.save(checkpoint, file)
