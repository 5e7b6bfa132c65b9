"""A Lightning `Trainer` with this project's defaults."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import Logger

from drone_ood.devices import choose_device, training_precision
from drone_ood.errors import InputError, require_count
from drone_ood.training.recorder import AtomicCheckpointIO

# Lightning's advice that does not apply: workers and frozen norms are deliberate, and the run folder is ours.
_EXPECTED_WARNINGS = (
    ".*does not have many workers.*",
    ".*in eval mode at the start of training.*",
    ".*resuming from a checkpoint that ended before the epoch ended.*",
    ".*resuming from a checkpoint that ended mid-epoch.*",
    ".*Grad strides do not match bucket view strides.*",
    ".*smaller than the logging interval.*",
    ".*LeafSpec.*",
)


class _ProgressBar(TQDMProgressBar):
    def get_metrics(self, trainer: Trainer, module: Any) -> dict[str, Any]:
        return dict(trainer.progress_bar_metrics)


def build_trainer(settings: Mapping[str, Any], loggers: list[Logger], callbacks: Sequence[Callback]) -> Trainer:
    """`settings` are the `Trainer`'s own arguments, where `precision` may also be `auto`."""
    for name in settings.keys() - inspect.signature(Trainer).parameters.keys():
        raise InputError(f"trainer.{name} is not an argument of Lightning's Trainer.")
    for name, minimum in {
        "max_epochs": -1,
        "max_steps": -1,
        "accumulate_grad_batches": 1,
        "log_every_n_steps": 1,
    }.items():
        require_count(settings[name], f"trainer.{name}", minimum)
    if 0 in (settings["max_epochs"], settings["max_steps"], settings["limit_train_batches"]):
        raise InputError("trainer.max_epochs, max_steps and limit_train_batches leave nothing to train if they are 0.")
    for message in _EXPECTED_WARNINGS:
        warnings.filterwarnings("ignore", message)
    device = choose_device(settings)
    arguments = {
        "logger": loggers,
        "callbacks": [*callbacks, *([_ProgressBar()] if settings["enable_progress_bar"] else [])],
        "plugins": [AtomicCheckpointIO()],
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "use_distributed_sampler": False,
        "inference_mode": False,
        **settings,
        "accelerator": device.type,
        "precision": training_precision(settings["precision"], device),
    }
    try:
        return Trainer(**arguments)
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise InputError(f"The trainer settings cannot be used: {error}") from error
