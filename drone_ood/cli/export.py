"""`drone-ood export`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from drone_ood.cli.launch import Job
from drone_ood.cli.stored import settings_with
from drone_ood.data.images import Fit
from drone_ood.errors import InputError, choose, require_count
from drone_ood.files import replacing
from drone_ood.inference.checkpoint import ENTRY, ONNX_HINT, Checkpoint, describe


def run(job: Job) -> None:
    """Write a checkpoint in the `format` asked for."""
    if job.settings["ckpt"] is None:
        raise InputError("export needs ckpt=FILE.")
    name = choose(
        {"onnx": "model.onnx", "onnx_fixed": "model_fixed.onnx", "weights": "model.ckpt"},
        job.settings["format"],
        "format",
    )
    checkpoint = Checkpoint.read(job.settings["ckpt"])
    settings, path = settings_with(checkpoint, job), job.folder / name
    # The file may be passed on, so it keeps no paths or account names of the machine that trained it.
    settings["data"] |= {"root": None, "domains": None}
    settings = {key: settings[key] for key in ("task", *checkpoint.STORED_KEYS)} | {"task": checkpoint.settings["task"]}
    if job.settings["format"] == "weights":
        weights = checkpoint.build(settings).state_dict(prefix="model.")
        with replacing(path) as partial, partial.open("wb") as file:
            torch.save({ENTRY: describe(settings, checkpoint.classes), "state_dict": weights}, file)
    else:
        _onnx(path, checkpoint, settings, job.settings)
    print(f"Wrote {path} ({path.stat().st_size / 1e6:.1f} MB)")


def _onnx(path: Path, checkpoint: Checkpoint, settings: dict[str, Any], options: dict[str, Any]) -> None:
    if not find_spec("onnxscript"):
        raise InputError(ONNX_HINT)
    from drone_ood.inference.export.writing import write_onnx

    if options["format"] == "onnx":
        write_onnx(path, checkpoint, settings)
        return
    fit, tile = Fit.of(settings["data"]), settings["data"]["tile"]
    shape = options["shape"] or ([tile, tile] if tile else [fit.long, fit.short])
    if not isinstance(shape, list) or len(shape) != 2:
        raise InputError(f"shape={shape} must be [WIDTH,HEIGHT].")
    width, height = (require_count(side, "shape") for side in shape)
    write_onnx(path, checkpoint, settings, (width, height), require_count(options["budget"], "budget"))
