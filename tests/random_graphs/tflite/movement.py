"""Views, copies and arithmetic on shapes."""

import numpy as np

from tests.random_graphs.growing import require
from tests.random_graphs.tflite.elementwise import activate
from tests.random_graphs.tflite.operands import (
    as_float,
    cast,
    constant_like,
    indices_below,
    is_never_empty,
    moved,
    packed,
    reshaped,
    rounded,
    shape_of,
    size_of,
    sizes_of,
    typed,
    written,
)
from tests.random_graphs.tflite.writing import kind_of


def transpose(g, x):
    require(x.rank > 1)
    order = g.pick(g.shuffled(range(x.rank)), [*range(x.rank - 2), x.rank - 1, x.rank - 2])
    return moved(g, x, "TRANSPOSE", x, order)


def reshape(g, x):
    axis, sizes = g.axis(x), sizes_of(g, x)
    if g.chance(0.15):
        alike = [y for y in g.pool if [a.size for a in y.arrays] == [a.size for a in x.arrays]]
        return moved(g, x, "RESHAPE", x, shape_of(g, g.choice(alike)))
    if (size := x.shape[axis]) and g.chance():
        factor = g.choice(n for n in range(1, size + 1) if size % n == 0)
        return reshaped(g, x, [*sizes[:axis], factor, size // factor, *sizes[axis + 1 :]])
    require(is_never_empty(x))
    return reshaped(g, x, [*sizes[:axis], -1, *sizes[axis + 2 :]])


def squeeze(g, x):
    if x.rank > 1 and g.chance():
        axis = g.choice(axis for axis, size in enumerate(x.shape) if size == 1)
        return moved(g, x, "SQUEEZE", x, table="Squeeze", squeezeDims=[written(g, x, axis)])
    return moved(g, x, "EXPAND_DIMS", x, g.integer(-1, x.rank))


def strided_slice(g, x):
    def bound(size):
        return g.pick(0, 1, -1, g.integer(-size - 1, size + 1))

    count = g.integer(1, x.rank)
    rows = [(bound(size or 6), bound(size or 6), g.pick(1, 1, 1, 2, 3, -1, -2)) for size in x.shape[:count]]
    masks = {name: sum(g.chance(0.65) << i for i in range(count)) for name in ("beginMask", "endMask")}
    axis = g.integer(0, count - 1)
    if x.rank > 1 and g.chance(0.25) and (least := min(x.sizes(axis))):
        index = g.integer(-least, least - 1)
        rows[axis], masks["shrinkAxisMask"] = (index, index + 1, 1), 1 << axis
    return moved(g, x, "STRIDED_SLICE", x, *map(list, zip(*rows, strict=True)), table="StridedSlice", **masks)


def slice_of(g, x):
    least = [min(x.sizes(axis)) for axis in range(x.rank)]
    starts = [g.pick(0, 0, g.integer(0, max(size - 1, 0))) for size in least]
    counts = [
        g.pick(-1, -1, g.integer(min(size, 1), size - start))
        for size, start in zip(least, starts, strict=True)
    ]
    if g.chance(0.3):
        axis = g.axis(x)
        half = typed(g, "int32", "FLOOR_DIV", size_of(g, x, axis), 2)
        starts[axis], counts[axis] = g.pick((half, -1), (0, half))
    return moved(g, x, "SLICE", x, packed(g, starts), packed(g, counts))


def concatenate(g, x):
    axis, stacks = g.axis(x), g.chance(0.2)

    def rest(y):
        return y.shapes if stacks else [(len(shape), shape[:axis], shape[axis + 1 :]) for shape in y.shapes]

    alike = [y for y in g.pool if rest(y) == rest(x) and kind_of(y)[:2] == kind_of(x)[:2]]
    parts = [x, *(g.choice(alike) for _ in range(g.integer(1, 3)))]
    if stacks:
        return moved(g, x, "PACK", *parts, table="Pack", axis=g.pick(axis, -1), valuesCount=len(parts))
    parts = g.shuffled(
        activate(g, y) if g.chance(0.3) and x.dtype in ("float32", "uint8") else y for y in parts
    )
    return rounded(g, x, "CONCATENATION", *parts, table="Concatenation", axis=written(g, x, axis))


def split(g, x):
    axis = g.axis(x, static=True)
    size = x.shape[axis]
    if size <= 4 and x.rank > 1 and g.chance(0.3):
        return moved(g, x, "UNPACK", x, count=size, table="Unpack", num=size, axis=written(g, x, axis))
    if g.chance():
        count = g.choice(n for n in (2, 3, 4) if size % n == 0)
        return moved(g, x, "SPLIT", written(g, x, axis), x, count=count, table="Split", numSplits=count)
    cut = g.integer(1, size - 1)
    return moved(
        g, x, "SPLIT_V", x, [cut, g.pick(size - cut, -1)], axis, count=2, table="SplitV", numSplits=2
    )


def pad(g, x):
    amounts = np.zeros((x.rank, 2), np.int32)
    for axis in {g.axis(x), g.axis(x)}:
        amounts[axis] = g.integer(0, 2), g.integer(0, 2)
    if g.chance(0.3):
        require(all((amounts.max(1) < shape).all() for shape in x.shapes))
        return moved(g, x, "MIRROR_PAD", x, amounts, table="MirrorPad", mode=g.integer(0, 1))
    if g.chance(0.3):
        return moved(g, x, "PADV2", x, amounts, constant_like(g, x, np.float32(0.75), kind_of(x)))
    return moved(g, x, "PAD", x, amounts)


def gather(g, x):
    axis = g.axis(x)
    batch = g.integer(0, axis) if g.chance(0.3) else 0
    inner = g.pick((), (1,), (3,), (2, 2)) if x.rank > 1 and not batch else (3,)
    shapes = [(*shape[:batch], *inner) for shape in x.shapes]
    indices = indices_below(g, min(x.sizes(axis)), shapes, g.pick("int32", "int64"))
    return moved(g, x, "GATHER", x, indices, table="Gather", axis=written(g, x, axis), batchDims=batch)


def repeat(g, x):
    require(x.rank and is_never_empty(x))
    if g.chance():
        return moved(g, x, "TILE", x, [g.pick(1, 1, 2, 3) for _ in x.shape])
    sizes = [g.pick(1, 3, 4) if size == 1 else size for size in sizes_of(g, x)]
    return moved(g, x, "BROADCAST_TO", x, packed(g, [2] * g.chance(0.2) + sizes))


def reverse(g, x):
    require(is_never_empty(x))
    return moved(g, x, "REVERSE_V2", x, [written(g, x, g.axis(x))])


def from_shape(g, x):
    x, axis = as_float(g, x), g.axis(x)
    if g.chance():
        return moved(
            g, x, "ADD", x, g.pick(moved(g, x, "FILL", shape_of(g, x), 0.5), moved(g, x, "ZEROS_LIKE", x))
        )
    ramp = cast(g, typed(g, "int32", "RANGE", 0, size_of(g, x, axis), 1), "float32")
    return moved(g, x, "ADD", x, reshaped(g, ramp, [size_of(g, x, axis), *[1] * (x.rank - axis - 1)]))


PIECES = [
    *[transpose, reshape, strided_slice, concatenate] * 2,
    squeeze,
    slice_of,
    split,
    pad,
    gather,
    repeat,
    reverse,
    from_shape,
]
