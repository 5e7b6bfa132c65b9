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
from drone_ood.errors import InputError
from drone_ood.inference.artifact import ENTRY, Metadata
from drone_ood.inference.runtimes.pytorch import TorchPredictor
from drone_ood.metrics.base import Scores
from drone_ood.metrics.evaluator import Evaluator
from drone_ood.models.detectors.base import Detector, TrainOutput
from drone_ood.ood import ERM, LOSSES, METHODS
from drone_ood.ood.base import Step
from drone_ood.settings import FitConfig, LossConfig, Part, plain
from drone_ood.structures import Batch
from drone_ood.training.optimizers import OPTIMIZERS, SideAdam, lr_factor
from drone_ood.training.progress import time_budget
from drone_ood.training.shut_masks import open_for_inference, positive_positions, reopen_starved
from drone_ood.training.step_log import StepLog

_MASK_CHECK_STEPS = 50


def build_method(ood: Part, loss: LossConfig, model: Detector, data: DetectionData) -> ERM:
    """The method that `ood` names. A no-shift twin with a single domain has nothing to compare, and uses ERM."""
    if not METHODS[ood.name].compares_domains or len(data.domains) > 1:
        return ood.build(METHODS, model, len(data.domains), **loss.weights("lambda_ctx", "lambda_p"))
    if not data.splits.shift_config.name.endswith("_iid"):
        raise InputError(f"ood={ood.name} needs two or more training domains. See shift and data.domains.")
    return ERM(model, 1)


class DetectionTask(LightningModule):
    """Validation runs a fresh predictor, so its scores are those that the saved checkpoint gives."""

    keeps_latest = False
    """Whether the latest checkpoint counts as the best, whatever its score."""

    def __init__(self, model: Detector, data: DetectionData, config: FitConfig, metadata: Metadata) -> None:
        super().__init__()
        self.model, self.config, self.metadata, self.data_config = model, config, metadata, data.config
        self.method = build_method(config.ood, config.loss, model, data)
        model.shares_normalisers = not self.method.splits_batches
        self.side_optimizers: dict[str, SideAdam] = {}
        """By their entries in a checkpoint."""
        if self.method.own_rate is not None:
            self.side_optimizers["method_optimizer"] = SideAdam(self.method.parameters(), self.method.own_rate)
        self.average = copy.deepcopy(model).requires_grad_(False) if config.average else None
        self.extra_loss = LOSSES[config.loss.name](model, **config.loss.options) if config.loss.name else None
        subsets, self.prefix = ({}, "val/") if data.has_separate_test else (data.splits.subsets, "")
        self.evaluator = Evaluator(data.source.protocols, data.val_records or [], metadata.class_names, subsets)
        self.scores: Scores | None = None
        """The result of the last validation."""
        self.recorded = Scores({}, {})
        """The scores that go with a checkpoint saved for use."""
        self._probe: tuple[Tensor, Tensor] | None = None
        self._checked: TrainOutput | None = None
        self.under_protocol = data.source.has_protocol
        self.steps = StepLog(data.train_records)
        self._predictor: TorchPredictor | None = None

    def trained_parameters(self) -> list[nn.Parameter]:
        """The parameters that the optimizer updates."""
        apart = {parameter for side in self.side_optimizers.values() for parameter in side.parameters}
        return [parameter for parameter in self.parameters() if parameter not in apart]

    def on_fit_start(self) -> None:
        if self.config.compile:  # the head's shapes depend on its masks, so it gains nothing
            self.model.backbone.compile()
            self.model.neck.compile()

    def configure_optimizers(self) -> OptimizerLRScheduler:
        trained, backbone = self.trained_parameters(), set(self.model.backbone.parameters())
        groups = [{"params": [p for p in trained if p.requires_grad and (p in backbone) == is_in]} for is_in in (0, 1)]
        optimizer = self.config.optimizer.build(OPTIMIZERS, groups, self.device.type == "cpu")
        self._total_steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: self.lr_factor(step))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def lr_factor(self, step: int) -> float:
        """The schedule's factor. Under `max_time`, every rank follows the first one's clock."""
        used, left = time_budget(self.trainer)
        self._time_used = self.trainer.strategy.broadcast(used / (used + left)) if left < math.inf and step else 0.0
        return lr_factor(self.config.schedule, step, self._total_steps, self._time_used)

    def on_train_start(self) -> None:
        # A checkpoint brings back its own rates, but a resumed run is to use the present settings.
        options, schedule = self.config.optimizer.options, cast("Any", self.lr_schedulers())
        schedule.base_lrs = [options["lr"], options["lr"] * self.config.backbone_rate]
        for group, rate in zip(self.trainer.optimizers[0].param_groups, schedule.base_lrs, strict=True):
            group.update(options, lr=rate * self.lr_factor(schedule.last_epoch))

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        # Lightning's own would refuse a fused optimizer under bfloat16, though nothing is scaled there.
        clip = clip_grad_value_ if gradient_clip_algorithm == "value" else clip_grad_norm_
        if gradient_clip_val:
            clip([p for group in optimizer.param_groups for p in group["params"]], gradient_clip_val)

    def training_step(self, batch: Batch, index: int) -> Tensor:
        # Seeding each step by its place makes a resumed run draw what an unbroken one would.
        place = [self.config.seed, self.global_rank, self.current_epoch, index]
        torch.manual_seed(int(np.random.SeedSequence(place).generate_state(1)[0]))
        self.method.progress = max(self.global_step / max(self._total_steps, 1), self._time_used)
        if self.method.restarts_optimizer(self.global_step):
            self.trainer.optimizers[0].state.clear()
        result: Step = self.method(self.model, batch, self.global_step)
        losses, output = result.losses, result.output
        if self.extra_loss:
            losses = losses | self.extra_loss(output)
        self._probe = batch.images, positive_positions(output)
        self._checked = output if self.global_step % _MASK_CHECK_STEPS == _MASK_CHECK_STEPS - 1 else None
        total = torch.stack(list(losses.values())).sum()
        values = {"loss/total": total} | {f"loss/{name}": term for name, term in losses.items()}
        self.steps.add(values | self._active_ratios(output) | result.logged, batch.ids)
        return total

    def _active_ratios(self, output: TrainOutput) -> dict[str, Tensor]:
        """The ratio of each level that each branch computed, and their target."""
        if output.head.masks is None or output.head.target is None:
            return {}
        table = torch.cat([output.priors.layout.level_means(output.head.masks), output.head.target[None]])
        branches = [*(branch.name for branch in self.model.head.branches), "target"]
        names = [f"mask_P{round(math.log2(stride))}/{branch}" for branch in branches for stride in self.model.strides]
        return dict(zip(names, table.flatten(), strict=True))

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        for side in self.side_optimizers.values():
            side.step(self.lr_factor(self.global_step), scaler.get_scale() if scaler else None)

    def optimizer_step(self, *arguments: Any, **named: Any) -> None:
        super().optimizer_step(*arguments, **named)
        if self.average is not None:
            # The decay warms up, so the average is never stuck near the initial weights.
            decay = min(self.config.average, (1 + self.global_step) / (10 + self.global_step))
            pairs = zip(self.average.state_dict().values(), self.model.state_dict().values(), strict=True)
            averaged, live = zip(*(pair for pair in pairs if pair[0].is_floating_point()), strict=True)
            get_ema_multi_avg_fn(decay)(averaged, live, None)

    def on_train_batch_end(self, *_: Any) -> None:
        if self._checked:
            with self.trainer.precision_plugin.forward_context():
                reopen_starved(self.model, self._checked, self.trainer.strategy.reduce)
            self._checked = None
        if len(self.steps) >= self.config.trainer.log_every_n_steps:
            self.log_steps()

    def log_steps(self) -> None:
        """Log the means since the last call, or stop if a loss was not finite."""
        if means := self.steps.means(self.trainer.strategy.reduce):
            self.publish(means | {"optimizer/lr": self.trainer.optimizers[0].param_groups[0]["lr"]})
            self.trainer.progress_bar_metrics["loss"] = means["loss/total"]

    def publish(self, values: dict[str, float]) -> None:
        """Send values to every logger, and to callbacks that monitor one."""
        self.trainer.callback_metrics.update({name: torch.tensor(float(value)) for name, value in values.items()})
        for logger in self.loggers:
            logger.log_metrics(values | {"epoch": self.current_epoch}, self.global_step)

    def finish_epoch(self) -> None:
        """Whatever must happen between an epoch's last step and its checkpoint."""
        self.log_steps()
        for model in filter(None, (self.model, self.average)):
            self.method.finalize(model)

    def _scored_model(self) -> Detector:
        model = copy.deepcopy(self.average or self.model)
        self.method.finalize(model)
        if self._probe:
            with torch.autocast(self.device.type, enabled=False):
                images, positives = (part.to(model.stride_table.device) for part in self._probe)
                open_for_inference(model, images, positives, self.trainer.strategy.reduce)
        return model

    def validation_step(self, batch: Batch) -> None:
        if self._predictor is None:  # made here, once the ranks have shared their buffers
            self.log_steps()
            self._predictor = TorchPredictor.of(
                self._scored_model(), self.data_config, self.config.trainer, self.device, self.under_protocol
            )
        for result in self._predictor.for_scoring(batch):
            self.evaluator.update(*result)

    def on_validation_epoch_end(self) -> None:
        self._predictor = None
        self.scores = self.evaluator.finish()
        if not self.trainer.sanity_checking:
            self.publish(self.named(self.scores))
            self.trainer.progress_bar_metrics[self.evaluator.monitor] = self.scores.values[self.evaluator.monitor]

    def named(self, scores: Scores) -> dict[str, float]:
        """Validation scores, under `val/` if they are not the ones to report."""
        return {self.prefix + name: value for name, value in scores.values.items()}

    def on_load_checkpoint(self, content: dict[str, Any]) -> None:
        for entry, side in self.side_optimizers.items():
            side.stored = content[entry]

    def on_save_checkpoint(self, content: dict[str, Any]) -> None:
        if "optimizer_states" in content:
            content |= {entry: side.state_dict() for entry, side in self.side_optimizers.items()}
        errors = self.scores and self.scores.errors  # of the last validation, which a best checkpoint has just had
        content[ENTRY] = plain(self.metadata) | ({"thresholds": errors.best_thresholds.tolist()} if errors else {})
        if "optimizer_states" not in content:  # it is for use, not for resuming, so it holds just the scored weights
            content["state_dict"] = self._scored_model().state_dict(prefix="model.")
            curves = {name: curve.tolist() for name, curve in self.recorded.curves.items()}
            content |= {"scores": self.recorded.values, "curves": curves}
