"""Operands, quantisations and small idioms, which all kinds of pieces use.

A piece's tensor is float32 or quantised, and most pieces serve both.
"""

import math

import numpy as np
from ml_dtypes import int4

from tests.random_graphs.growing import require
from tests.random_graphs.tflite.writing import Kind, kind_of, real_numbers
from tests.tflite_writer import RELU, RELU6, RELU_N1_TO_1


def is_float(x):
    return x.dtype == np.float32


def is_never_empty(x):
    return all(array.size for array in x.arrays)


def static_size(x, axis):
    require(-x.rank <= axis < x.rank and x.shape[axis])
    return x.shape[axis]


def written(g, x, axis):
    """Return the axis as a model may write it: from the front or from the back."""
    return axis - x.rank if g.chance(0.3) else axis


def activation(g):
    return {"fusedActivationFunction": g.pick(0, 0, 0, RELU, RELU, RELU6, RELU_N1_TO_1)}


def reach(x):
    """Return the largest real number in `x`."""
    return max(float(np.abs(real_numbers(a, kind_of(x).quantization)).max(initial=0.1)) for a in x.arrays)


def grid(g, dtype, largest):
    """Return a quantised kind for numbers up to about `largest`. Some of them saturate."""
    limits = np.iinfo(dtype)
    require(largest < 1e3)
    middle = (limits.min + limits.max + 1) // 2
    zero_point = 0 if limits.bits == 16 else g.pick(middle, middle, limits.min, middle + g.integer(-100, 100))
    scale = float(np.float32(largest / (limits.max - middle) * g.rng.uniform(0.5, 2)))
    return Kind(np.dtype(dtype).name, (scale, zero_point), is_rounded=True)


def typed(g, dtype, op, /, *inputs, **attributes):
    """Add a node whose result has a plain type."""
    return g.op(op, *inputs, results=[Kind(dtype)], **attributes)[0]


def moved(g, x, op, /, *inputs, count=None, **attributes):
    """Add a node whose results are stored as `x` is. Return its result, or the list of `count`."""
    results = g.op(op, *inputs, results=[Kind(*kind_of(x)[:2])] * (count or 1), **attributes)
    return results if count else results[0]


def rounded(g, x, op, /, *inputs, **attributes):
    """Add a node whose result is stored as `x` is, but has been rounded."""
    return g.op(op, *inputs, results=[Kind(*kind_of(x)[:2], not is_float(x))], **attributes)[0]


def computed(g, x, largest, op, /, *inputs, **attributes):
    """Add a node whose result has the type of `x`, and a scale of its own for numbers up to `largest`."""
    kind = Kind("float32") if is_float(x) else grid(g, x.dtype, largest)
    return g.op(op, *inputs, results=[kind], **attributes)[0]


def quantize(g, x, dtype=None):
    kind = grid(g, dtype or g.pick("int8", "int8", "int8", "uint8", "int16"), reach(x))
    return g.op("QUANTIZE", x, results=[kind])[0]


def as_float(g, x):
    return x if is_float(x) else typed(g, "float32", "DEQUANTIZE", x)


def cast(g, x, dtype):
    return typed(g, dtype, "CAST", x)


def stored(real, kind):
    if not kind.quantization:
        return np.asarray(real, kind.dtype)
    (scale, zero_point), limits = kind.quantization, np.iinfo(kind.dtype)
    return np.asarray(np.clip(np.rint(real / scale) + zero_point, limits.min, limits.max), kind.dtype)


def constant_like(g, x, real, kind=None):
    """Return a constant of the type of `x`. A float one may be float16 that a node widens."""
    if is_float(x) and g.chance(0.1):
        return typed(g, "float32", "DEQUANTIZE", g.constant(real, np.float16))
    kind = kind or (Kind("float32") if is_float(x) else grid(g, x.dtype, np.abs(real).max(initial=0.1)))
    return g.constant(stored(real, kind), declared=Kind(*kind[:2]))


def constant_for(g, x, kind=None):
    """Return a constant that broadcasts to `x`. Now and then it is a neutral element."""
    (shape,) = g.broadcast_shapes([[size or 1 for size in x.shape]], keep=0.4)
    real = np.full(shape, g.pick(0, 1, -1, 0.5, 2), np.float32) if g.chance(0.25) else g.normal(shape)
    return constant_like(g, x, real, kind)


def partner(g, x, kind=None):
    """Return an earlier tensor, or a new input, that broadcasts with `x` and has its type."""

    def fits(y):
        axes = range(-min(x.rank, y.rank), 0)
        is_alike = y.dtype == x.dtype and (not kind or kind_of(y)[:2] == kind[:2])
        return is_alike and all(1 in (x.shape[a], y.shape[a]) or x.sizes(a) == y.sizes(a) for a in axes)

    if g.chance(0.25):
        own = Kind(*(kind or (Kind("float32") if is_float(x) else grid(g, x.dtype, 3)))[:2])
        return g.input(
            g.broadcast_shapes(x.shapes, keep=0.8), lambda shape: stored(g.normal(shape), own), own
        )
    return g.choice(filter(fits, g.pool))


def indices_below(g, limit, shapes, dtype="int32", low=0):
    """Return an input or, if its shape is static, perhaps a constant."""
    require(limit > low)
    if len(set(map(tuple, shapes))) == 1 and g.chance():
        return g.constant(g.rng.integers(low, limit, shapes[0]), dtype)
    return g.input(shapes, lambda shape: np.asarray(g.rng.integers(low, limit, shape), dtype))


def shape_of(g, x):
    return typed(g, "int32", "SHAPE", x, table="Shape", outType=2)


def size_of(g, x, axis):
    """Return a scalar that holds one size of `x`, as the converter computes it."""
    index = shape_of(g, x), [axis], [axis + 1], [1]
    return typed(g, "int32", "STRIDED_SLICE", *index, table="StridedSlice", shrinkAxisMask=1)


def packed(g, sizes):
    """Return a vector of integers and scalars."""
    if all(isinstance(size, int) for size in sizes):
        return g.constant(sizes, np.int32)
    return typed(g, "int32", "PACK", *sizes, table="Pack", valuesCount=len(sizes))


def sizes_of(g, x):
    return [size or size_of(g, x, axis) for axis, size in enumerate(x.shape)]


def reshaped(g, x, sizes):
    return moved(g, x, "RESHAPE", x, packed(g, sizes))


def weights(g, x, shape, axis):
    """Return weights for `x` whose output channels lie along `axis`, and a bias for them."""
    real, bias = g.normal(shape, math.prod(shape) // shape[axis]), g.normal([shape[axis]])
    if is_float(x) and g.chance(0.7):
        return constant_like(g, x, real), constant_like(g, x, bias)
    if x.dtype == np.uint8:
        kind = Kind("uint8", (float(np.abs(real).max() / 100), g.integer(100, 156)))
        w = g.constant(stored(real, kind), declared=kind)
    else:
        dtype, most = (np.dtype(int4), 7) if is_float(x) and g.chance(0.3) else (np.dtype(np.int8), 127)
        steps = (
            g.rng.integers(-most, most + 1, shape) if g.chance(0.85) else g.rng.choice([-most, most], shape)
        )
        scale = np.float32(g.rng.uniform(0.5, 2, shape[axis]) * real.std() / most + 1e-5)
        quantization = (scale, 0, axis) if shape[axis] > 1 and g.chance(0.7) else (float(scale[0]), 0)
        w = g.constant(steps.astype(dtype), declared=Kind(dtype.name, quantization, meets_floats=is_float(x)))
    if is_float(x):
        return w, g.constant(bias)
    step = np.float32(x.declared.quantization[0]) * np.float32(w.declared.quantization[0])
    kind = Kind("int64" if x.dtype == np.int16 else "int32", (step if np.ndim(step) else float(step), 0))
    return w, g.constant(np.rint(bias * reach(x) / 4 / step), kind.dtype, kind)


def select(g, condition, a, b):
    """For operands of one element each, LiteRT trusts the recorded shape, which a node on trial lacks."""
    y = typed(g, "float32", "SELECT_V2", condition, a, b)
    require(all(array.size != 1 for array in y.arrays))
    return y
