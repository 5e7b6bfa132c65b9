"""`drone_ood.export`."""

import logging
import os
from collections.abc import Iterator

import numpy as np
import torch
from msgspec.structs import replace

from drone_ood.api.run_folder import EXPORTS, Run, RunFolder
from drone_ood.api.session import Settings, as_request, configure
from drone_ood.config.schema import STORED_KEYS, ExportConfig
from drone_ood.data.images import Resize, read_pixels
from drone_ood.data.samples import single_batch
from drone_ood.data.splits import Splits
from drone_ood.data.streams import Stream
from drone_ood.errors import InputError
from drone_ood.files import write_json
from drone_ood.imports import require
from drone_ood.inference.agreement import agreement
from drone_ood.inference.artifact import Artifact, ExportOptions, Metadata, write_weights
from drone_ood.inference.runtimes import open_predictor
from drone_ood.inference.runtimes.exported import network_size
from drone_ood.inference.runtimes.pytorch import TorchPredictor
from drone_ood.settings import ADDRESS
from drone_ood.structures import Batch

log = logging.getLogger(__name__)

_SAMPLES = 48
"""Two in three calibrate, and the rest check the result."""
_TENSORRT_TOP_K = 3840
_POOR_AGREEMENT = 0.8


def export(*settings: Settings) -> Run:
    """Write `ckpt` in the `format` asked for. The result's `path` is the file, and its `metrics` the agreement."""
    config, artifact = configure(as_request("export", settings))
    assert artifact is not None
    folder, metadata = RunFolder(config.run_dir), _metadata(config, artifact)
    path = folder.dir / EXPORTS[config.format]
    if config.format == "weights":
        if path.exists():
            raise InputError(f"{path} is a trained model, which would be lost. Choose another run_dir.")
        with folder.writing([path], [artifact.path]):
            write_weights(path, artifact.build(config), metadata)
        return Run(folder.dir, path=path)

    for extra in {"onnx", config.format.partition("_")[0]}:
        require(extra, f"format={config.format}")
    from drone_ood.inference.export.writing import build_graph, write_onnx, write_openvino

    if metadata.shape and max(config.budget, config.detector.options["candidates"] or 0) >= _TENSORRT_TOP_K:
        log.warning("TensorRT needs budget and detector.candidates to be under %d.", _TENSORRT_TOP_K)
    model, resize = artifact.build(config), Resize.of(config.data)
    samples = []
    if config.precision != "fp32":
        samples = [_sample(pixels, config, network_size(metadata, resize)) for pixels in _images(config, artifact)]
    if config.precision == "int8" and len(samples) < 2:
        raise InputError("precision=int8 needs two images or more to calibrate on. Give source=FOLDER, GLOB or VIDEO.")
    checked, calibration = samples[::3], [sample for at, sample in enumerate(samples) if at % 3]
    outputs = [path, folder.agreement, *[path.with_suffix(".bin")] * (config.format == "openvino")]
    with folder.writing(outputs, [artifact.path]) as clear:
        graph = build_graph(model, metadata, resize, config.budget, calibration, config.format == "openvino")
        clear()
        (write_openvino if config.format == "openvino" else write_onnx)(path, graph)
        if not checked:
            return Run(folder.dir, path=path)
        reference = TorchPredictor(artifact.build(config), torch.device("cpu"), resize=resize, under_protocol=True)
        exported = open_predictor(RunFolder.read_model(path), config, config.data, config.trainer, under_protocol=True)
        write_json(folder.agreement, shares := agreement(reference, exported, checked))
    if shares["boxes"] and min(shares["recall"], shares.get("precision", 0)) < _POOR_AGREEMENT:
        log.warning("precision=%s changes this model's boxes a lot. Score it with eval before use.", config.precision)
    return Run(folder.dir, shares, path)


def _metadata(config: ExportConfig, artifact: Artifact) -> Metadata:
    """The file may be passed on, so it keeps no paths or account names of the machine that trained it."""
    options = {key: value for key, value in config.data.options.items() if key != "url"}
    config = replace(config, data=replace(config.data, root=None, domains=None, options=options))
    metadata = Metadata.of(config, artifact.metadata.class_names, artifact.metadata.split)
    metadata = replace(
        metadata, settings={key: metadata.settings[key] for key in STORED_KEYS}, thresholds=artifact.metadata.thresholds
    )
    if config.format == "weights":
        return metadata
    resize = Resize.of(config.data)
    usual = (config.data.tile,) * 2 if config.data.tile else (resize.long, resize.short)
    shape = config.shape or (usual if config.format == "onnx_fixed" else None)
    return replace(
        metadata, shape=shape, export=ExportOptions(config.precision, config.batch, config.resize, config.nms)
    )


def _images(config: ExportConfig, artifact: Artifact) -> Iterator[np.ndarray]:
    """Images spread over `source`, or over the model's training set if that is at hand."""
    if config.source:
        if ADDRESS.fullmatch(config.source):
            raise InputError("export takes files as its source, and no address.")
        stream = Stream(config.source, RunFolder(config.run_dir).is_pictures, config.data.decoding)
        chosen = _spread(stream.length)
        yield from (frame.read() for at, frame in enumerate(stream) if at in chosen)
    elif config.data.name == "demo" or os.path.exists(config.data.root or ""):
        train = Splits(config.data, config.shift, stored=artifact.metadata.split).for_training[0]
        yield from (read_pixels(train[at]) for at in _spread(len(train)))
    elif config.precision == "fp16":
        log.info("There are no images to check this export on. source= gives some.")


def _spread(count: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, _SAMPLES)).astype(int).tolist()


def _sample(pixels: np.ndarray, config: ExportConfig, size: tuple[int, int] | None) -> Batch:
    """The image at the model's scale. If the network takes only a tile or one `size`, its middle."""
    pixels = Resize.of(config.data)(pixels)
    width, height = size or ((config.data.tile,) * 2 if config.data.tile else pixels.shape[1::-1])
    top, left = max(pixels.shape[0] - height, 0) // 2, max(pixels.shape[1] - width, 0) // 2
    return single_batch(pixels[top : top + height, left : left + width], Resize(None))
