"""Pieces whose results have sizes that only the data decides."""

import numpy as np

from tests.random_graphs.growing import require
from tests.random_graphs.onnx.elementwise import unary
from tests.random_graphs.onnx.operands import cast, is_never_empty, size_of, written


def count_from_data(g, x, low, high):
    """Return an int64 tensor of the shape [1], from `low` to `high`: a new input, or computed from `x`."""
    if g.chance(0.35) or not is_never_empty(x):
        return g.input([(1,)] * g.run_count, lambda shape: g.rng.integers(low, high + 1, shape))
    flat = g.op("Reshape", x, [-1])
    if g.chance():
        number = g.op("ArgMax", flat)
    else:
        number = g.op("ReduceSum", cast(g, g.op("Greater", flat, _threshold(g, x)), np.int64))
    return g.op("Add", g.op("Mod", number, high - low + 1), low)


def non_zero(g, x):
    """`x[x > t]`, the places themselves, or an assignment to those elements."""
    require(x.rank)
    places = g.op("Transpose", g.op("NonZero", g.op("Greater", x, _threshold(g, x))))
    if g.chance(0.2):
        return cast(g, places, np.float32)
    chosen = g.op("GatherND", x, places)
    return chosen if g.chance(0.6) else g.op("ScatterND", x, places, unary(g, chosen))


def filter_rows(g, x):
    """Keep the slices along an axis whose scores pass a threshold, as detectors do."""
    require(is_never_empty(x))
    axis = g.axis(x)
    others = [other for other in range(x.rank) if other != axis]
    scores = g.op(g.pick("ReduceMax", "ReduceMean"), x, others, keepdims=0) if others else x
    passes = g.op("Greater", scores, _threshold(g, scores))
    if g.chance():
        return g.op("Compress", x, passes, axis=written(g, x, axis))
    return g.op("Gather", x, g.op("Squeeze", g.op("NonZero", passes), [0]), axis=axis)


def top_k(g, x):
    axis = g.axis(x)
    wanted = count_from_data(g, x, 0, 6) if g.chance() else [g.pick(1, 2, 3, 5, 20)]
    is_safe = isinstance(wanted, list) and wanted[0] <= min(x.sizes(axis))
    k = wanted if is_safe else g.op("Min", wanted, size_of(g, x, axis))
    values, places = g.op("TopK", x, k, axis=written(g, x, axis), largest=g.pick(1, 1, 0), results=2)
    if g.chance():
        return values
    return [values, g.op("GatherElements", unary(g, x), places, axis=axis)]


def unique(g, x):
    require(x.rank and is_never_empty(x))
    levels = g.op("Floor", g.op("Mul", x, g.pick(0.5, 2.0)))
    levels = cast(g, levels, np.int64) if g.chance() else levels
    along = {"axis": g.axis(x)} if g.chance(0.3) else {}
    found, *numbers = g.op("Unique", levels, sorted=g.integer(0, 1), results=4, **along)
    return [cast(g, y, np.float32) for y in (g.choice(numbers), found)]


def scatter_elements(g, x):
    """Combine a function of `x` into `x`, at places that repeat, as a graph network gathers messages."""
    require(x.rank and is_never_empty(x))
    axis = g.axis(x)

    def draw(shape):
        return g.rng.integers(-min(x.sizes(axis)), min(x.sizes(axis)), shape)

    shapes = [tuple(n if i == axis else 1 for i, n in enumerate(shape)) for shape in x.shapes]
    places = g.op("Expand", g.input(shapes if g.chance() else x.shapes, draw), g.op("Shape", x))
    return g.op("ScatterElements", x, places, unary(g, x), axis=axis, reduction=g.pick("add", "max", "min"))


def suppress_boxes(g, x):
    """Take the items of `x` as the scores of random boxes, and keep the boxes that survive."""
    require(x.rank > 1)
    scores = x if x.rank == 3 else g.op("Unsqueeze", g.op("Flatten", x, axis=1), [0])
    require(max(array.size for array in scores.arrays) < 5000)
    is_centered = g.integer(0, 1)

    def draw(shape):
        corners, sides = g.rng.random((2, *shape[:-1], 2), np.float32)
        return np.concatenate([corners, sides if is_centered else corners + sides], -1)

    boxes = g.input([(batch, count, 4) for batch, _, count in scores.shapes], draw)
    most = count_from_data(g, x, 0, 8) if g.chance(0.3) else [g.pick(1, 3, 10, 2**63 - 1)]
    limits = most, [g.pick(0.1, 0.5)], g.pick(None, [_threshold(g, x)])
    kept = g.op("NonMaxSuppression", boxes, scores, *limits, center_point_box=is_centered)
    return [g.op("GatherND", scores, kept), g.op("GatherND", boxes, g.op("Gather", kept, [0, 2], axis=1))]


def computed_slice(g, x):
    axis = g.axis(x)
    size = max(x.sizes(axis))
    start = count_from_data(g, x, -size, size) if g.chance(0.7) else [0]
    stop = g.op("Add", start, g.integer(1, 3)) if g.chance(0.4) else count_from_data(g, x, -size, size + 1)
    return g.op("Slice", x, start, stop, [axis], [g.pick(1, 1, 1, 2, -1)])


def computed_range(g, x):
    start, limit = (g.op("Squeeze", count_from_data(g, x, *ends)) for ends in ((-2, 2), (0, 9)))
    step = g.pick(1, 1, 2, -1)
    ramp = g.op("Range", g.pick(0, start) if step > 0 else limit, limit if step > 0 else start, step)
    if g.chance():
        return g.op("Mul", g.op("Unsqueeze", x, [-1]), cast(g, ramp, np.float32))
    axis = g.axis(x)
    require(all(x.sizes(axis)))
    return g.op("Gather", x, g.op("Mod", ramp, size_of(g, x, axis)), axis=axis)


def computed_repeat(g, x):
    axis, count = g.axis(x), count_from_data(g, x, g.pick(0, 1, 1), 4)
    counts = g.op("Concat", np.ones(axis, np.int64), count, np.ones(x.rank - axis - 1, np.int64), axis=0)
    if g.chance(0.3):
        return g.op("Tile", x, counts)
    x = x if x.shape[axis] == 1 else g.op("ReduceSum", x, [axis])
    return g.op("Expand", x, counts) if g.chance(0.7) else g.op("Add", x, g.op("ConstantOfShape", counts))


def computed_pad(g, x):
    amounts = g.op("Concat", count_from_data(g, x, 0, 3), count_from_data(g, x, 0, 3), axis=0)
    return g.op("Pad", x, amounts, g.pick(None, 0.5), [g.axis(x)])


def computed_split(g, x):
    axis = g.axis(x)
    size = size_of(g, x, axis)
    first = g.op("Min", count_from_data(g, x, 0, max(x.sizes(axis))), size)
    return g.op("Split", x, g.op("Concat", first, g.op("Sub", size, first), axis=0), axis=axis, results=2)


def _threshold(g, x):
    """Return a number that few, half or most items of `x` exceed. In some runs there may be none."""
    items = np.concatenate([array.ravel() for array in x.arrays])
    return float(np.quantile(items, g.pick(0.1, 0.5, 0.9, 0.99))) - 1e-3


PIECES = [non_zero, filter_rows, filter_rows, top_k, unique, suppress_boxes, computed_slice, computed_slice]
PIECES += [computed_range, computed_repeat, computed_pad, computed_split, scatter_elements]
