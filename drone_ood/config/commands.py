"""What each command takes: its schema, its help, and the settings that can affect it."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from drone_ood.config.schema import BenchmarkConfig, Config, EvalConfig, ExportConfig, PredictConfig, TrainConfig

NETWORK = "width backbone* neck* head* detector* mask.* experiment recipe row"
DEVICE = "trainer.accelerator trainer.devices trainer.precision"
_TRAINING = (
    "mask.name mask.weight mask.spread mask.ratio head.start backbone.pretrained backbone.freeze_* "
    "detector.regions detector.box_beta data.augment data.crop data.repeats data.frame_stride data.cache_gb"
)
_BAR = "trainer.enable_progress_bar"
_CKPT = "a run folder, a checkpoint, an export or drone_fast"
_RUN_DIR = {"run_dir=DIR": "where to write; a new runs/DATE_TIME by default"}
_DATA = {
    "data=NAME": "visdrone, uavdt, bdd100k, coco, yolo, voc, csv, mot",
    "data.root=DIR": "the dataset's folder",
}
_TUNING = {
    "data.image_size=N": "the long side, or [LONG,SHORT], that images fit in",
    "data.tile=N": "detect in tiles at full resolution instead",
    "head.threshold=P": "lower opens a sparse head's masks wider",
}


def matches(key: str, patterns: str | Iterable[str]) -> bool:
    """Whether a dotted key fits any of the shell patterns, which a string separates by spaces."""
    return any(fnmatchcase(key, pattern) for pattern in (patterns.split() if isinstance(patterns, str) else patterns))


class Command(NamedTuple):
    """A command reads the keys of its `help` and those that match `reads`, unless they match `ignores`."""

    summary: str
    schema: type[Config]
    help: dict[str, str]
    reads: str
    ignores: str = ""

    def takes(self, key: str) -> bool:
        """Whether setting `key` can make a difference."""
        own = [shown.partition("=")[0] for shown in self.help]
        return matches(key, [*own, *self.reads.split()]) and not matches(key, self.ignores)


COMMANDS = {
    "train": Command(
        "train a detector, then score it and draw what it does",
        TrainConfig,
        _DATA
        | {
            "experiment=NAME": "drone_fast, drone_accurate, drone_robust, or a table",
            "size=NAME": "the schedule: paper, finetune, small or demo",
            "detector=NAME": "gfl, retinanet, fsaf, fcos, faster_rcnn, cascade_rcnn",
            "head=NAME": "ceasc, dense, querydet; also mask=, backbone=, neck=",
            "init=RUN": "fine-tune this model, drone_fast or imagenet",
            "resume=RUN": "carry on with this run",
            "trainer.max_epochs=N": "the length; stretch=2 doubles it",
            "trainer.max_time=D:H:M:S": "end by this time, with the schedule complete",
            "patience=N": "stop after N validations without a better AP",
            "data.image_size=N": _TUNING["data.image_size=N"],
            "data.batch_size=N": "images a step, over all devices",
            "optimizer.lr=X": "the peak learning rate",
            "trainer.devices=N": "how many GPUs",
            "logger=NAME": "wandb (offline unless logged in), csv or tensorboard",
        }
        | _RUN_DIR,
        "*",
    ),
    "eval": Command(
        "score a checkpoint, or anyone's result files",
        EvalConfig,
        {"ckpt=PATH": _CKPT, "predictions=PATH": "result files instead: a file, a folder or a zip"}
        | {"subset=true": "score only the images that have a result file"}
        | {"corruptions=all": "score in darkness, fog, rain and more too; or a list"}
        | _DATA
        | {"data.split=NAME": "the split to score", "shift=NAME": "repeat the scores for each side of a shift"}
        | _TUNING
        | _RUN_DIR,
        f"{NETWORK} {DEVICE} {_BAR} data.* shift.* trainer.limit_val_batches seed",
        _TRAINING,
    ),
    "predict": Command(
        "detect, track and count in images, video, streams and mosaics",
        PredictConfig,
        {
            "source=PATH": "a file, folder, quoted glob, URL or camera number",
            "ckpt=PATH": "a run, a checkpoint or an export; else drone_fast",
            "min_score=P": "the lowest score to keep; else each class's own",
            "classes=[NAME,...]": "keep only these classes",
            "track=true": "follow objects, and count each once",
            "save=[NAME,...]": "json, geojson, or datasets: yolo, coco, csv, mot",
            "save_images=false": "leave the images out of those datasets",
            "stride=N": "take every Nth frame",
            "max_frames=N": "stop after N frames",
            "timeout=SECONDS": "give up on a silent URL or camera; 10 by default",
            "gsd=METRES": "read a GeoTIFF at this size of a pixel",
            "annotate=false": "write no pictures or videos",
            "masks=true": "darken what the head skipped",
        }
        | _TUNING
        | _RUN_DIR,
        f"{NETWORK} {DEVICE} {_BAR} data.bands data.contrast",
        _TRAINING,
    ),
    "export": Command(
        "write a checkpoint for ONNX or OpenVINO, or without its training state",
        ExportConfig,
        {
            "ckpt=PATH": "a run folder or a checkpoint; else drone_fast",
            "format=NAME": "onnx, onnx_fixed (one frame size), openvino, weights",
            "precision=NAME": "fp32, fp16 or int8",
            "source=PATH": "images to calibrate on; else the run's own",
            "batch=N": "take N images a call",
            "resize=false": "leave resizing to the caller",
            "nms=false": "leave non-maximum suppression to the caller",
            "shape=[W,H]": "fix the size of frames; onnx_fixed and openvino",
            "budget=N": "at a fixed size, a branch's most active positions",
            "detector.min_score=P": "the lowest score that the export gives",
        }
        | _TUNING
        | _RUN_DIR,
        f"{NETWORK} data.bands data.contrast data.root",
        _TRAINING,
    ),
    "benchmark": Command(
        "time a model beside its dense twin",
        BenchmarkConfig,
        {
            "ckpt=PATH": "a run, checkpoint or export; else an untrained one",
            "mode=NAME": "inference, or train",
            "active=P": "set the masks to this ratio; 0.1 when untrained",
            "batch=N": "inference: images a call",
            "images=N": "inference: how many different images",
            "seconds=X": "inference: time to spend on measuring",
            "steps=N": "train: steps to time",
            "width=N": "an untrained model, with detector=, head=, backbone=",
        }
        | _RUN_DIR,
        "*",
        "resume init genotype logger* stretch patience checkpoint_minutes optimizer.lr schedule* trainer.max_*",
    ),
    "inspect": Command(
        "count, draw and check a dataset",
        Config,
        _DATA
        | {
            "data.domains=CSV": "a file of image,domain rows",
            "shift=NAME": "also count each side of a shift",
            "data.image_size=N": "the input size for which the foreground is measured",
            "neck.strides=[N,...]": "the levels for which it is measured",
        }
        | _RUN_DIR,
        f"data.* shift.* neck detector size recipe experiment {_BAR}",
        "data.cache_gb data.augment data.crop data.repeats data.batch_size data.workers",
    ),
}
