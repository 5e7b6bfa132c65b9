"""Writing a detector as one ONNX file, with its resizing, padding, NMS and class names inside.

The file takes `image`, which is `[height, width, 3]` RGB bytes. It gives `boxes` in that image's pixels, `scores`,
`labels`, the `active` ratio and the `overflow` of a fixed budget.
"""

import json
import logging
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import compose, parser

from drone_ood.data.images import Resize, padded
from drone_ood.errors import InputError
from drone_ood.files import replacing
from drone_ood.inference.artifact import ENTRY, Metadata
from drone_ood.inference.export.graphs import postprocessing, preprocessing
from drone_ood.inference.export.network import TracedDetector
from drone_ood.inference.fusion import fuse_detector
from drone_ood.models.detectors.base import Detector
from drone_ood.models.detectors.one_stage import OneStage
from drone_ood.models.heads.masks import mask_policies
from drone_ood.settings import plain
from drone_ood.structures import SIZE_MULTIPLE

_OPSET = 18

_NO_LIMIT = 2**31 - 1


def write_onnx(path: Path, model: Detector, metadata: Metadata, resize: Resize, budget: int | None = None) -> None:
    """Export for images of any size, or for the metadata's one `shape` with a `budget` of active positions."""
    names, shape = {part: metadata.settings[part]["name"] for part in ("detector", "head")}, metadata.shape
    if not isinstance(model, OneStage):
        raise InputError(f"detector={names['detector']} has two stages, and only one-stage detectors export.")
    if shape and model.head.is_sparse and not mask_policies(model):
        raise InputError(f"head={names['head']} has no mask policy to hold to a budget. Use format=onnx.")
    network = _trace(model, None if shape is None else padded(resize.size(shape)), budget)
    limit = model.max_detections if shape or model.caps["max_detections"] else _NO_LIMIT
    before, after = preprocessing(resize, shape), postprocessing(model.num_classes, model.nms_iou, limit, bool(shape))
    header = f'<ir_version: {network.ir_version}, opset_import: ["" : {_OPSET}]>'
    whole = compose.merge_models(
        parser.parse_model(header + before), network, [("fitted", "net/images"), ("fitted_size", "net/sizes")]
    )
    whole = compose.merge_models(
        whole,
        parser.parse_model(header + after),
        [("net/candidates", "found"), ("net/threshold", "threshold"), ("undo", "factors")],
    )
    # The threshold is an input with a default, or a constant where shapes are fixed.
    graph, default = whole.graph, np.array([model.min_score], np.float32)
    graph.initializer.append(onnx.numpy_helper.from_array(default, "min_score"))
    graph.node.insert(0, onnx.helper.make_node("Identity", ["min_score"], [graph.input[-1].name]))
    graph.input[-1].name = "min_score"
    if shape:
        del graph.input[-1]
    for part in (graph, *graph.node, *graph.value_info, *graph.initializer, *graph.input, *graph.output):
        del part.metadata_props[:]  # the exporter's stack traces name this machine's folders
        part.doc_string = ""
    properties = {"classes": metadata.class_names, ENTRY: plain(metadata)}
    onnx.helper.set_model_props(whole, {key: json.dumps(value) for key, value in properties.items()})
    with replacing(path) as partial:
        partial.write_bytes(whole.SerializeToString())


def _trace(model: OneStage, size: tuple[int, int] | None, budget: int | None) -> onnx.ModelProto:
    fuse_detector(model, cudnn=False)
    width, height = size or (17 * SIZE_MULTIPLE, 13 * SIZE_MULTIPLE)
    inputs = torch.zeros(1, 3, height, width), torch.tensor([[float(width), height]]), torch.tensor([0.05])
    free = {
        axis: SIZE_MULTIPLE * torch.export.Dim(name, min=1, max=1024) for axis, name in ((2, "rows"), (3, "columns"))
    }
    for name in ("torch.onnx", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            TracedDetector(model.requires_grad_(False), budget).eval(),
            inputs,
            dynamic_shapes=None if size else (free, None, None),
            input_names=["images", "sizes", "min_score"],
            output_names=["candidates", "threshold", "active", "overflow"],
            opset_version=_OPSET,
            verbose=False,
        )
    assert program is not None
    network = compose.add_prefix(program.model_proto, "net/")
    for output in network.graph.output[2:]:
        network.graph.node.append(onnx.helper.make_node("Identity", [output.name], [output.name.removeprefix("net/")]))
        output.name = output.name.removeprefix("net/")
    return network
