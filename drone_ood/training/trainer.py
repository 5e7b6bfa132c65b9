"""A Lightning `Trainer` with this project's defaults."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from drone_ood.devices import choose_device, training_precision
from drone_ood.errors import InputError
from drone_ood.settings import TrainerConfig, plain
from drone_ood.training.checkpointing import AtomicCheckpointIO
from drone_ood.training.progress import ProgressBar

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


_OURS = ("logger", "callbacks", "plugins", "enable_checkpointing", "use_distributed_sampler", "default_root_dir")


def _cluster() -> list[ClusterEnvironment]:
    """Under SLURM with one task, the ranks are ours and not SLURM's. Requeueing is off: only `resume=` resumes."""
    if TorchElasticEnvironment.detect() or "SLURM_NTASKS" not in os.environ:
        return []
    return [SLURMEnvironment(auto_requeue=False) if int(os.environ["SLURM_NTASKS"]) > 1 else LightningEnvironment()]


def build_trainer(
    config: TrainerConfig, folder: Path, callbacks: Sequence[Callback], resumed: dict[str, Any]
) -> Trainer:
    """A `Trainer` that writes under `folder`, and that resumes from the checkpoint entries `resumed` when told to."""
    for name in config.options.keys() & _OURS:
        raise InputError(f"trainer.{name} cannot be set. See logger=, patience= and drone_ood.train(callbacks=).")
    if 0 in (config.max_epochs, config.max_steps, config.limit_train_batches):
        raise InputError("trainer.max_epochs, max_steps and limit_train_batches leave nothing to train if they are 0.")
    for message in _EXPECTED_WARNINGS:
        warnings.filterwarnings("ignore", message)
    device = choose_device(config)
    arguments = {
        "logger": False,
        "callbacks": [*callbacks, *([ProgressBar()] if config.enable_progress_bar else [])],
        "plugins": [AtomicCheckpointIO(resumed), *_cluster()],
        "enable_checkpointing": any(isinstance(callback, ModelCheckpoint) for callback in callbacks),
        "default_root_dir": folder,
        "enable_model_summary": False,
        "use_distributed_sampler": False,
        "inference_mode": False,
        **plain(config),
        "accelerator": device.type,
        "precision": training_precision(config.precision, device),
    }
    try:
        return Trainer(**arguments)
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise InputError(f"The trainer settings cannot be used: {error}") from error
