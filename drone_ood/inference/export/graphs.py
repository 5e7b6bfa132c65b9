"""The ONNX graphs that go before and after the network, in ONNX's text syntax.

They hold in half precision: sizes are worked out in integers, NMS is told each class's scores instead of offsets, and
its boxes are shrunk so that no area overflows.
"""

from drone_ood.data.images import Resize
from drone_ood.structures import PADDING, SIZE_MULTIPLE

_BEFORE = """
before (uint8[{shape}, 3] image)
    => ({kind}[{batch}, "high", "wide", 3] pixels, float[{batch}, 2] sizes, float[{batch}, 2] scales)
<int64[1] long = {{{long}}}, int64[1] short = {{{short}}}, int64[1] multiple = {{{multiple}}},
 int64[1] almost = {{{almost}}}, {kind}[3] colour = {{{padding}}}, int64[1] unit = {{1}}, int64[1] first = {{0}},
 int64[1] twice = {{2}}, int64[1] count = {{{batch}}}, int64[1] bands = {{3}}, int64[2] swap = {{1, 0}},
 int64[2] each = {{{batch}, 2}}>
{{
    values = {cast}(image)
    batch = {stack}
    sides = Shape<start = 1, end = 3>(batch)
    {resizing}
    over = Add(new, almost)
    blocks = Div(over, multiple)
    full = Mul(blocks, multiple)
    extra = Sub(full, new)
    height = Gather(new, first)
    full_width = Gather(full, unit)
    rows_more = Gather(extra, first)
    columns_more = Gather(extra, unit)
    right_shape = Concat<axis = 0>(count, height, columns_more, bands)
    low_shape = Concat<axis = 0>(count, rows_more, full_width, bands)
    right = Expand(colour, right_shape)
    low = Expand(colour, low_shape)
    widened = Concat<axis = 2>(resized, right)
    pixels = Concat<axis = 1>(widened, low)
    new_ints = Gather(new, swap)
    new_xy = Cast<to = 1>(new_ints)
    sizes = Expand(new_xy, each)
    side_ints = Gather(sides, swap)
    sides_xy = Cast<to = 1>(side_ints)
    scales = Div(sides_xy, sizes)
}}
"""
_AS_GIVEN = """
    new = Identity(sides)
    resized = Identity(batch)
"""
# round(side * bound / own) for the long and the short side. Rounding keeps order, so the smaller one is right.
_RESIZING = """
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
    target = Concat<axis = 0>(count, new, bands)
    resized = Resize<mode = "linear">(batch, , , target)
"""

_AFTER = """
after (float[{batch}, "n", 6] found, float[1] threshold, float[{batch}] last_candidate, float[{batch}, 2] factors)
    => (float[{rows}, 4] boxes, float[{rows}] scores, int64[{rows}] labels, float[{batch}] cutoff)
<int64[1] limit = {{{limit}}}, float[1] iou = {{{iou}}}, float[1, {num_classes}, 1] every_label = {{{labels}}},
 int64[4] parts = {{2, 2, 1, 1}}, int64[3] out_parts = {{4, 1, 1}}, int64[2] image_and_box = {{0, 2}},
 int64[1] per_class = {{{per_class}}}, int64[1] zero = {{0}},
 int64[1] one = {{1}}, int64[1] last = {{2}}, float nothing = {{0}}, float shrink = {{0.015625}}>
{{
    low, high, score, label = Split<axis = 2>(found, parts)
    corners = Concat<axis = 2>(low, high)
    extent = Sub(high, low)
    thinnest = ReduceMin(extent, last)
    solid = Greater(thinnest, nothing)
    passes = Greater(score, threshold)
    counts = And(solid, passes)
    usable_column = Where(counts, score, nothing)
    usable = Squeeze(usable_column, last)
    {suppression}
    {counting}
    best, order = TopK(survivors, {length})
    taken = Sub(best, best)
    left = ScatterElements<axis = 1>(survivors, order, taken)
    best_left = ReduceMax<keepdims = 0>(left, one)
    cutoff = Max(best_left, last_candidate)
    order_column = Unsqueeze(order, last)
    ranked = GatherND<batch_dims = 1>(found, order_column)
    best_column = Unsqueeze(best, last)
    is_box = Greater(best_column, nothing)
    table = Where(is_box, ranked, nothing)
    inner, unused, label_column = Split<axis = 2>(table, out_parts)
    both = Concat<axis = 1>(factors, factors)
    undo = Unsqueeze(both, one)
    scaled = Mul(inner, undo)
    label_floats = Squeeze(label_column, last)
    label_ints = Cast<to = 7>(label_floats)
    boxes = {unstack}(scaled{axis})
    scores = {unstack}(best{axis})
    labels = {unstack}(label_ints{axis})
}}
"""
_NMS = """
    score_row = Unsqueeze(usable, one)
    label_row = Transpose<perm = [0, 2, 1]>(label)
    is_own = Equal(label_row, every_label)
    class_scores = Where(is_own, score_row, nothing)
    small = Mul(corners, shrink)
    picks = NonMaxSuppression(small, class_scores, per_class, iou, nothing)
    places = Gather<axis = 1>(picks, image_and_box)
    picked = GatherND(usable, places)
    blank = Sub(usable, usable)
    survivors = ScatterND(blank, places, picked)
"""
_AS_FOUND = """
    survives = Greater(survivors, nothing)
    ones = Cast<to = 7>(survives)
    numbers = ReduceSum<keepdims = 0>(ones, one)
    most = ReduceMax(numbers)
    some = Max(most, {fewest})
    wanted = Min(some, limit)
"""


def preprocessing(resize: Resize, shape: tuple[int, int] | None, batch: int | None = None) -> str:
    """From `image` to padded `pixels`, their `sizes` before padding, and the `scales` that undo the resizing.

    The pixels of a fixed `shape` are floats, as TensorRT takes bytes only at a graph's ends.
    """
    is_kept = resize.native or (shape and resize.size(shape) == shape)
    return _BEFORE.format(
        shape=f"{batch}, " * bool(batch) + ('"height", "width"' if shape is None else f"{shape[1]}, {shape[0]}"),
        batch=batch or 1,
        kind="float" if shape else "uint8",
        cast="Cast<to = 1>" if shape else "Identity",
        stack="Identity(values)" if batch else "Unsqueeze(values, first)",
        resizing=_AS_GIVEN if is_kept else _RESIZING,
        long=resize.long,
        short=resize.short,
        multiple=SIZE_MULTIPLE,
        almost=SIZE_MULTIPLE - 1,
        padding=", ".join(map(str, PADDING)),
    )


def postprocessing(
    num_classes: int, iou: float | None, limit: int, is_fixed: bool, batch: int | None = None, never_empty: bool = False
) -> str:
    """From the candidates that were `found` to at most `limit` detections, best first. No `iou` means no NMS.

    Rows of zeros fill a fixed graph's output up to `limit`, and that of an image in a batch up to the longest.
    If it is `never_empty`, an image without boxes gets one such row.
    """
    return _AFTER.format(
        batch=batch or 1,
        rows=f"{batch}, " * bool(batch) + (str(limit) if is_fixed else '"detections"'),
        limit=limit,
        per_class=limit + 1,  # so that the best box which is left out is known
        iou=float(iou or 0),
        num_classes=num_classes,
        labels=", ".join(map(str, range(num_classes))),
        suppression="survivors = Identity(usable)" if iou is None else _NMS,
        counting="" if is_fixed else _AS_FOUND.format(fewest="one" if never_empty else "zero"),
        length="limit" if is_fixed else "wanted",
        unstack="Identity" if batch else "Squeeze",
        axis="" if batch else ", zero",
    )
