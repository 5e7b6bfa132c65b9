"""Self-contained checkpoints.

Beside Lightning's own entries, a checkpoint has a `drone_ood` entry with the format version, the class names and the
run's settings as plain containers. The detector's weights are in `state_dict` under `model.`, or under `average.`
in a `last.ckpt` that also keeps their moving average.
"""

import json
import pickle
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from drone_ood.errors import InputError
from drone_ood.inference.predictor import BasePredictor, Predictor
from drone_ood.models.build import MODEL_KEYS, Settings, build_model
from drone_ood.models.detectors.base import Detector

FORMAT = 1
ENTRY = "drone_ood"
ONNX_HINT = "ONNX needs three more packages: pip install onnx onnxscript onnxruntime"


def describe(settings: Settings, classes: Sequence[str]) -> dict[str, Any]:
    """The `ENTRY` of a checkpoint."""
    return {"format": FORMAT, "classes": list(classes), "settings": dict(settings)}


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's contents."""

    STORED_KEYS: ClassVar[tuple[str, ...]] = (*MODEL_KEYS, "data", "shift")
    """The settings that every checkpoint has."""

    path: Path
    classes: tuple[str, ...]
    settings: dict[str, Any]
    weights: Mapping[str, Tensor]
    entries: dict[str, Any]
    """Everything in the file."""

    @staticmethod
    def read(path: str | Path) -> "Checkpoint":
        """Read tensors and plain containers only. A folder stands for its best checkpoint, or its export."""
        path = Path(path)
        if path.is_dir():
            places = [path / name for name in ("checkpoints/best.ckpt", "model.ckpt", "model.onnx", "model_fixed.onnx")]
            path = next(filter(Path.is_file, places), places[0])
        if not path.is_file():
            raise InputError(f"The checkpoint {path} does not exist.")
        try:
            content = _read_onnx(path) if path.suffix.lower() == ".onnx" else torch.load(path, "cpu", weights_only=True)
            entry = content[ENTRY]
            if entry["format"] > FORMAT:
                raise InputError(
                    f"{path} has format {entry['format']}, and this drone-ood reads up to {FORMAT}. Upgrade."
                )
            stored = content["state_dict"]
            prefix = "average." if any(name.startswith("average.") for name in stored) else "model."
            weights = {name.removeprefix(prefix): value for name, value in stored.items() if name.startswith(prefix)}
            settings = json.loads(json.dumps(entry["settings"]))
            if not all(key in settings for key in Checkpoint.STORED_KEYS):
                raise KeyError("settings")
            return Checkpoint(path, tuple(map(str, entry["classes"])), settings, weights, content)
        except (
            OSError,
            RuntimeError,
            LookupError,
            TypeError,
            ValueError,
            AttributeError,
            EOFError,
            struct.error,
            pickle.UnpicklingError,
        ) as error:
            raise InputError(f"{path} is not a drone-ood checkpoint, or it is damaged.") from error

    def build(self, settings: Settings | None = None) -> Detector:
        """The trained model in evaluation mode. `settings` may differ from the stored ones in thresholds."""
        if "session" in self.entries:
            raise InputError(f"{self.path} is an export. Only predict and eval take those; this needs the checkpoint.")
        model = build_model(settings or self.settings, len(self.classes), download=False)
        try:
            model.load_state_dict(self.weights)
        except RuntimeError as error:
            raise InputError(
                f"{self.path} holds a different network from the one that these settings describe."
            ) from error
        return model.eval()

    def predictor(self, settings: Settings) -> BasePredictor:
        """The fastest way to run it, under a command's `settings`."""
        if self.path.suffix.lower() != ".onnx":
            return Predictor.of(self.build(settings), settings)
        from drone_ood.inference.export.running import OnnxPredictor

        detector, data = settings["detector"], settings["data"]
        if data["image_size"] != self.settings["data"]["image_size"] or (data["tile"] is None) != (
            self.settings["data"]["tile"] is None
        ):
            raise InputError(
                f"{self.path} has its resizing built in. Export again with this data.image_size or data.tile."
            )
        if settings["head"] != self.settings["head"]:
            raise InputError(f"{self.path} has its head built in. Export again with these head settings.")
        if detector["min_score"] < (inside := self.settings["detector"]["min_score"]):
            raise InputError(f"{self.path} drops scores under {inside}. Export again with a lower detector.min_score.")
        if self.entries[ENTRY]["shape"] and data["tile"] is None:  # it resizes its one shape itself
            data["image_size"] = self.entries[ENTRY]["shape"]
        return OnnxPredictor(self.entries["session"], detector["min_score"], data["tile"], detector["nms_iou"])

    def start_from(self, settings: Settings, classes: Sequence[str]) -> Detector:
        """The model to fine-tune on `classes`. If they are not its own, the layers that name classes start afresh."""
        if tuple(classes) == self.classes:
            return self.build(settings).train()
        model = build_model(settings, len(classes), download=False)
        fresh = {name: value for name, value in model.state_dict().items() if name.startswith(model.class_layers)}
        return replace(self, classes=tuple(classes), weights={**self.weights, **fresh}).build(settings).train()


def _read_onnx(path: Path) -> dict[str, Any]:
    if not find_spec("onnxruntime"):
        raise InputError(ONNX_HINT)
    from drone_ood.inference.export.running import open_session

    session, metadata = open_session(path)
    return metadata | {"session": session, "state_dict": {}}
