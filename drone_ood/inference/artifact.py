"""Stored models: checkpoints, weights and exports. A runtime turns one into a predictor.

Beside Lightning's own entries, a checkpoint has its `Metadata` under `drone_ood`. The detector's weights are in
`state_dict` under `model.`, or under `average.` in a `last.ckpt` that also keeps their moving average.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from drone_ood.errors import InputError
from drone_ood.files import replacing
from drone_ood.models.build import build_model
from drone_ood.models.detectors.base import Detector
from drone_ood.settings import ModelConfig, flatten, plain

FORMAT = 2
ENTRY = "drone_ood"


class Metadata(msgspec.Struct, frozen=True):
    """The description of a model that every stored form carries."""

    format: int
    class_names: tuple[str, ...] = msgspec.field(name="classes")
    settings: dict[str, Any]
    """The config as plain containers, with the input size and the thresholds."""
    shape: tuple[int, int] | None = None
    """The one image size that a fixed export takes."""

    @staticmethod
    def of(config: ModelConfig, class_names: Sequence[str], shape: tuple[int, int] | None = None) -> "Metadata":
        """The metadata of a model that is stored now."""
        return Metadata(FORMAT, tuple(class_names), plain(config), shape)


@dataclass(frozen=True)
class Artifact:
    """A stored model's contents."""

    path: Path
    metadata: Metadata
    entries: dict[str, Any]
    """Everything in a checkpoint. An export has its serialised `graph`."""

    @staticmethod
    def read(path: Path, migrate: Callable[[dict[str, Any]], None]) -> "Artifact":
        """Read tensors and plain containers only. `migrate` brings the entries of an earlier format up to date."""
        if not path.is_file():
            raise InputError(f"The checkpoint {path} does not exist.")
        try:
            entries = _read_onnx(path) if path.suffix.lower() == ".onnx" else torch.load(path, "cpu", weights_only=True)
            if (found := entries[ENTRY]["format"]) > FORMAT:
                raise InputError(f"{path} has format {found}, and this drone-ood reads up to {FORMAT}. Upgrade.")
            migrate(entries)
            return Artifact(path, msgspec.convert(plain(entries[ENTRY]), Metadata), entries)
        except InputError:
            raise
        except Exception as error:  # the readers' errors share no narrower base class
            raise InputError(f"{path} is not a drone-ood checkpoint, or it is damaged.") from error

    @property
    def is_export(self) -> bool:
        """Whether it is a graph for another runtime, rather than PyTorch weights."""
        return "graph" in self.entries

    @property
    def weights(self) -> dict[str, Tensor]:
        """The detector's weights, which are the averaged ones if it has those."""
        stored = self.entries.get("state_dict", {})
        prefix = "average." if any(name.startswith("average.") for name in stored) else "model."
        return {name.removeprefix(prefix): value for name, value in stored.items() if name.startswith(prefix)}

    def build(self, config: ModelConfig) -> Detector:
        """The trained model in evaluation mode. `config` may differ from the stored one in thresholds."""
        if self.is_export:
            raise InputError(f"{self.path} is an export. Only predict and eval take those; this needs the checkpoint.")
        model = build_model(config, len(self.metadata.class_names), download=False)
        try:
            model.load_state_dict(self.weights)
        except RuntimeError as error:
            asked, stored = flatten(plain(config)), flatten(self.metadata.settings)
            changed = (key for key in asked if asked[key] != stored.get(key, asked[key]))
            parts = [key for key in changed if key.startswith(ModelConfig.__struct_fields__)]
            cause = f"a different network from the one that these settings describe (see {', '.join(parts)})"
            raise InputError(f"{self.path} holds {cause if parts else 'damaged weights'}.") from error
        return model.eval()


def write_weights(path: Path, model: Detector, metadata: Metadata) -> None:
    """Write a checkpoint without training state."""
    with replacing(path) as partial, partial.open("wb") as file:
        torch.save({ENTRY: plain(metadata), "state_dict": model.state_dict(prefix="model.")}, file)


def require_onnx() -> None:
    """Refuse early if the `onnx` extra is not installed."""
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise InputError("ONNX needs three more packages: pip install onnx onnxscript onnxruntime")


def _read_onnx(path: Path) -> dict[str, Any]:
    require_onnx()
    import onnx

    graph = path.read_bytes()
    properties = {entry.key: entry.value for entry in onnx.load_from_string(graph).metadata_props}
    return {ENTRY: json.loads(properties[ENTRY]), "graph": graph}
