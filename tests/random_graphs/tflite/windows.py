"""Convolutions, pools and other operators on feature maps."""

import numpy as np

from tests.random_graphs.growing import require
from tests.random_graphs.tflite.elementwise import on_fixed_grid
from tests.random_graphs.tflite.operands import (
    activation,
    as_float,
    computed,
    is_float,
    is_never_empty,
    moved,
    packed,
    reach,
    rounded,
    shape_of,
    sizes_of,
    static_size,
    typed,
    weights,
)
from tests.tflite_writer import SAME, VALID


def _window(g, x, *, dilates=True):
    """Return a kernel's size and the options that slide it over `x`."""
    require(x.rank == 4 and x.shape[3] and all(all(x.sizes(axis)) for axis in (1, 2)))
    is_square = g.chance()

    def pair(*choices):
        return [g.choice(choices)] * 2 if is_square else [g.choice(choices), g.choice(choices)]

    kernel, strides = pair(1, 1, 2, 3, 3, 3, 3, 4, 5, 7), pair(1, 1, 1, 1, 2, 2, 3)
    gaps = pair(1, 1, 1, 1, 2, 3) if dilates else [1, 1]
    fits = all(min(x.sizes(i + 1)) > (kernel[i] - 1) * gaps[i] for i in (0, 1))
    fields = {
        "padding": VALID if fits and g.chance(0.4) else SAME,
        "strideH": strides[0],
        "strideW": strides[1],
    }
    return kernel, fields | ({"dilationHFactor": gaps[0], "dilationWFactor": gaps[1]} if dilates else {})


def conv(g, x, window=None, width=None):
    if not window and x.rank == 4 and g.chance(0.15):
        x = moved(g, x, "PAD", x, [[0, 0], *([g.integer(0, 2), g.integer(0, 2)] for _ in "hw"), [0, 0]])
    kernel, fields = window or _window(g, x)
    depth = x.shape[3]
    groups = g.choice(n for n in range(1, depth + 1) if depth % n == 0) if not width and g.chance(0.15) else 1
    width = width or (g.pick(depth, g.width()) if groups == 1 else groups * g.pick(1, 2, 3, 8))
    w, bias = weights(g, x, [width, *kernel, depth // groups], 0)
    return computed(g, x, reach(x), "CONV_2D", x, w, bias, table="Conv2D", **fields, **activation(g))


def depthwise(g, x):
    (kernel, fields), multiplier = _window(g, x), g.pick(1, 1, 1, 1, 2, 3)
    w, bias = weights(g, x, [1, *kernel, x.shape[3] * multiplier], 3)
    fields |= {"table": "DepthwiseConv2D", "depthMultiplier": multiplier, **activation(g)}
    return computed(g, x, reach(x), "DEPTHWISE_CONV_2D", x, w, bias, **fields)


def pointwise(g, x, width=None):
    _window(g, x)
    return conv(g, x, ([1, 1], {"strideH": 1, "strideW": 1}), width)


def inverted_residual(g, x):
    y = pointwise(g, depthwise(g, pointwise(g, x)), static_size(x, 3))
    if y.shapes != x.shapes:
        return y
    return computed(g, x, reach(x) + reach(y), "ADD", x, y, table="Add", potScaleInt16=False)


def squeeze_and_excite(g, x):
    _window(g, x)
    context = computed(g, x, reach(x) / 2, "MEAN", x, [1, 2], table="Reducer", keepDims=True)
    gate = on_fixed_grid(g, "unit", "LOGISTIC", pointwise(g, pointwise(g, context), x.shape[3]))
    return computed(g, x, reach(x), "MUL", *g.shuffled([x, gate]))


def siblings(g, x):
    window = _window(g, x)
    return [conv(g, x, window) for _ in range(g.integer(2, 3))]


def transposed_conv(g, x):
    (kernel, fields), width = _window(g, x, dilates=False), g.width()
    batch, *space, _ = sizes_of(g, x)
    for i, stride in enumerate([fields["strideH"], fields["strideW"]]):
        extra = (kernel[i] - stride if fields["padding"] == VALID else 1 - stride) + g.integer(0, stride - 1)
        if isinstance(space[i], int):
            space[i] = space[i] * stride + extra
        else:
            space[i] = typed(g, "int32", "ADD", typed(g, "int32", "MUL", space[i], stride), extra)
    w, bias = weights(g, x, [width, *kernel, x.shape[3]], 0)
    operands = packed(g, [batch, *space, width]), w, x, *[bias] * g.chance(0.7)
    return computed(
        g, x, reach(x), "TRANSPOSE_CONV", *operands, table="TransposeConv", **fields, **activation(g)
    )


def pool(g, x):
    (height, width), fields = _window(g, x, dilates=False)
    fields |= {"table": "Pool2D", "filterHeight": height, "filterWidth": width, **activation(g)}
    op = g.pick("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D" if is_float(x) else "AVERAGE_POOL_2D")
    return rounded(g, x, op, x, **fields)


def resize(g, x):
    require(x.rank == 4 and is_never_empty(x))
    if g.chance():
        size = [g.integer(1, 24), g.integer(1, 24)]
    else:
        space = typed(g, "int32", "STRIDED_SLICE", shape_of(g, x), [1], [3], [1], table="StridedSlice")
        size = typed(g, "int32", "MUL", space, g.pick([2, 2], [2, 2], [3, 1], [4, 4]))
    fields = dict.fromkeys(g.pick([], ["alignCorners"], ["halfPixelCenters"]), True)
    if g.chance():
        return moved(g, x, "RESIZE_NEAREST_NEIGHBOR", x, size, table="ResizeNearestNeighbor", **fields)
    x = as_float(g, x) if x.dtype == np.int16 else x  # LiteRT's positions have too few bits for it.
    return rounded(g, x, "RESIZE_BILINEAR", x, size, table="ResizeBilinear", **fields)


def shuffle(g, x):
    require(x.rank == 4)
    op, table = g.pick(("SPACE_TO_DEPTH", "SpaceToDepth"), ("DEPTH_TO_SPACE", "DepthToSpace"))
    return moved(g, x, op, x, table=table, blockSize=g.pick(2, 2, 3))


def atrous(g, x):
    """How old converters wrote a dilated convolution."""
    rate, sides = g.pick(2, 3), [static_size(x, axis) for axis in (1, 2, 3)][:2]
    require(x.rank == 4)
    amounts = np.int32([[rate, rate + -size % rate] for size in sides])
    y = moved(g, x, "SPACE_TO_BATCH_ND", x, [rate, rate], amounts)
    y = conv(g, y, ([3, 3], {"padding": VALID, "strideH": 1, "strideW": 1}))
    return moved(g, y, "BATCH_TO_SPACE_ND", y, [rate, rate], amounts - rate)


PIECES = [
    conv, conv, conv, depthwise, depthwise, pointwise, inverted_residual, squeeze_and_excite, siblings,
    transposed_conv, pool, pool, resize, shuffle, atrous,
]  # fmt: skip
