"""The typed sections of a config, which the layers below `config/` receive. Nothing here imports PyTorch."""

import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

WEIGHTLESS = (
    "backbone.auto_contrast backbone.norm_adaptation head.threshold detector.min_score detector.nms_iou "
    "detector.candidates detector.max_detections"
)
"""The settings of a network that change no weight."""

CAMERA = re.compile(r"(?:/dev/video)?([0-9]{1,2})")
ADDRESS = re.compile(r"\w{2,}://.*", re.DOTALL)
"""The forms of `source` that are not paths."""

Count = Annotated[int, Meta(ge=1)]
Natural = Annotated[int, Meta(ge=0)]
NonNegative = Annotated[float, Meta(ge=0, le=1e30)]
Ratio = Annotated[float, Meta(ge=0, le=1)]
Probability = Annotated[float, Meta(ge=1e-6, le=1 - 1e-6)]
Side = Annotated[int, Meta(ge=32, le=8192)]
"""A side of the network's input, in pixels."""
Cap = Annotated[int, Meta(ge=1, le=10**6)]
"""A limit on the boxes of an image."""
Limit = Annotated[int, Meta(ge=-1)]
"""A count, where -1 is no limit."""


class Decoding(NamedTuple):
    """How a file's values become RGB bytes: `data.bands` and `data.contrast`."""

    bands: tuple[int, ...] | None = None
    contrast: tuple[float, float] | str = "auto"


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A group of settings. Its `options` are those that a schema cannot know, and are written beside the others."""

    options: dict[str, Any] = {}


class Part(Section, frozen=True, kw_only=True):
    """A registered class or function, whose own keyword arguments are the `options`."""

    name: str

    def build[T](self, table: Mapping[str, Callable[..., T]], *args: Any, **kwargs: Any) -> T:
        """Call this part's entry in `table`."""
        return table[self.name](*args, **kwargs, **self.options)


class LossConfig(Section, frozen=True, kw_only=True):
    """Loss weights, each None where the model has no such term. `name` is an extra loss from a plug-in."""

    name: str | None = None
    alpha: NonNegative | None = None
    beta: NonNegative | None = None
    lambda_ctx: NonNegative | None = None
    lambda_p: NonNegative | None = None

    def weights(self, *names: str) -> dict[str, float]:
        """The named loss weights that the model has."""
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


class ModelConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The sections that describe a detector."""

    width: Annotated[int, Meta(ge=8, le=2048)]
    backbone: Part
    neck: Part
    head: Part
    mask: Part | None = None
    detector: Part
    assigner: Part
    loss: LossConfig = LossConfig()


class ShiftConfig(Section, frozen=True, kw_only=True):
    """A preset of the dataset's, or the user's own `source` and `target` domains."""

    name: str = "none"
    source: list[str | int] | str | int | None = None
    target: list[str | int] | str | int | None = None


class DataConfig(Part, frozen=True, kw_only=True):
    """A dataset and how it is fed. The `options` are its reader's."""

    root: str | None = None
    split: str = "val"
    image_size: Side | tuple[Side, Side] = (1333, 800)
    batch_size: Count = 4
    repeats: Count = 5
    crop: Side | None = None
    augment: str = "paper"
    tile: Side | None = None
    domains: str | None = None
    shifts: dict[str, dict[Literal["source", "target"], list[str]]] = {}
    holdout: Annotated[float, Meta(ge=0, le=0.9)] = 0.15
    workers: Natural | Literal["auto"] = "auto"
    cache_gb: NonNegative = 1.0
    grouping: Literal["content", "names"] = "content"
    bands: Annotated[tuple[Count, ...], Meta(min_length=1, max_length=3)] | None = None
    contrast: tuple[float, float] | Literal["auto"] = "auto"

    @property
    def decoding(self) -> "Decoding":
        """The settings that turn a file's values into RGB bytes."""
        return Decoding(self.bands, self.contrast)


class TrainerConfig(Section, frozen=True, kw_only=True):
    """Arguments of Lightning's `Trainer`, where `precision` may also be `auto`. The `options` are further ones."""

    max_epochs: Limit = 15
    max_steps: Limit = -1
    max_time: Annotated[str, Meta(pattern=r"^\d+:\d+:\d+:\d+$")] | dict[str, int] | None = None
    limit_train_batches: Count | Ratio = 1.0
    limit_val_batches: Natural | Ratio = 1.0
    check_val_every_n_epoch: Count | None = 1
    val_check_interval: Count | Ratio | str | None = None
    num_sanity_val_steps: Limit = 0
    overfit_batches: Natural | Ratio = 0.0
    accumulate_grad_batches: Count = 1
    gradient_clip_val: NonNegative | None = 10.0
    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"] = "auto"
    devices: Limit | list[Natural] | Literal["auto"] = 1
    num_nodes: Count = 1
    strategy: str = "auto"
    precision: int | str = "auto"
    deterministic: bool | Literal["warn"] | None = None
    log_every_n_steps: Count = 20
    enable_progress_bar: bool = True


class LoggerConfig(Section, frozen=True, kw_only=True):
    """Where a run's values go besides `metrics.csv`. The other fields are W&B's."""

    name: Literal["wandb", "csv", "tensorboard"] = "csv"
    project: str = "drone-ood"
    entity: str | None = None
    group: str | None = None
    run_name: str | None = None


class SearchConfig(Section, frozen=True, kw_only=True):
    """The architecture's Adam, when a node settles, and the weights' `optimizer` under `task=search_retrain`."""

    lr: NonNegative = 3e-4
    weight_decay: NonNegative = 1e-3
    tolerance: NonNegative = 1e-3
    min_epochs: Natural | None = None
    optimizer: Part | None = None
    inherit: bool = False
    """Whether retraining carries on with the search's weights."""


class FitConfig(Struct, frozen=True, kw_only=True):
    """The part of a config that a LightningModule reads."""

    seed: int
    trainer: TrainerConfig
    ood: Part
    loss: LossConfig
    optimizer: Part
    schedule: Part
    backbone_rate: float
    average: float
    compile: bool


def plain(value: Any) -> Any:
    """A config or a section as YAML's containers, with each section's options beside its other settings."""
    if not isinstance(value, ModelConfig | Section):
        return msgspec.json.decode(msgspec.json.encode(value))
    fields = msgspec.structs.asdict(value)
    fields |= fields.pop("options", {})
    return {name: plain(field) for name, field in fields.items()}


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        is_nested = isinstance(value, Mapping) and value
        flat |= flatten(value, f"{prefix}{key}.") if is_nested else {f"{prefix}{key}": value}
    return flat


def unflatten(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`. A dotted key beats a plain value in the place of its section."""
    settings: dict[str, Any] = {}
    for key in sorted(flat, key=lambda key: key.count(".")):
        *parents, leaf = key.split(".")
        section = settings
        for parent in parents:
            section[parent] = dict(section[parent]) if isinstance(section.get(parent), dict) else {}
            section = section[parent]
        section[leaf] = flat[key]
    return settings
