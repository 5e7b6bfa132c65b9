"""A detector as one graph with its resizing, padding, NMS and class names inside, for ONNX or OpenVINO.

The graph takes `image`, which is `[height, width, 3]` RGB bytes. It gives `boxes` in that image's pixels, `scores`,
`labels`, the `cutoff` of a limit on boxes, the `active` ratio and the `overflow` of a fixed budget.
"""

import json
import logging
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import compose, parser
from onnxscript import opset18

from drone_ood.data.images import Resize
from drone_ood.errors import InputError
from drone_ood.files import replacing
from drone_ood.imports import import_openvino
from drone_ood.inference.artifact import ENTRY, FITTING, Metadata, weights_digest
from drone_ood.inference.export.graphs import postprocessing, preprocessing
from drone_ood.inference.export.network import TracedDetector
from drone_ood.inference.fusion import fuse_detector, to_half
from drone_ood.inference.runtimes.exported import network_inputs, network_size
from drone_ood.models.detectors.base import Detector
from drone_ood.models.detectors.one_stage import OneStage
from drone_ood.models.heads.masks import mask_policies
from drone_ood.settings import plain
from drone_ood.structures import SIZE_MULTIPLE, Batch

_OPSET = 18
_NO_LIMIT = 2**31 - 2


def build_graph(
    model: Detector, metadata: Metadata, resize: Resize, budget: int, calibration: Iterable[Batch], for_openvino: bool
) -> onnx.ModelProto:
    """The graph that `metadata` describes. With a `shape`, it computes a `budget` of positions. `model` is consumed."""
    names = {part: metadata.settings[part]["name"] for part in ("detector", "head")}
    shape, options = metadata.shape, metadata.export
    assert options is not None
    if not isinstance(model, OneStage):
        raise InputError(f"detector={names['detector']} has two stages, and only one-stage detectors export.")
    if shape and model.head.is_sparse and not mask_policies(model):
        raise InputError(f"head={names['head']} has no mask policy to hold to a budget. Use format=onnx.")
    fuse_detector(model, half=options.precision == "fp16")
    if options.precision == "fp16":
        to_half(model)
    network = _trace(
        TracedDetector(model, budget if shape else None), network_size(metadata, resize), options.batch or 1
    )
    if options.precision == "int8":
        from drone_ood.inference.export.quantize import pyramid_nodes, quantize

        feeds = (feed for batch in calibration for feed in network_inputs(batch, metadata, resize))
        threshold = {"min_score": np.ones(1, np.float32)}
        inputs = ({"pixels": feed["pixels"], "sizes": feed["sizes"]} | threshold for feed in feeds)
        network = quantize(network, pyramid_nodes(network), inputs, symmetric=bool(shape))

    limit = model.max_detections if options.nms and (shape or model.caps["max_detections"]) else _NO_LIMIT
    if shape:
        limit = min(limit, network.graph.output[0].type.tensor_type.shape.dim[1].dim_value)
    before = preprocessing(resize if options.resize else Resize(None), shape, options.batch)
    # Asked for no rows at all, OpenVINO leaves the last frame's outputs in place.
    after = postprocessing(
        model.num_classes, model.nms_iou if options.nms else None, limit, bool(shape), options.batch, for_openvino
    )
    whole = _join(before, network, after)
    # The threshold is an input with a default, or a constant where shapes are fixed.
    graph = whole.graph
    graph.initializer.append(onnx.numpy_helper.from_array(np.array([model.min_score], np.float32), "min_score"))
    graph.node.insert(0, onnx.helper.make_node("Identity", ["min_score"], [graph.input[-1].name]))
    graph.input[-1].name = "min_score"
    if shape:
        del graph.input[-1]
    for part in (graph, *graph.node, *graph.value_info, *graph.initializer, *graph.input, *graph.output):
        del part.metadata_props[:]  # the exporter's stack traces name this machine's folders
        part.doc_string = ""
    properties = {"classes": metadata.class_names, ENTRY: plain(metadata)}
    onnx.helper.set_model_props(whole, {key: json.dumps(value) for key, value in properties.items()})
    return whole


def write_onnx(path: Path, graph: onnx.ModelProto) -> None:
    """Write one file."""
    with replacing(path) as partial:
        partial.write_bytes(graph.SerializeToString())


def write_openvino(path: Path, graph: onnx.ModelProto) -> None:
    """Write OpenVINO's pair of files. The XML file at `path` names the checksum of the weights beside it."""
    openvino = import_openvino()
    model = openvino.Core().read_model(graph.SerializeToString(), b"")
    with tempfile.TemporaryDirectory() as folder:  # OpenVINO cannot write to every path that Python can
        xml, binary = Path(folder, "model.xml"), Path(folder, "model.bin")
        openvino.serialize(model, xml, binary)
        model.set_rt_info(weights_digest(binary.read_bytes()), "weights_digest")
        for entry in graph.metadata_props:
            model.set_rt_info(entry.value, entry.key)
        openvino.serialize(model, xml, binary)
        for source in (binary, xml):
            with replacing(path.with_suffix(source.suffix)) as partial:
                partial.write_bytes(source.read_bytes())


def _join(before: str, network: onnx.ModelProto, after: str) -> onnx.ModelProto:
    header = f'<ir_version: {network.ir_version}, opset_import: ["" : {_OPSET}]>'
    first, last = parser.parse_model(header + before), parser.parse_model(header + after)
    for number, node in enumerate(first.graph.node):
        node.name = f"{FITTING}{number}"
    first = compose.add_prefix(first, FITTING, rename_nodes=False, rename_inputs=False, rename_outputs=False)
    network = compose.add_prefix(network, "net/")
    for output in network.graph.output[3:]:
        network.graph.node.append(onnx.helper.make_node("Identity", [output.name], [output.name.removeprefix("net/")]))
        output.name = output.name.removeprefix("net/")
    whole = compose.merge_models(first, network, [("pixels", "net/pixels"), ("sizes", "net/sizes")])
    joints = {"net/candidates": "found", "net/threshold": "threshold", "net/cutoffs": "last_candidate"}
    whole = compose.merge_models(whole, last, [*joints.items(), ("scales", "factors")])
    del whole.opset_import[1:]
    return whole


def _divide_indices(index: Any, divisor: Any) -> Any:
    """They are never negative. The exporter's general form compares booleans, which TensorRT cannot."""
    return opset18.Div(index, divisor)


def _trace(network: TracedDetector, size: tuple[int, int] | None, batch: int) -> onnx.ModelProto:
    width, height = size or (17 * SIZE_MULTIPLE, 13 * SIZE_MULTIPLE)
    pixels = torch.zeros(batch, height, width, 3, dtype=torch.float32 if size else torch.uint8)
    free = {
        axis: SIZE_MULTIPLE * torch.export.Dim(name, min=1, max=1024) for axis, name in ((1, "rows"), (2, "columns"))
    }
    for name in ("torch.onnx", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            network.requires_grad_(False).eval(),
            (pixels, torch.tensor([[float(width), height]] * batch), torch.tensor([0.05])),
            dynamic_shapes=None if size else (free, None, None),
            input_names=["pixels", "sizes", "min_score"],
            output_names=["candidates", "threshold", "cutoffs", "active", "overflow"],
            opset_version=_OPSET,
            custom_translation_table={torch.ops.aten.floor_divide.default: _divide_indices},
            verbose=False,
        )
    assert program is not None
    return program.model_proto
