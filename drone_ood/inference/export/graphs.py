"""The ONNX graphs that go before and after the network, in ONNX's text syntax.

Sizes are worked out in integers, and NMS is told each class's scores, so neither depends on the precision that a
runtime computes in.
"""

from drone_ood.data.images import PADDING, Resize
from drone_ood.structures import SIZE_MULTIPLE

_BEFORE = """
before (uint8[{shape}, 3] image) => (float[1, 3, "high", "wide"] fitted, float[1, 2] fitted_size, float[4] undo)
<int64[1] long = {{{long}}}, int64[1] short = {{{short}}}, int64[1] multiple = {{{multiple}}},
 int64[1] almost = {{{almost}}}, float[1, 3, 1, 1] padding = {{{padding}}}, int64[1] unit = {{1}},
 int64[1] first = {{0}}, int64[2] swap = {{1, 0}}, int64[2] leading = {{1, 3}},
 int64[6] no_pads = {{0, 0, 0, 0, 0, 0}}, int64[1] twice = {{2}}>
{{
    floats = Cast<to = 1>(image)
    sides = Shape<end = 2>(floats)
    {sizing}
    target = Concat<axis = 0>(leading, new)
    planes = Transpose<perm = [2, 0, 1]>(floats)
    batch = Unsqueeze(planes, first)
    resized = Resize<mode = "linear">(batch, , , target)
    over = Add(new, almost)
    blocks = Div(over, multiple)
    full = Mul(blocks, multiple)
    extra = Sub(full, new)
    pads = Concat<axis = 0>(no_pads, extra)
    centred = Sub(resized, padding)
    framed = Pad(centred, pads)
    fitted = Add(framed, padding)
    new_ints = Gather(new, swap)
    new_xy = Cast<to = 1>(new_ints)
    fitted_size = Unsqueeze(new_xy, first)
    side_ints = Gather(sides, swap)
    sides_xy = Cast<to = 1>(side_ints)
    ratio = Div(sides_xy, new_xy)
    undo = Tile(ratio, twice)
}}
"""
# round(side * bound / own) for the long and the short side. Rounding keeps order, so the smaller one is right.
_SIZING = """
    longest = ReduceMax(sides)
    shortest = ReduceMin(sides)
    bounds = Concat<axis = 0>(long, short)
    owns = Concat<axis = 0>(longest, shortest)
    column = Unsqueeze(sides, unit)
    products = Mul(column, bounds)
    doubled = Mul(products, twice)
    halfway = Add(doubled, owns)
    divisors = Mul(owns, twice)
    rounded = Div(halfway, divisors)
    smaller = ReduceMin<keepdims = 0>(rounded, unit)
    new = Max(smaller, unit)
"""

_AFTER = """
after (float[1, "n", 6] found, float[1] threshold, float[4] factors)
    => (float[{count}, 4] boxes, float[{count}] scores, int64[{count}] labels)
<int64[1] limit = {{{limit}}}, float[1] iou = {{{iou}}}, float[1, {num_classes}, 1] every_label = {{{labels}}},
 int64[4] parts = {{2, 2, 1, 1}}, int64[3] out_parts = {{4, 1, 1}}, int64[3] as_row = {{1, 1, -1}},
 int64 box_index = {{2}}, int64 score_index = {{4}}, int64[1] zero = {{0}}, int64[1] one = {{1}},
 int64[1] last = {{2}}, float[1] nothing = {{0}}>
{{
    low, high, score, label = Split<axis = 2>(found, parts)
    extent = Sub(high, low)
    thinnest = ReduceMin(extent, last)
    solid = Greater(thinnest, nothing)
    usable = Where(solid, score, nothing)
    score_row = Reshape(usable, as_row)
    label_row = Reshape(label, as_row)
    is_own = Equal(label_row, every_label)
    class_scores = Where(is_own, score_row, nothing)
    corners = Concat<axis = 2>(low, high)
    picks = NonMaxSuppression(corners, class_scores, limit, iou, threshold)
    chosen = Gather<axis = 1>(picks, box_index)
    table = Squeeze(found, zero)
    kept = Gather(table, chosen)
    {ending}
    unsorted = Gather<axis = 1>(filled, score_index)
    scores, order = TopK(unsorted, wanted)
    rows = Gather(filled, order)
    inner, score_column, label_column = Split<axis = 1>(rows, out_parts)
    boxes = Mul(inner, factors)
    label_floats = Squeeze(label_column, one)
    labels = Cast<to = 7>(label_floats)
}}
"""
_AS_FOUND = """
    filled = Identity(kept)
    number = Shape<end = 1>(kept)
    wanted = Min(number, limit)
"""
_FILLED = """
    spare = Constant<value = float[{limit}, 6] {{{zeros}}}>()
    filled = Concat<axis = 0>(kept, spare)
    wanted = Identity(limit)
"""


def preprocessing(resize: Resize, shape: tuple[int, int] | None) -> str:
    """From `image` to the padded `fitted` batch, its `fitted_size`, and the factors that `undo` the resizing."""
    return _BEFORE.format(
        shape='"height", "width"' if shape is None else f"{shape[1]}, {shape[0]}",
        sizing="new = Identity(sides)" if resize.native else _SIZING,
        long=resize.long,
        short=resize.short,
        multiple=SIZE_MULTIPLE,
        almost=SIZE_MULTIPLE - 1,
        padding=", ".join(map(str, PADDING)),
    )


def postprocessing(num_classes: int, iou: float, limit: int, is_fixed: bool) -> str:
    """From the candidates that were `found` to at most `limit` detections, best first. A fixed graph pads to it."""
    return _AFTER.format(
        count=limit if is_fixed else '"detections"',
        limit=limit,
        iou=float(iou),
        num_classes=num_classes,
        labels=", ".join(map(str, range(num_classes))),
        ending=_FILLED.format(limit=limit, zeros=", ".join(["0"] * 6 * limit)) if is_fixed else _AS_FOUND,
    )
