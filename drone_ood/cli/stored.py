"""The settings of a command that starts from a checkpoint."""

from collections.abc import Sequence
from typing import Any

from drone_ood.cli.launch import Job
from drone_ood.data.splits import Splits
from drone_ood.errors import InputError
from drone_ood.inference.checkpoint import Checkpoint


def settings_with(checkpoint: Checkpoint, job: Job, keys: Sequence[str] = Checkpoint.STORED_KEYS) -> dict[str, Any]:
    """The checkpoint's settings for `keys`, except for what the user typed. Retyping a choice changes nothing."""
    stored = checkpoint.settings
    settings = job.over({key: stored[key] for key in keys})
    if "data" in keys and settings["data"]["name"] != stored["data"]["name"]:
        settings["shift"] = job.settings["shift"]
        settings["data"] |= {
            key: stored["data"][key] for key in ("image_size", "tile") if f"data.{key}" not in job.typed
        }
    return settings


def splits_for(checkpoint: Checkpoint, settings: dict[str, Any]) -> Splits:
    """The dataset in `settings`, which must have the checkpoint's classes."""
    splits = Splits(settings)
    if (source := splits.source).classes != checkpoint.classes:
        raise InputError(
            f"{checkpoint.path} detects {', '.join(checkpoint.classes)}, "
            f"but data={settings['data']['name']} has {', '.join(source.classes)}."
        )
    return splits
