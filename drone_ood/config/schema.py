"""The config of each command. A default that no YAML file gives is here, or in the signature of the part."""

from typing import Annotated, Literal, get_args

from msgspec import Meta

from drone_ood.settings import (
    Count,
    DataConfig,
    LoggerConfig,
    ModelConfig,
    NonNegative,
    Part,
    Ratio,
    SearchConfig,
    ShiftConfig,
    TrainerConfig,
)

Seed = Annotated[int, Meta(ge=0, le=2**32 - 1)]
DatasetFormat = Literal["yolo", "coco", "csv", "mot"]
DATASET_FORMATS = get_args(DatasetFormat)
Saved = Literal["json", "geojson", DatasetFormat]


class Config(ModelConfig, frozen=True, kw_only=True):
    """The sections that every command has."""

    run_dir: str = ""
    data: DataConfig
    shift: ShiftConfig = ShiftConfig()
    trainer: TrainerConfig = TrainerConfig()
    auto: tuple[str, ...] = ()
    """The settings that are yet to be chosen from the data."""


class TrainConfig(Config, frozen=True, kw_only=True):
    task: Literal["detect", "search", "retrain", "search_retrain"] = "detect"
    seed: Seed = 0
    optimizer: Part
    schedule: Part
    ood: Part
    nas: str | None = None
    search: SearchConfig | None = None
    logger: LoggerConfig = LoggerConfig()
    init: str | None = None
    resume: str | None = None
    genotype: str | None = None
    stretch: Annotated[float, Meta(ge=1e-3, le=1e6)] = 1.0
    """The factor that `trainer.max_epochs` has been multiplied by."""
    patience: Count | None = None
    average: Ratio = 0.0
    backbone_rate: NonNegative = 1.0
    checkpoint_minutes: NonNegative = 15.0
    compile: bool = False


class EvalConfig(Config, frozen=True, kw_only=True):
    ckpt: str | None = None
    predictions: str | None = None
    subset: bool = False
    corruptions: list[str] | str | None = None
    seed: Seed = 0


class PredictConfig(Config, frozen=True, kw_only=True):
    ckpt: str | None = None
    source: str | None = None
    min_score: Ratio | None = None
    annotate: bool = True
    masks: bool = False
    track: bool = False
    stride: Count = 1
    max_frames: Count | None = None
    classes: list[str | int] | str | None = None
    timeout: Annotated[float, Meta(ge=0.1, le=86400)] = 10.0
    gsd: Annotated[float, Meta(ge=1e-4, le=1000)] | None = None
    save: list[Saved] | Saved | None = None
    """None is `json`, and `geojson` for mosaics."""
    save_images: bool = True

    @property
    def saved(self) -> list[Saved]:
        """The formats that were asked for."""
        return ["json"] if self.save is None else [self.save] if isinstance(self.save, str) else self.save


class ExportConfig(Config, frozen=True, kw_only=True):
    ckpt: str | None = None
    format: Literal["onnx", "onnx_fixed", "openvino", "weights"] = "onnx"
    precision: Literal["fp32", "fp16", "int8"] = "fp32"
    source: str | None = None
    batch: Annotated[int, Meta(ge=1, le=256)] | None = None
    resize: bool = True
    nms: bool = True
    shape: tuple[Count, Count] | None = None
    budget: Count = 3800


class BenchmarkConfig(TrainConfig, frozen=True, kw_only=True):
    ckpt: str | None = None
    mode: Literal["inference", "train"] = "inference"
    active: Ratio | None = None
    batch: Count = 1
    images: Count = 8
    seconds: NonNegative = 10.0
    steps: Count = 30


SHIPPED, IMAGENET = "drone_fast", "imagenet"
"""Values of `ckpt` and `init` that are not paths."""
MODEL_KEYS = ModelConfig.__struct_fields__
STORED_KEYS = (*MODEL_KEYS, "data", "shift")
"""The sections that every stored model has."""
PATH_KEYS = ("run_dir", "ckpt", "init", "resume", "genotype", "source", "predictions", "data.root", "data.domains")
