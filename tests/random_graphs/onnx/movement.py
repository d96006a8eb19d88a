"""Pieces that rearrange elements, with sizes that are constants or follow from shapes."""

import numpy as np

from tests.random_graphs.growing import require
from tests.random_graphs.onnx.elementwise import unary
from tests.random_graphs.onnx.operands import (
    cast,
    is_never_empty,
    partner,
    size_of,
    some_axes,
    swap_last_axes,
    written,
)

_END = 2**63 - 1


def transpose(g, x):
    require(x.rank > 1)
    if g.chance(0.25):
        return swap_last_axes(g, x)
    channels_last, channels_first = [0, *range(2, x.rank), 1], [0, x.rank - 1, *range(1, x.rank - 1)]
    return g.op("Transpose", x, perm=g.pick(channels_last, channels_first, g.shuffled(range(x.rank))))


def reshape(g, x):
    """Split an axis, or merge it with the next."""
    axis = g.axis(x)
    if (size := x.shape[axis]) and g.chance():
        factor = g.choice(n for n in range(1, size + 1) if size % n == 0)
        front, rest = [0] * axis + [factor, size // factor], axis + 1
    else:
        front, rest = [0] * axis + [-1], axis + 2
    if all(x.shape[rest:]):
        return g.op("Reshape", x, front + x.shape[rest:])
    require(is_never_empty(x))  # A size of 0 would mean "as before".
    return g.op("Reshape", x, g.op("Concat", front, g.op("Shape", x, start=rest), axis=0))


def reshape_like(g, x):
    if g.chance(0.3):
        return g.op("Flatten", x, axis=written(g, x, g.axis(x)))
    counts = [array.size for array in x.arrays]
    model = g.choice(y for y in g.pool if [array.size for array in y.arrays] == counts)
    return g.op("Reshape", x, g.op("Shape", model), allowzero=1)


def squeeze(g, x):
    if x.rank > 1 and 1 in x.shape and g.chance():
        return g.op("Squeeze", x, [g.choice(axis for axis, size in enumerate(x.shape) if size == 1)])
    return g.op("Unsqueeze", x, [g.integer(-1, x.rank)])


def strided_slice(g, x):
    def bounds(size):
        if g.chance(0.2):
            return g.pick(-1, -2, size), g.pick(-_END, 0), g.pick(-1, -1, -2)
        start, stop = g.pick(0, 0, 1, g.integer(-size, size)), g.pick(_END, -1, g.integer(-size, size + 2))
        return start, stop, g.pick(1, 1, 1, 2, 3)

    axes = some_axes(g, x)
    starts, stops, steps = zip(*(bounds(x.shape[axis] or 6) for axis in axes), strict=True)
    return g.op("Slice", x, starts, stops, [written(g, x, axis) for axis in axes], steps)


def concat(g, x):
    def other_sizes(y):
        return [(len(shape), shape[:axis], shape[axis + 1 :]) for shape in y.shapes]

    axis = g.axis(x)
    alike = [y for y in (x, *g.pool) if other_sizes(y) == other_sizes(x)]
    parts = [x, *(g.choice(alike) for _ in range(g.integer(1, 3)))]
    parts = [unary(g, part) if g.chance(0.3) else part for part in parts]
    return g.op("Concat", *g.shuffled(parts), axis=written(g, x, axis))


def split(g, x):
    axis = g.axis(x)
    if not (size := x.shape[axis]) or g.chance(0.3):
        return g.op("Split", x, axis=axis, num_outputs=2, results=2)
    cut = g.integer(1, size - 1)
    a, b = g.op("Split", x, [cut, size - cut], axis=written(g, x, axis), results=2)
    return [a, b] if g.chance() else [a, g.op("Concat", *g.shuffled([a, unary(g, b)]), axis=axis)]


def pad(g, x):
    mode = g.pick("constant", "constant", "constant", "edge", "reflect", "wrap")
    pads = np.zeros((2, x.rank), np.int64)
    for axis in {g.axis(x), g.pick(x.rank - 1, g.axis(x))}:
        pads[:, axis] = g.rng.integers(-(mode == "constant"), 3, 2)
    if mode != "constant":
        require((np.array(x.shapes) > pads.max(0)).all())
        return g.op("Pad", x, pads.ravel(), mode=mode)
    require((np.array(x.shapes) + np.minimum(pads, 0).sum(0) >= 0).all())
    is_computed = is_never_empty(x) and g.chance(0.15)
    fill = g.op("ReduceMax", x, keepdims=0) if is_computed else g.pick(None, 0.0, 0.75)
    return g.op("Pad", x, pads.ravel(), fill)


def gather(g, x):
    axis = g.axis(x)
    require(size := min(x.sizes(axis)))
    dtype = g.pick(np.int64, np.int64, np.int32)

    def draw(shape):
        return np.asarray(g.rng.integers(-size, size, shape), dtype)

    if g.chance(0.2):
        return g.op("GatherElements", x, g.input(x.shapes, draw), axis=axis)
    shape = g.pick((), (1,), (3,), (2, 2)) if x.rank > 1 else (3,)
    indices = draw(shape) if g.chance(0.7) else g.input([shape] * g.run_count, draw)
    return g.op("Gather", x, indices, axis=written(g, x, axis))


def scatter(g, x):
    require(x.rank and (size := min(x.sizes(0))))
    rows = g.rng.permutation(size)[:2]
    updates = unary(g, g.op("Gather", x, rows[::-1]))
    return g.op("ScatterND", x, rows[:, None], updates, reduction=g.pick("none", "none", "add", "mul", "max"))


def repeat(g, x):
    if g.chance(0.4):
        require(x.rank)
        return g.op("Tile", x, [g.pick(1, 1, 2, 3) for _ in x.shape])
    if g.chance():
        return g.op("Expand", x, g.op("Shape", partner(g, x)))
    return g.op("Expand", x, [g.pick(1, 2)] + [g.pick(1, 3, 4) if size == 1 else 1 for size in x.shape])


def triangle(g, x):
    return g.op("Trilu", x, g.integer(-2, 2), upper=g.integer(0, 1))


def add_positions(g, x):
    axis = g.axis(x)
    ramp = cast(g, g.op("Range", 0, g.op("Squeeze", size_of(g, x, axis)), 1), np.float32)
    return g.op("Add", x, g.op("Reshape", ramp, [-1] + [1] * (x.rank - axis - 1)))


def slice_by_shape(g, x):
    axis = g.axis(x)
    bound = g.op("Add", size_of(g, x, axis), g.integer(-3, 3))
    bound = g.op(g.pick("Div", "Mod", "Sub", "Min", "Max"), bound, g.pick(2, 3))
    return g.op("Slice", x, *g.pick(([0], bound), (bound, [_END])), [axis])


PIECES = [*[transpose, reshape, strided_slice, concat] * 2, reshape_like, squeeze, split, pad, gather, repeat]
PIECES += [scatter, triangle, add_positions, slice_by_shape]
