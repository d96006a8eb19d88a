"""The pieces of convolutional networks, with one to three spatial axes."""

import math

import numpy as np

from tests.random_graphs.growing import require
from tests.random_graphs.onnx.elementwise import ACTIVATIONS, with_constant
from tests.random_graphs.onnx.movement import pad
from tests.random_graphs.onnx.operands import either_way, is_never_empty, static_size


def random_window(g, x, *, is_pool=False):
    """Return the attributes of a window. A pool's padding stays below its kernel."""
    require(3 <= x.rank <= 5)
    is_square, rank = g.chance(), x.rank - 2

    def for_each_axis(*options):
        return [g.choice(options)] * rank if is_square else [g.choice(options) for _ in range(rank)]

    kernel = for_each_axis(1, 1, 2, 3, 3, 3, 3, *[4, 5, 7] * (rank < 3))
    window = {"kernel_shape": kernel, "strides": for_each_axis(1, 1, 1, 1, 2, 2, 3)}
    if g.chance(0.12):
        require(not is_pool or min(np.subtract(kernel, window["strides"])) >= 0)
        return window | {"auto_pad": g.pick("SAME_UPPER", "SAME_LOWER")}
    gaps = for_each_axis(1, 1, 1, 1, 1, 1, 2, 3)
    same = [(taps - 1) * gap // 2 for taps, gap in zip(kernel, gaps, strict=True)]
    pads = same * 2 if g.chance(0.6) else [g.integer(0, taps - is_pool) for taps in kernel * 2]
    spans = (np.array(kernel) - 1) * gaps + 1
    require((np.array(x.shapes)[:, 2:] + pads[:rank] + pads[rank:] >= spans).all())
    return window | {"pads": pads, "dilations": gaps}


def random_filters(g, x, window):
    """Return a convolution's attributes and the shape of its weights: dense, depthwise or grouped."""
    depth = static_size(x, 1)
    groups = g.pick(1, 1, 1, depth, depth, g.choice(n for n in range(1, depth + 1) if depth % n == 0))
    width = g.pick(depth, g.width()) if groups == 1 else groups * g.pick(1, 1, 1, 2, 3, depth // groups)
    return window | {"group": groups}, [width, depth // groups, *window["kernel_shape"]]


def conv(g, x, window=None, weights=None):
    """`weights(shape, axis)` makes the filters, whose output channels lie along `axis`."""
    if not window and g.chance(0.1):
        x = pad(g, x)
    attributes, shape = random_filters(g, x, window or random_window(g, x))
    fan_in = math.prod(shape[1:])
    if weights:
        w = weights(shape, 0)
    elif g.chance(0.07):
        w = g.input([shape] * g.run_count, lambda shape: g.normal(shape, fan_in))
    else:
        w = g.normal(shape, fan_in)
    return g.op("Conv", x, w, g.pick(None, g.normal(shape[:1])), **attributes)


def conv_transpose(g, x):
    attributes, (width, depth, *kernel) = random_filters(g, x, random_window(g, x))
    # With SAME padding and gaps between the taps, ONNX Runtime's result is shorter than the specification's.
    require("pads" in attributes or min(np.subtract(kernel, attributes["strides"])) >= 0)
    groups, extra = attributes["group"], [g.integer(0, stride - 1) for stride in attributes["strides"]]
    w = g.normal([depth * groups, width // groups, *kernel], depth * math.prod(kernel))
    return g.op("ConvTranspose", x, w, g.pick(None, g.normal([width])), output_padding=extra, **attributes)


def pool(g, x):
    if g.chance(0.25):
        require(x.rank > 2 and is_never_empty(x))
        return g.op(g.pick("GlobalAveragePool", "GlobalMaxPool"), x)
    x = pad(g, x) if g.chance(0.15) else x
    window = random_window(g, x, is_pool=True)
    window["ceil_mode"] = int("pads" in window and g.chance(0.3))
    if g.chance():
        return g.op("MaxPool", x, **window)
    return g.op("AveragePool", x, count_include_pad=g.integer(0, 1), **window)


def resize(g, x):
    require(x.rank in (3, 4) and all(min(shape[1:]) for shape in x.shapes))
    rank, mode = x.rank - 2, g.pick("nearest", "nearest", "linear", "linear", "cubic")
    transform = g.pick("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
    how = {"mode": mode, "coordinate_transformation_mode": transform}
    if mode == "nearest":
        how["nearest_mode"] = g.pick("floor", "round_prefer_floor")
    if g.chance():
        factors = g.pick((2.0, 2.0), (2.0, 2.0), (4.0, 1.0), (0.5, 0.5), (3.0, 2.0))
        return g.op("Resize", x, None, [1, 1, *factors[:rank]], **how)
    sizes = (
        [g.integer(1, 20) for _ in range(rank)]
        if g.chance()
        else g.op("Shape", g.choice(g.pool), start=-rank)
    )
    return g.op("Resize", x, None, None, g.op("Concat", g.op("Shape", x, end=2), sizes, axis=0), **how)


def batch_norm(g, x):
    depth = static_size(x, 1)
    variance = np.abs(g.normal([depth])) + np.float32(0.5)
    return g.op("BatchNormalization", x, *g.normal([3, depth]), variance)


def spatial_norm(g, x):
    require(x.rank > 2)
    depth = static_size(x, 1)
    if g.chance():
        return g.op("InstanceNormalization", x, *g.normal([2, depth]), epsilon=0.01)
    groups = math.gcd(depth, g.pick(2, 4, 8))
    return g.op("GroupNormalization", x, *g.normal([2, depth]), epsilon=0.01, num_groups=groups)


def shuffle(g, x):
    if g.chance(0.3):
        return g.op("SpaceToDepth", x, blocksize=2)
    if g.chance():
        return g.op("DepthToSpace", x, blocksize=2, mode=g.pick("DCR", "CRD"))
    require(x.rank > 2 and is_never_empty(x))
    halves = g.op("Reshape", x, g.op("Concat", [0, 2, -1], g.op("Shape", x, start=2), axis=0))
    mixed = g.op("Transpose", halves, perm=[0, 2, 1, *range(3, halves.rank)])
    return g.op("Reshape", mixed, g.op("Shape", x))


def global_context(g, x):
    """Squeeze and excitation, or a pooled context that joins the channels."""
    require(x.rank > 2 and is_never_empty(x))
    pointwise = {"kernel_shape": [1] * (x.rank - 2)}
    context = conv(g, g.op("GlobalAveragePool", x), pointwise)
    if g.chance():
        return either_way(g, "Mul", x, g.op("Sigmoid", context))
    spread = g.op("Expand", context, g.op("Concat", [1, 1], g.op("Shape", x, start=2), axis=0))
    return conv(g, g.op("Concat", *g.shuffled([x, spread]), axis=1), pointwise)


def block(g, x):
    """Layers in a row, which are tiled together, and perhaps a residual connection."""
    y = x
    for _ in range(g.integer(2, 3)):
        y = g.extend(y, [conv, conv, conv, pool])
        y = g.extend(y, [*ACTIVATIONS, batch_norm]) if g.chance(0.7) else y
    return either_way(g, "Add", x, y) if y.shapes == x.shapes else y


def sibling_convs(g, x):
    window, ending = random_window(g, x), g.pick(None, with_constant, *ACTIVATIONS)
    results = [conv(g, x, window) for _ in range(g.integer(2, 3))]
    return [ending(g, y) for y in results] if ending else results


PIECES = [*[conv] * 4, block, conv_transpose, pool, pool, resize, batch_norm, spatial_norm, shuffle]
PIECES += [global_context, sibling_convs]
