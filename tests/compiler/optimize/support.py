"""Builds a graph from a function, rewrites it, and checks that it still means the same."""

from collections import Counter

import numpy as np

from nnjit.compiler.graph import Assumptions, Graph, TensorType, Value, constant
from nnjit.compiler.ops.elementwise import Map
from nnjit.compiler.ops.movement import move_axis
from nnjit.compiler.ops.quantization import Dequantize, Quantize
from nnjit.compiler.ops.windows import Conv, Pool, Window
from nnjit.compiler.optimize import fuse, optimize
from nnjit.compiler.optimize.driver import UNSETTLED

OPEN_SIZES = {"n": 2, "h": 6, "w": 5, "t": 7}

_rng = np.random.default_rng(0)


def weights(*shape, dtype=np.float32):
    return constant(sample(shape, dtype))


def sample(shape, dtype=np.float32):
    """Differs from call to call, but each `Rewritten` sees the same stream whatever ran before it."""
    if np.dtype(dtype).kind in "iu":
        limits = np.iinfo(dtype)
        return _rng.integers(max(limits.min, -999), min(limits.max, 999), shape, dtype, endpoint=True)
    return np.asarray(_rng.random(shape) < 0.7 if dtype is bool else _rng.standard_normal(shape), dtype)


def conv(x, channels, kernel=1, groups=1, w=None):
    """Channels last, and padded to keep the size."""
    taps = [kernel] * (x.rank - 2)
    w = w or weights(*taps, x.shape[-1] // groups, channels)
    return Conv.of(x, w, window=Window.of(taps, pads=[(kernel // 2,) * 2] * len(taps)), groups=groups)


def conv_first(x, channels, kernel=1):
    """Channels first, as the ONNX importer writes it."""
    return move_axis(conv(move_axis(x, 1, -1), channels, kernel), -1, 1)


def pool(x, function, pads=0):
    return Pool.of(x, window=Window.of([2, 2], pads=[(pads, pads)] * 2), function=function)


def quantize(x, scale, zero_point=0, dtype=np.uint8):
    return Quantize.of(x, constant(scale, np.float32), constant(zero_point, dtype))


def dequantize(x, scale, zero_point=0):
    return Dequantize.of(x, constant(scale, np.float32), constant(zero_point, x.dtype))


class Rewritten:
    """`build` gets a value for each input: an array, a shape, or a dtype and a shape. Letters are open."""

    def __init__(self, build, *inputs, steps=(optimize,), tolerance=2e-5):
        _rng.bit_generator.state = np.random.PCG64(0).state
        assumptions = Assumptions()
        with assumptions.active():
            sizes = {name: assumptions.size(name, size) for name, size in OPEN_SIZES.items()}
            values, arrays = zip(*(_input(given, sizes) for given in inputs), strict=True)
            results = build(*values)
            self.graph = Graph(values, [results] if isinstance(results, Value) else results)
            expected, guards = self.graph.evaluate(arrays, OPEN_SIZES), list(assumptions.guards)
            self.refusals = []
            for step in steps:
                self.refusals += step(self.graph)
                self.graph.verify()
                for result, wanted in zip(self.graph.evaluate(arrays, OPEN_SIZES), expected, strict=True):
                    assert_close(result, wanted, tolerance)
        for other in (dict.fromkeys(sizes, size) for size in (1, 2, 3, 4, 9, 12)):
            if all(guard.holds(other) for guard in guards):
                assert all(guard.holds(other) for guard in assumptions.guards), "a rewrite added a guard"
        assert UNSETTLED not in [refusal.reason for refusal in self.refusals]
        self.nodes = self.graph.nodes
        self.kinds = Counter(kind(node) for node in self.nodes)

    def only(self, op_type):
        (node,) = [node for node in self.nodes if isinstance(node.op, op_type)]
        return node

    def reason(self, rule):
        return " ".join(refusal.reason for refusal in self.refusals if refusal.rule == rule)


def optimized(build, *inputs, **options):
    return Rewritten(build, *inputs, **options)


def fused(build, *inputs, **options):
    return Rewritten(build, *inputs, steps=(optimize, fuse), **options)


def kind(node):
    return (isinstance(node.op, Map) and node.op.function) or type(node.op).__name__


def assert_close(result, expected, tolerance):
    """Floats within `tolerance` of the largest element; integers within that many steps."""
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    is_integer = expected.dtype.kind in "biu"
    result, expected = result.astype(np.float64), expected.astype(np.float64)
    scale = 1 if is_integer else np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance * scale)


def _input(given, sizes):
    if isinstance(given, np.ndarray):
        return Value(TensorType(given.dtype, given.shape)), given
    dtype, shape = given if given and isinstance(given[0], type) else (np.float32, given)
    value = Value(TensorType(np.dtype(dtype), tuple(sizes.get(size, size) for size in shape)))
    return value, sample([OPEN_SIZES.get(size, size) for size in shape], dtype)
