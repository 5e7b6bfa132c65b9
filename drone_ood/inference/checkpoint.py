"""Self-contained checkpoints.

Beside Lightning's own entries, a checkpoint has a `drone_ood` entry with the format version, the class names and the
run's settings as plain containers. The detector's weights are in `state_dict` under `model.`, or under `average.`
in a `last.ckpt` that also keeps their moving average.
"""

import json
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drone_ood.errors import InputError
from drone_ood.models.build import MODEL_KEYS, Settings, build_model
from drone_ood.models.detectors.base import Detector

FORMAT = 1
ENTRY = "drone_ood"


def describe(settings: Settings, classes: Sequence[str]) -> dict[str, Any]:
    """The `ENTRY` of a checkpoint."""
    return {"format": FORMAT, "classes": list(classes), "settings": dict(settings)}


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's contents."""

    path: Path
    classes: tuple[str, ...]
    settings: dict[str, Any]
    weights: Mapping[str, Tensor]
    entries: dict[str, Any]
    """Everything in the file."""

    @staticmethod
    def read(path: str | Path) -> "Checkpoint":
        """Read tensors and plain containers only. A run folder stands for its best checkpoint."""
        path = Path(path)
        if path.is_dir():
            path = path / "checkpoints" / "best.ckpt"
        if not path.is_file():
            raise InputError(f"The checkpoint {path} does not exist.")
        try:
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            entry = content[ENTRY]
            if entry["format"] > FORMAT:
                raise InputError(
                    f"{path} has format {entry['format']}, and this drone-ood reads up to {FORMAT}. Upgrade."
                )
            stored = content["state_dict"]
            prefix = "average." if any(name.startswith("average.") for name in stored) else "model."
            weights = {name.removeprefix(prefix): value for name, value in stored.items() if name.startswith(prefix)}
            settings = json.loads(json.dumps(entry["settings"]))
            if not all(key in settings for key in (*MODEL_KEYS, "data", "shift")):
                raise KeyError("settings")
            return Checkpoint(path, tuple(map(str, entry["classes"])), settings, weights, content)
        except (
            OSError,
            RuntimeError,
            LookupError,
            TypeError,
            ValueError,
            AttributeError,
            pickle.UnpicklingError,
        ) as error:
            raise InputError(f"{path} is not a drone-ood checkpoint, or it is damaged.") from error

    def build(self, settings: Settings | None = None) -> Detector:
        """The trained model in evaluation mode. `settings` may differ from the stored ones in thresholds."""
        model = build_model(settings or self.settings, len(self.classes), download=False)
        try:
            model.load_state_dict(self.weights)
        except RuntimeError as error:
            raise InputError(
                f"{self.path} holds a different network from the one that these settings describe."
            ) from error
        return model.eval()

    def start_from(self, settings: Settings, classes: Sequence[str]) -> Detector:
        """The model to fine-tune on `classes`. If they are not its own, the layers that name classes start afresh."""
        if tuple(classes) == self.classes:
            return self.build(settings).train()
        model = build_model(settings, len(classes), download=False)
        fresh = {name: value for name, value in model.state_dict().items() if name.startswith(model.class_layers)}
        return replace(self, classes=tuple(classes), weights={**self.weights, **fresh}).build(settings).train()
