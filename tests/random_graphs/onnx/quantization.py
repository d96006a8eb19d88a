"""Quantised pieces in the three forms that tools write: QDQ, QLinear operators, and dynamic."""

import math

import numpy as np

from tests.random_graphs.growing import require
from tests.random_graphs.onnx import elementwise, movement, windows
from tests.random_graphs.onnx.matmuls import dense
from tests.random_graphs.onnx.operands import cast, either_way, is_never_empty, static_size

_BETWEEN = [*elementwise.ACTIVATIONS, elementwise.binary, elementwise.reduce, elementwise.softmax]
_BETWEEN += [movement.concat, movement.pad, movement.transpose, movement.gather, movement.strided_slice]
_BETWEEN += [windows.pool, windows.pool, windows.resize, windows.conv_transpose]


def qdq(g, x, grid=None):
    grid = grid or _grid_for(g, x, g.pick(*[np.uint8, np.int8] * 5, np.int16, np.uint16))
    return g.op("DequantizeLinear", g.op("QuantizeLinear", x, *grid), *grid)


def qdq_per_channel(g, x):
    axis = g.axis(x, static=True)
    size = x.shape[axis]
    grid = g.rng.uniform(0.01, 0.1, size).astype(np.float32), g.rng.integers(-20, 20, size, np.int8)
    return g.op("DequantizeLinear", g.op("QuantizeLinear", x, *grid, axis=axis), *grid, axis=axis)


def qdq_layer(g, x):
    def weights(shape, axis):
        axis = axis if g.chance(0.9) else 1 - axis
        return g.op("DequantizeLinear", *_stored_weights(g, shape, axis, g.chance()), axis=axis)

    is_dequantized = any(node.op == "DequantizeLinear" and x in node.outputs for node in g.nodes)
    x = x if is_dequantized or g.chance(0.1) else qdq(g, x)
    y = windows.conv(g, x, weights=weights) if _takes_conv(g, x) else dense(g, x, weights)
    if g.chance(0.4):
        y = g.extend(y, [*elementwise.ACTIVATIONS, elementwise.binary, elementwise.with_constant])
    return qdq(g, y) if g.chance(0.8) else y


def qdq_around(g, x):
    grid = _grid_for(g, x, g.pick(np.uint8, np.int8))
    return qdq(g, g.extend(qdq(g, x, grid), _BETWEEN), g.pick(grid, None))


def qlinear_layer(g, x):
    dtype = g.pick(np.uint8, np.int8)
    before, after = _grid_for(g, x, dtype), _grid_for(g, x, dtype)
    stored = g.op("QuantizeLinear", x, *before)
    if _takes_conv(g, x):
        attributes, shape = windows.random_filters(g, x, windows.random_window(g, x))
        w = _stored_weights(g, shape, 0, g.chance())
        bias = g.pick(None, g.rng.integers(-3000, 3000, shape[0], np.int32))
        y = g.op("QLinearConv", stored, *before, *w, *after, bias, **attributes)
    else:
        w = _stored_weights(g, [static_size(x, -1), g.width()], 1, g.chance())
        y = g.op("QLinearMatMul", stored, *before, *w, *after)
    return g.op("DequantizeLinear", y, *after)


def dynamic_layer(g, x):
    require(is_never_empty(x))
    stored, scale, zero_point = g.op("DynamicQuantizeLinear", x, results=3)
    if _takes_conv(g, x):
        attributes, shape = windows.random_filters(g, x, windows.random_window(g, x))
        w, w_scale, w_zero_point = _stored_weights(g, shape, 0, per_channel=False)
        total = g.op("ConvInteger", stored, w, zero_point, w_zero_point, **attributes)
    else:
        w, w_scale, w_zero_point = _stored_weights(g, [static_size(x, -1), g.width()], 1, g.chance())
        total = g.op("MatMulInteger", stored, w, zero_point, w_zero_point)
    return either_way(g, "Mul", cast(g, total, np.float32), g.op("Mul", scale, w_scale))


def _takes_conv(g, x):
    return x.rank > 2 and g.chance(0.85 if g.theme.channel_axis == 1 else 0.15)


def _grid_for(g, x, dtype):
    """Return a scale and a zero point that about cover `x`, and often clip it."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    largest = max(np.abs(array).max(initial=0.1) for array in x.arrays)
    require(largest < 1e3)
    zero_point = g.pick(0, low, (low + high + 1) // 2, g.integer(low, high))
    shape = g.pick((), (), (1,))
    scale = np.full(shape, largest / high * g.rng.uniform(0.4, 2), np.float32)
    return g.constant(scale), g.constant(np.full(shape, zero_point, dtype))


def _stored_weights(g, shape, axis, per_channel):
    """Return 8-bit weights, their scales and their zero points. Some are all at the ends of their range."""
    dtype, channels = g.pick(np.int8, np.int8, np.uint8), [shape[axis]] if per_channel else []
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    noise = g.normal(shape)
    steps = np.where(noise > 0, high, low) if g.chance(0.15) else np.clip(noise * 64 + low + 128, low, high)
    zero_points = low + 128 + g.rng.integers(-60, 60, channels) * g.chance(0.3)
    scales = g.rng.uniform(0.5, 2, channels) / 64 / math.sqrt(math.prod(shape) / shape[axis])
    return steps.astype(dtype), np.asarray(scales, np.float32), np.asarray(zero_points, dtype)


PIECES = [qdq, qdq_per_channel, *[qdq_layer] * 4, *[qdq_around] * 2, qlinear_layer, *[dynamic_layer] * 2]
