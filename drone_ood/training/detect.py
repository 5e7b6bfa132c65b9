"""The LightningModule that trains and validates a detector."""

import math
from typing import Any

import torch
from lightning import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from drone_ood.data.module import DetectionData
from drone_ood.inference import checkpoint
from drone_ood.inference.predictor import Predictor
from drone_ood.metrics.base import Scores
from drone_ood.metrics.scoreboard import Scoreboard
from drone_ood.models.build import Settings
from drone_ood.models.detectors.base import Detector, Losses
from drone_ood.structures import Batch
from drone_ood.training.optimizers import build_optimizer, rate_factor


class DetectionTask(LightningModule):
    """Validation runs a fresh `Predictor`, so its scores are those that the saved checkpoint gives."""

    def __init__(self, model: Detector, data: DetectionData, settings: Settings) -> None:
        super().__init__()
        self.model, self.settings, self.classes = model, settings, data.source.classes
        subsets, self.prefix = ({}, "val/") if data.scores_apart else (data.splits.subsets, "")
        self.scoreboard = Scoreboard(data.source.protocols, data.val_records or [], self.classes, subsets)
        self.scores: Scores | None = None
        """The result of the last validation."""
        self._predictor: Predictor | None = None
        self._unlogged: list[Tensor] = []
        self._names: list[str] = []

    def on_fit_start(self) -> None:
        if self.settings["compile"]:  # the head's shapes depend on its masks, so it gains nothing
            self.model.backbone.compile()
            self.model.neck.compile()

    def configure_optimizers(self) -> OptimizerLRScheduler:
        # A GPU has a fast optimizer anyway. On a CPU the fused one saves a tenth of a small model's step.
        optimizer = build_optimizer(self.parameters(), self.settings["optimizer"], fused=self.device.type == "cpu")
        factor = rate_factor(self.settings["schedule"], self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        # Lightning's own would refuse a fused optimizer under bfloat16, though nothing is scaled there.
        clip = clip_grad_value_ if gradient_clip_algorithm == "value" else clip_grad_norm_
        if gradient_clip_val:
            clip(optimizer.param_groups[0]["params"], gradient_clip_val)

    def training_step(self, batch: Batch) -> Tensor:
        losses = self.model.losses(batch.images, batch.targets)
        terms = torch.stack(list(losses.terms.values()))
        total = terms.sum()
        masks = [] if losses.shares is None else [losses.shares.flatten()]
        self._unlogged.append(torch.cat([total[None], terms, *masks]).detach())
        self._names = self._names or self._logged_names(losses)
        return total

    def _logged_names(self, losses: Losses) -> list[str]:
        masks = [] if losses.shares is None else [*(branch.name for branch in self.model.head.branches), "target"]
        levels = [f"mask_P{round(math.log2(stride))}" for stride in self.model.strides]
        return [f"loss/{term}" for term in ("total", *losses.terms)] + [f"{a}/{b}" for b in masks for a in levels]

    def on_train_batch_end(self, *_: Any) -> None:
        if len(self._unlogged) >= self.settings["trainer"]["log_every_n_steps"]:
            self._log_training()

    def on_train_epoch_end(self) -> None:
        self._log_training()

    def _log_training(self) -> None:
        """Log means since the last call. Reading them waits for the device, so it is not done at every step."""
        if self._unlogged:
            means = self.trainer.strategy.reduce(torch.stack(self._unlogged).mean(0)).tolist()
            self._unlogged.clear()
            rate = self.trainer.optimizers[0].param_groups[0]["lr"]
            self._publish(dict(zip(self._names, means, strict=True)) | {"optimizer/lr": rate})
            self.trainer.progress_bar_metrics["loss"] = means[0]

    def _publish(self, values: dict[str, float]) -> None:
        for logger in self.loggers:
            logger.log_metrics(values | {"epoch": self.current_epoch}, self.global_step)
            logger.save()

    def on_validation_start(self) -> None:
        self._predictor = Predictor.of(self.model, self.settings, self.device)

    def validation_step(self, batch: Batch) -> None:
        assert self._predictor is not None
        for image, found in zip(batch.ids, self._predictor(batch), strict=True):
            self.scoreboard.update(image, found.detections, found.active)

    def on_validation_epoch_end(self) -> None:
        self._predictor = None
        self.scores = self.scoreboard.finish()
        if not self.trainer.sanity_checking:
            self._publish(self.named(self.scores))
            self.trainer.progress_bar_metrics[self.scoreboard.monitor] = self.scores.values[self.scoreboard.monitor]

    def named(self, scores: Scores) -> dict[str, float]:
        """Validation scores, under `val/` if they are not the ones to report."""
        return {self.prefix + name: value for name, value in scores.values.items()}

    def on_save_checkpoint(self, content: dict[str, Any]) -> None:
        content[checkpoint.ENTRY] = checkpoint.describe(self.settings, self.classes)
