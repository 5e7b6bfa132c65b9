"""The settings of a command that starts from a checkpoint."""

import copy
from typing import Any

from drone_ood.cli.launch import Job
from drone_ood.data.catalog import open_source
from drone_ood.data.source import Source
from drone_ood.errors import InputError
from drone_ood.inference.checkpoint import Checkpoint
from drone_ood.models.build import MODEL_KEYS


def settings_with(checkpoint: Checkpoint, job: Job) -> dict[str, Any]:
    """The checkpoint's model and data, except for what the user typed. Naming the stored choice changes nothing."""
    stored = checkpoint.settings
    settings = copy.deepcopy(job.settings | {key: stored[key] for key in (*MODEL_KEYS, "data")})
    for key in sorted(job.typed, key=len):
        *parents, leaf = key.split(".")
        source, target = job.settings, settings
        for parent in parents:
            source, target = source.get(parent, {}), target.get(parent, {})
        if leaf not in source:
            continue
        if not (isinstance(source[leaf], dict) and source[leaf].get("name", True) == target.get(leaf, {}).get("name")):
            target[leaf] = copy.deepcopy(source[leaf])
    if "data.image_size" not in job.typed:
        settings["data"]["image_size"] = stored["data"]["image_size"]
    return settings


def source_for(checkpoint: Checkpoint, settings: dict[str, Any]) -> Source:
    """The dataset in `settings`, which must have the checkpoint's classes."""
    source = open_source(settings["data"])
    if source.classes != checkpoint.classes:
        raise InputError(
            f"{checkpoint.path} detects {', '.join(checkpoint.classes)}, "
            f"but data={settings['data']['name']} has {', '.join(source.classes)}."
        )
    return source
