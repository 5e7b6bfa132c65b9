"""Post-training quantisation of the backbone and the neck. The head, decoding and NMS stay in floats."""

import logging
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

_JOINING = "Relu", "Clip", "Add", "Resize", "MaxPool"


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds: Iterable[Mapping[str, np.ndarray]]) -> None:
        self.feeds = iter(feeds)

    def get_next(self) -> Mapping[str, np.ndarray] | None:
        return next(self.feeds, None)


def pyramid_nodes(network: onnx.ModelProto) -> list[onnx.NodeProto]:
    """A traced detector's convolutions before its head, and what joins them."""
    nodes: dict[str, onnx.NodeProto] = {}
    for node in network.graph.node:
        scopes = next((entry.value for entry in node.metadata_props if entry.key == "namespace"), "")
        is_conv = node.op_type == "Conv" and "/model.head" not in scopes
        if is_conv or (node.op_type in _JOINING and nodes.keys() >= set(node.input[: 1 + (node.op_type == "Add")])):
            nodes[node.output[0]] = node
    return list(nodes.values())


def quantize(
    network: onnx.ModelProto,
    nodes: Sequence[onnx.NodeProto],
    feeds: Iterable[Mapping[str, np.ndarray]],
    symmetric: bool,
) -> onnx.ModelProto:
    """`network` with Q/DQ pairs around `nodes`, whose ranges are the extremes under `feeds`.

    TensorRT needs them `symmetric` and signed, with float biases. CPUs are faster unsigned, and those without VNNI
    overflow unless the weights keep to seven bits.
    """
    options = {"ActivationSymmetric": symmetric, "QuantizeBias": not symmetric}
    logging.disable(logging.WARNING)  # it advises a preprocessing step, through the root logger
    try:
        with tempfile.TemporaryDirectory() as folder:
            quantization.quantize_static(
                network,
                path := Path(folder, "int8.onnx"),
                _Reader(feeds),
                op_types_to_quantize=sorted({node.op_type for node in nodes}),
                nodes_to_quantize=[node.name for node in nodes],
                per_channel=True,
                reduce_range=not symmetric,
                activation_type=quantization.QuantType.QInt8 if symmetric else quantization.QuantType.QUInt8,
                extra_options=options,
            )
            return onnx.load(path)
    finally:
        logging.disable(logging.NOTSET)
