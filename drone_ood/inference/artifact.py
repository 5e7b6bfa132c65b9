"""Stored models: checkpoints, weights and exports. A runtime turns one into a predictor.

Beside Lightning's own entries, a checkpoint has its `Metadata` under `drone_ood`. The detector's weights are in
`state_dict` under `model.`, or under `average.` in a `last.ckpt` that also keeps their moving average.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal
from xml.etree import ElementTree

import msgspec
import torch
from torch import Tensor
from torch.nn.modules.module import register_module_parameter_registration_hook

from drone_ood.data.splits import StoredSplit
from drone_ood.errors import InputError
from drone_ood.files import opened_zip, replacing
from drone_ood.imports import require
from drone_ood.models.build import build_model
from drone_ood.models.detectors.base import Detector
from drone_ood.settings import WEIGHTLESS, ModelConfig, Ratio, flatten, plain

FORMAT = 2
ENTRY = "drone_ood"
FITTING = "fitting/"
"""How the names of an export's resizing and padding nodes start."""

_MOST_VALUES = 10**5
_SPARE_PARAMETERS = 10**8
"""What building may make beyond a file's own weights, such as a backbone's classifier, which is then dropped."""

Extent = Annotated[int, msgspec.Meta(ge=1, le=2**14)]


class ExportOptions(msgspec.Struct, frozen=True):
    """How a graph was exported."""

    precision: Literal["fp32", "fp16", "int8"]
    batch: Annotated[int, msgspec.Meta(ge=1, le=256)] | None
    resize: bool
    nms: bool


class Metadata(msgspec.Struct, frozen=True):
    """The description of a model that every stored form carries."""

    format: int
    class_names: tuple[str, ...] = msgspec.field(name="classes")
    settings: dict[str, Any]
    """The config as plain containers, with the input size and the thresholds."""
    shape: tuple[Extent, Extent] | None = None
    """The one image size that a fixed export takes."""
    split: StoredSplit | None = None
    """The images of a user's dataset that the model trained on, and those that were held out."""
    thresholds: tuple[Ratio, ...] | None = None
    """Each class's score with the best F1 in validation."""
    export: ExportOptions | None = None
    """None for PyTorch weights, and for a graph that runs only whole, on one image in fp32."""

    def __post_init__(self) -> None:
        if self.thresholds is not None and len(self.thresholds) != len(self.class_names):
            raise ValueError("each class needs one threshold")

    @staticmethod
    def of(config: ModelConfig, class_names: Sequence[str], split: StoredSplit | None = None) -> "Metadata":
        """The metadata of a model that is stored now."""
        return Metadata(FORMAT, tuple(class_names), plain(config), None, split)


@dataclass(frozen=True)
class Artifact:
    """A stored model's contents."""

    path: Path
    metadata: Metadata
    entries: dict[str, Any]
    """Everything in a checkpoint. An export has its serialised `graph`, and OpenVINO's its `binary` weights too."""

    @staticmethod
    def read(path: Path, migrate: Callable[[dict[str, Any]], None]) -> "Artifact":
        """Read tensors and plain containers only. `migrate` brings the entries of an earlier format up to date."""
        if not path.is_file():
            raise InputError(f"The checkpoint {path} does not exist.")
        try:
            entries = {".onnx": _read_onnx, ".xml": _read_openvino}.get(path.suffix.lower(), _read_checkpoint)(path)
            if (found := entries[ENTRY]["format"]) > FORMAT:
                raise InputError(f"{path} has format {found}, and this drone-ood reads up to {FORMAT}. Upgrade.")
            _refuse_endless(entries[ENTRY], path)
            migrate(entries)
            artifact = Artifact(path, msgspec.convert(plain(entries[ENTRY]), Metadata), entries)
            if not artifact.metadata.class_names or not all(map(torch.is_tensor, artifact.weights.values())):
                raise ValueError("it lacks classes or weights")
            return artifact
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
            raise InputError(f"{self.path} is an export. This needs the checkpoint that it was made from.")
        with _at_most(self.path.stat().st_size + _SPARE_PARAMETERS, self.path):
            model = build_model(config, len(self.metadata.class_names), download=False)
        try:
            model.load_state_dict(self.weights)
        except (RuntimeError, AttributeError) as error:
            asked, stored = flatten(plain(config)), flatten(self.metadata.settings)
            changed = (key for key in asked if asked[key] != stored.get(key, asked[key]))
            parts = [key for key in changed if key.startswith(ModelConfig.__struct_fields__)]
            parts = [key for key in parts if key not in WEIGHTLESS.split()]
            cause = f"a different network from the one that these settings describe (see {', '.join(parts)})"
            raise InputError(f"{self.path} holds {cause if parts else 'damaged weights'}.") from error
        return model.eval()


def write_weights(path: Path, model: Detector, metadata: Metadata) -> None:
    """Write a checkpoint without training state."""
    with replacing(path) as partial, partial.open("wb") as file:
        torch.save({ENTRY: plain(metadata), "state_dict": model.state_dict(prefix="model.")}, file)


def weights_digest(binary: bytes) -> str:
    """What ties an OpenVINO export's two files together."""
    return hashlib.blake2b(binary, digest_size=16).hexdigest()


@contextmanager
def _at_most(parameters: int, path: Path) -> Iterator[None]:
    """Stop building a network far larger than the file that is to fill it, before its memory is touched."""

    def count(module: object, name: str, parameter: Tensor) -> None:
        nonlocal parameters
        if (parameters := parameters - parameter.numel()) < 0:
            raise InputError(f"{path} holds a different network from the much larger one that the settings describe.")

    with register_module_parameter_registration_hook(count):
        yield


def _refuse_endless(value: object, path: Path) -> None:
    """Containers that share their parts take little room in a file, and unfold without end."""
    pending = [value]
    for each in pending:
        pending += each.values() if isinstance(each, dict) else each if isinstance(each, list | tuple) else ()
        if len(pending) > _MOST_VALUES:
            raise InputError(f"{path} is past the limit of {_MOST_VALUES:,} settings and class names.")


def _read_checkpoint(path: Path) -> dict[str, Any]:
    with opened_zip(path) as archive:
        if archive.testzip() is not None:  # PyTorch does not read the checksums
            raise ValueError("a checksum is wrong")
    return torch.load(path, "cpu", weights_only=True)


def _read_onnx(path: Path) -> dict[str, Any]:
    require("onnx", "ONNX")
    import onnx

    model = onnx.load_from_string(graph := path.read_bytes())
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    tensors = [*model.graph.initializer, *(tensor for each in attributes for tensor in (each.t, *each.tensors))]
    if (
        any(tensor.external_data or tensor.data_location for tensor in tensors)
        or any(node.domain for node in model.graph.node)
        or any(each.HasField("g") or each.HasField("sparse_tensor") or each.graphs for each in attributes)
        or model.functions
        or model.graph.sparse_initializer
    ):
        raise InputError(f"{path} has external data, loops or custom operators, which no drone-ood export has.")
    return {ENTRY: json.loads({entry.key: entry.value for entry in model.metadata_props}[ENTRY]), "graph": graph}


def _read_openvino(path: Path) -> dict[str, Any]:
    net = ElementTree.fromstring(graph := path.read_bytes())
    about = {entry.get("name", entry.tag): entry.attrib.get("value", "") for entry in net.iterfind("rt_info/*")}
    entries = {ENTRY: json.loads(about[ENTRY]), "graph": graph}
    if net.find("layers/layer/*/layers") is not None:
        raise InputError(f"{path} has loops, which no drone-ood export has.")
    weights = path.with_suffix(".bin")
    if not weights.is_file() or weights_digest(binary := weights.read_bytes()) != about["weights_digest"]:
        raise InputError(f"{path} needs its weights beside it, but {weights.name} is missing, damaged or another's.")
    return entries | {"binary": binary}
