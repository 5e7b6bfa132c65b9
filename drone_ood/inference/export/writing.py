"""Writing a detector as one ONNX file, with its resizing, padding, NMS and class names inside.

The file takes `image`, which is `[height, width, 3]` RGB bytes. It gives `boxes` in that image's pixels, `scores`,
`labels`, the `active` ratio and the `overflow` of a fixed budget.
"""

import json
import logging
import warnings
from pathlib import Path

import onnx
import torch
from onnx import compose, parser

from drone_ood.data.images import PADDING, Resize, padded
from drone_ood.errors import InputError
from drone_ood.files import replacing
from drone_ood.inference.artifact import ENTRY, Metadata
from drone_ood.inference.export.network import TracedDetector
from drone_ood.inference.fusion import fuse_detector
from drone_ood.models.detectors.base import Detector
from drone_ood.models.detectors.one_stage import OneStage
from drone_ood.models.heads.masks import mask_policies
from drone_ood.settings import plain
from drone_ood.structures import SIZE_MULTIPLE

_OPSET = 18

_BEFORE = """
before (uint8[{shape}, 3] image) => (float[1, 3, "high", "wide"] fitted, float[1, 2] fitted_size, float[4] undo)
<float[1] long = {{{long}}}, float[1] short = {{{short}}}, float[1] most = {{{most}}},
 float[1] multiple = {{{multiple}}}, float[1, 3, 1, 1] padding = {{{padding}}}, float[1] unit = {{1}},
 int64[1] first = {{0}}, int64[2] swap = {{1, 0}}, int64[2] leading = {{1, 3}},
 int64[6] no_pads = {{0, 0, 0, 0, 0, 0}}, int64[1] twice = {{2}}>
{{
    sides_int = Shape<end = 2>(image)
    sides = Cast<to = 1>(sides_int)
    longest = ReduceMax(sides)
    shortest = ReduceMin(sides)
    by_long = Div(long, longest)
    by_short = Div(short, shortest)
    scale = Min(by_long, by_short, most)
    exact = Mul(sides, scale)
    rounded = Round(exact)
    new = Max(rounded, unit)
    new_int = Cast<to = 7>(new)
    target = Concat<axis = 0>(leading, new_int)
    floats = Cast<to = 1>(image)
    planes = Transpose<perm = [2, 0, 1]>(floats)
    batch = Unsqueeze(planes, first)
    resized = Resize<mode = "linear">(batch, , , target)
    blocks = Div(new, multiple)
    whole_blocks = Ceil(blocks)
    full = Mul(whole_blocks, multiple)
    extra = Sub(full, new)
    extra_int = Cast<to = 7>(extra)
    pads = Concat<axis = 0>(no_pads, extra_int)
    centred = Sub(resized, padding)
    framed = Pad(centred, pads)
    fitted = Add(framed, padding)
    new_xy = Gather(new, swap)
    fitted_size = Unsqueeze(new_xy, first)
    sides_xy = Gather(sides, swap)
    ratio = Div(sides_xy, new_xy)
    undo = Tile(ratio, twice)
}}
"""

# Shifting each class's boxes far apart makes one NMS serve for all classes.
_AFTER = """
after (float[1, "n", 6] found, float[4] factors)
    => (float[{count}, 4] boxes, float[{count}] scores, int64[{count}] labels)
<int64[1] limit = {{{limit}}}, float[1] iou = {{{iou}}}, float[1] min_score = {{{min_score}}},
 float[1] apart = {{{apart}}}, int64[4] parts = {{2, 2, 1, 1}}, int64[3] out_parts = {{4, 1, 1}},
 int64[3] as_row = {{1, 1, -1}}, int64 box_index = {{2}}, int64[1] zero = {{0}}, int64[1] one = {{1}},
 int64[1] last = {{2}}, float[1] nothing = {{0}}>
{{
    low, high, score, label = Split<axis = 2>(found, parts)
    extent = Sub(high, low)
    thinnest = ReduceMin(extent, last)
    solid = Greater(thinnest, nothing)
    usable = Where(solid, score, nothing)
    ranking = Reshape(usable, as_row)
    corners = Concat<axis = 2>(low, high)
    offset = Mul(label, apart)
    spread = Add(corners, offset)
    picks = NonMaxSuppression(spread, ranking, limit, iou, min_score)
    chosen = Gather<axis = 1>(picks, box_index)
    table = Squeeze(found, zero)
    kept = Gather(table, chosen)
    {ending}
    inner, score_column, label_column = Split<axis = 1>(rows, out_parts)
    boxes = Mul(inner, factors)
    scores = Squeeze(score_column, one)
    label_row = Squeeze(label_column, one)
    labels = Cast<to = 7>(label_row)
}}
"""
_FILLED = """
    spare = Constant<value = float[{limit}, 6] {{{zeros}}}>()
    filled = Concat<axis = 0>(kept, spare)
    rows = Slice(filled, zero, limit)
"""


def write_onnx(path: Path, model: Detector, metadata: Metadata, resize: Resize, budget: int | None = None) -> None:
    """Export for images of any size, or for the metadata's one `shape` with a `budget` of active positions."""
    names, shape = {part: metadata.settings[part]["name"] for part in ("detector", "head")}, metadata.shape
    if not isinstance(model, OneStage):
        raise InputError(f"detector={names['detector']} has two stages, and only one-stage detectors export.")
    if shape and model.head.is_sparse and not mask_policies(model):
        raise InputError(f"head={names['head']} has no mask policy to hold to a budget. Use format=onnx.")
    network = _trace(model, None if shape is None else padded(resize.size(shape)), budget)
    before = _BEFORE.format(
        shape='"height", "width"' if shape is None else f"{shape[1]}, {shape[0]}",
        long=1e9 if resize.native else resize.long,
        short=1e9 if resize.native else resize.short,
        most=1 if resize.native else 1e9,
        multiple=SIZE_MULTIPLE,
        padding=", ".join(map(str, PADDING)),
    )
    filled = _FILLED.format(limit=model.max_detections, zeros=", ".join(["0"] * 6 * model.max_detections))
    after = _AFTER.format(
        count='"detections"' if shape is None else model.max_detections,
        limit=model.max_detections,
        iou=float(model.nms_iou),
        min_score=float(model.min_score),
        apart=resize.long + SIZE_MULTIPLE,
        ending="rows = Identity(kept)" if shape is None else filled,
    )
    header = f'<ir_version: {network.ir_version}, opset_import: ["" : {_OPSET}]>'
    whole = compose.merge_models(
        parser.parse_model(header + before), network, [("fitted", "net/images"), ("fitted_size", "net/sizes")]
    )
    whole = compose.merge_models(
        whole, parser.parse_model(header + after), [("net/candidates", "found"), ("undo", "factors")]
    )
    properties = {"classes": metadata.class_names, ENTRY: plain(metadata)}
    onnx.helper.set_model_props(whole, {key: json.dumps(value) for key, value in properties.items()})
    with replacing(path) as partial:
        partial.write_bytes(whole.SerializeToString())


def _trace(model: Detector, size: tuple[int, int] | None, budget: int | None) -> onnx.ModelProto:
    fuse_detector(model, cudnn=False)
    width, height = size or (17 * SIZE_MULTIPLE, 13 * SIZE_MULTIPLE)
    inputs = torch.zeros(1, 3, height, width), torch.tensor([[float(width), height]])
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
            dynamic_shapes=None if size else (free, None),
            input_names=["images", "sizes"],
            output_names=["candidates", "active", "overflow"],
            opset_version=_OPSET,
            verbose=False,
        )
    assert program is not None
    network = compose.add_prefix(program.model_proto, "net/")
    for output in network.graph.output[1:]:
        network.graph.node.append(onnx.helper.make_node("Identity", [output.name], [output.name.removeprefix("net/")]))
        output.name = output.name.removeprefix("net/")
    return network
