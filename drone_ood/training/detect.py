"""The LightningModule that trains and validates a detector."""

import copy
import math
from typing import Any, cast

import numpy as np
import torch
from lightning import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim.swa_utils import get_ema_multi_avg_fn

from drone_ood.data.module import DetectionData
from drone_ood.errors import InputError, choose, construct, require_number
from drone_ood.inference import checkpoint
from drone_ood.inference.predictor import Predictor
from drone_ood.metrics.base import Scores
from drone_ood.metrics.scoreboard import Scoreboard
from drone_ood.models.build import Settings
from drone_ood.models.detectors.base import Detector
from drone_ood.ood import ERM, METHODS, FeatOrth
from drone_ood.ood.base import Step
from drone_ood.structures import Batch
from drone_ood.training.optimizers import build_optimizer, rate_factor
from drone_ood.training.step_log import StepLog


def build_method(model: Detector, data: DetectionData, settings: Settings) -> ERM:
    """The method that `ood` names. A no-shift twin with a single domain has nothing to compare, and uses ERM."""
    kind, domains = choose(METHODS, settings["ood"]["name"], "ood"), len(data.domains)
    if kind.compares_domains and domains < 2:
        if settings["shift"]["name"].endswith("_iid"):
            return ERM(model, domains)
        raise InputError(
            f"ood={settings['ood']['name']} needs two or more training domains. See shift and data.domains."
        )
    weights = {name: settings["loss"][name] for name in ("lambda_ctx", "lambda_p")} if kind is FeatOrth else {}
    return construct(kind, "ood", settings["ood"], model, domains, **weights)


class DetectionTask(LightningModule):
    """Validation runs a fresh `Predictor`, so its scores are those that the saved checkpoint gives."""

    keeps_latest = False
    """Whether the latest checkpoint counts as the best, whatever its score."""

    def __init__(self, model: Detector, data: DetectionData, settings: Settings) -> None:
        super().__init__()
        self.model, self.settings, self.classes = model, settings, data.source.classes
        self.method = build_method(model, data, settings)
        self.decay = require_number(settings["average"], "average", 0, 1)
        rate = require_number(settings["backbone_rate"], "backbone_rate")
        self.backbone_rate = rate if settings["backbone"].get("pretrained") else 1.0
        self.average = copy.deepcopy(model).requires_grad_(False) if self.decay else None
        subsets, self.prefix = ({}, "val/") if data.scores_apart else (data.splits.subsets, "")
        self.scoreboard = Scoreboard(data.source.protocols, data.val_records or [], self.classes, subsets)
        self.scores: Scores | None = None
        """The result of the last validation."""
        self.recorded = Scores({}, {})
        """The scores that go with a checkpoint saved for use."""
        self.steps = StepLog(data.train_records)
        self._predictor: Predictor | None = None

    def trained_parameters(self) -> list[nn.Parameter]:
        """What the optimizer updates."""
        return list(self.parameters())

    def on_fit_start(self) -> None:
        if self.settings["compile"]:  # the head's shapes depend on its masks, so it gains nothing
            self.model.backbone.compile()
            self.model.neck.compile()

    def configure_optimizers(self) -> OptimizerLRScheduler:
        # A GPU has a fast optimizer anyway. The fused SGD cannot take parameters that join in after its first step.
        fused = self.device.type == "cpu" and self.settings["optimizer"]["name"] != "sgd"
        trained, backbone = self.trained_parameters(), set(self.model.backbone.parameters())
        groups = [p for p in trained if p not in backbone], [p for p in trained if p in backbone]
        optimizer = build_optimizer(groups, self.settings["optimizer"], fused)
        self.rate_factor = rate_factor(self.settings["schedule"], self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, self.rate_factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_train_start(self) -> None:
        # A checkpoint brings back its own rates, but a resumed run is to use the present settings.
        options, schedule = self.settings["optimizer"], cast("Any", self.lr_schedulers())
        schedule.base_lrs = [options["lr"], options["lr"] * self.backbone_rate]
        for group, rate in zip(self.trainer.optimizers[0].param_groups, schedule.base_lrs, strict=True):
            group.update({key: options[key] for key in options.keys() - {"name"}})
            group["lr"] = rate * self.rate_factor(schedule.last_epoch)

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        # Lightning's own would refuse a fused optimizer under bfloat16, though nothing is scaled there.
        clip = clip_grad_value_ if gradient_clip_algorithm == "value" else clip_grad_norm_
        if gradient_clip_val:
            clip([p for group in optimizer.param_groups for p in group["params"]], gradient_clip_val)

    def training_step(self, batch: Batch, index: int) -> Tensor:
        # Seeding each step by its place makes a resumed run draw what an unbroken one would.
        place = [self.settings["seed"], self.global_rank, self.current_epoch, index]
        torch.manual_seed(int(np.random.SeedSequence(place).generate_state(1)[0]))
        result: Step = self.method(self.model, batch, self.global_step)
        total = torch.stack(list(result.losses.terms.values())).sum()
        values = {"loss/total": total} | {f"loss/{name}": term for name, term in result.losses.terms.items()}
        if result.losses.shares is not None:
            branches = [*(branch.name for branch in self.model.head.branches), "target"]
            names = [
                f"mask_P{round(math.log2(stride))}/{branch}" for branch in branches for stride in self.model.strides
            ]
            values |= dict(zip(names, result.losses.shares.detach().flatten(), strict=True))
        self.steps.add(values | result.watched, batch.ids)
        return total

    def optimizer_step(self, *arguments: Any, **named: Any) -> None:
        super().optimizer_step(*arguments, **named)
        if self.average is not None:
            # The decay warms up, so the average is never stuck near the initial weights.
            decay = min(self.decay, (1 + self.global_step) / (10 + self.global_step))
            pairs = zip(self.average.state_dict().values(), self.model.state_dict().values(), strict=True)
            averaged, live = zip(*(pair for pair in pairs if pair[0].is_floating_point()), strict=True)
            get_ema_multi_avg_fn(decay)(averaged, live, None)

    def on_train_batch_end(self, *_: Any) -> None:
        if len(self.steps) >= self.settings["trainer"]["log_every_n_steps"]:
            self.log_steps()

    def log_steps(self) -> None:
        """Log the means since the last call, or stop if a loss was not finite."""
        if means := self.steps.means(self.trainer.strategy.reduce):
            self.publish(means | {"optimizer/lr": self.trainer.optimizers[0].param_groups[0]["lr"]})
            self.trainer.progress_bar_metrics["loss"] = means["loss/total"]

    def publish(self, values: dict[str, float]) -> None:
        """Send values to every logger."""
        for logger in self.loggers:
            logger.log_metrics(values | {"epoch": self.current_epoch}, self.global_step)

    def finish_epoch(self) -> None:
        """Whatever must happen between an epoch's last step and its checkpoint."""
        self.log_steps()
        for model in filter(None, (self.model, self.average)):
            self.method.settle(model)

    def validation_step(self, batch: Batch) -> None:
        if self._predictor is None:  # made here, once the ranks have shared their buffers
            self.log_steps()
            model = copy.deepcopy(self.average or self.model)
            self.method.settle(model)
            self._predictor = Predictor.of(model, self.settings, self.device)
        for result in self._predictor.for_scoring(batch):
            self.scoreboard.update(*result)

    def on_validation_epoch_end(self) -> None:
        self._predictor = None
        self.scores = self.scoreboard.finish()
        if not self.trainer.sanity_checking:
            self.publish(self.named(self.scores))
            self.trainer.progress_bar_metrics[self.scoreboard.monitor] = self.scores.values[self.scoreboard.monitor]

    def named(self, scores: Scores) -> dict[str, float]:
        """Validation scores, under `val/` if they are not the ones to report."""
        return {self.prefix + name: value for name, value in scores.values.items()}

    def on_save_checkpoint(self, content: dict[str, Any]) -> None:
        content[checkpoint.ENTRY] = checkpoint.describe(self.settings, self.classes)
        if "optimizer_states" not in content:  # it is for use, not for resuming, so it holds just the scored weights
            model = copy.deepcopy(self.average or self.model)
            self.method.settle(model)
            content["state_dict"] = model.state_dict(prefix="model.")
            curves = {name: curve.tolist() for name, curve in self.recorded.curves.items()}
            content |= {"scores": self.recorded.values, "curves": curves}
