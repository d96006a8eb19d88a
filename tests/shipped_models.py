"""Small models of each kind that a saved model and a C library must keep, with inputs for several runs."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from numpy.testing import assert_allclose, assert_array_equal

import nnjit
from tests import tflite_programs
from tests.sample_models import onnx_model
from tests.tflite_writer import Writer

RESET = None


class Shipped(NamedTuple):
    model: object
    runs: list
    """The inputs of each run, in order."""
    is_exact: bool = False
    """Whether every target gives the same bits."""


def _floats(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def convolutional():
    """Large enough for threads to share."""
    graph = """g (float[1, 8, 40, 40] x) => (float[1, 5] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w)
        b = Relu(a)
        c = GlobalAveragePool(b)
        d = Flatten(c)
        y = MatMul(d, v)
    }"""
    model = onnx_model(graph, w=_floats(24, 8, 3, 3), v=_floats(24, 5))
    return Shipped(model, [[_floats(1, 8, 40, 40) * scale] for scale in (1, 2)])


def quantized():
    graph = """g (uint8[3, 70] x) => (uint8[3, 33] y) {
        y = QLinearMatMul(x, scale, zero, w, scale, none, scale, zero)
    }"""
    rng = np.random.default_rng(0)
    weights = {"scale": np.float32(0.002), "zero": np.uint8(120), "none": np.int8(0)}
    model = onnx_model(graph, w=rng.integers(-127, 128, (70, 33), np.int8), **weights)
    return Shipped(model, [[rng.integers(0, 256, (3, 70), np.uint8)] for _ in range(2)], is_exact=True)


def dynamic():
    """Dynamic dimensions, a loop that data ends, and an output whose size depends on data."""
    graph = """g (float[batch, length, 16] x, int64[n] picks)
        => (float[batch, n, 9] y, int64[3, ?] at, float z) {
        a = MatMul(x, w)
        y = Gather<axis = 1>(a, picks)
        large = Greater(x, one)
        at = NonZero(large)
        top = ReduceMax<keepdims = 0>(x)
        z = Loop("", yes, one) <body = body (int64 i, bool c, float v) => (bool again, float more) {
            more = Add(v, v)
            limit = Mul(top, top)
            again = Less(more, limit)
        }>
    }"""
    model = onnx_model(graph, w=_floats(16, 9), one=np.float32(1), yes=np.array(True))
    sizes = [(1, 3, 2), (4, 700, 50), (2, 1, 1), (4, 700, 50)]
    return Shipped(model, [[_floats(b, n, 16), np.arange(picks) % n] for b, n, picks in sizes])


def stateful():
    return Shipped(
        tflite_programs.accumulator().to_bytes(),
        [[np.float32([n, 2 * n, -n])] for n in (1, 2, 3)],
        is_exact=True,
    )


SHIPPED = {make.__name__: make for make in (convolutional, quantized, dynamic, stateful)}


def spelling():
    """`dynamic`, and a node that runs in NumPy on strings."""
    model, runs, _ = dynamic()
    model.graph.node.append(onnx.helper.make_node("Cast", ["picks"], ["words"], to=onnx.TensorProto.STRING))
    model.graph.output.append(onnx.helper.make_tensor_value_info("words", onnx.TensorProto.STRING, ["n"]))
    return Shipped(model, runs)


def answers(model, requests, **options):
    """The outputs of one execution's runs. A request is a run's inputs, or `RESET`."""
    found = []
    with nnjit.load(model, **options) as network, network.execution() as execution:
        for request in requests:
            if request is RESET:
                execution.reset()
                continue
            for index, array in enumerate(request):
                execution.set_input(index, array)
            found.append([np.array(array) for array in execution.run().values()])
    return found


def assert_same(found, expected, is_exact=True):
    for ours, theirs in zip(found, expected, strict=True):
        assert not isinstance(ours, int), f"the run returned {ours}"
        for a, b in zip(ours, theirs, strict=True):
            assert a.shape == b.shape
            is_float = a.dtype.kind == "f"
            assert_allclose(a, b, rtol=1e-4, atol=1e-4) if is_float and not is_exact else assert_array_equal(
                a, b
            )


STORED = {"spelling": spelling, "stateful": stateful}
"""The models behind the saved files that every release must run."""


def stored_path(kind, architecture, version=1):
    return Path(__file__).parent / f"stored/{kind}-{architecture}-{version}.nnjit"


class Stream(NamedTuple):
    """A model whose outputs are fed back."""

    model: object
    carry: dict
    zeros: dict
    """The first value of each carried input."""
    runs: list
    """The other inputs of each run, by name."""


_LENGTHS = (3, 1, 2, 70, 1, 90, 1)
"""With them a cache outgrows its capacity twice."""


def recurrent():
    text = """g (float[n, 6] x, float[n, 6] h) => (float[n, 6] next) {
        a = MatMul(h, w)
        b = Add(a, x)
        next = Tanh(b)
    }"""
    runs = [{"x": _floats(2, 6) * n} for n in range(1, 5)]
    return Stream(onnx_model(text, w=_floats(6, 6)), {"next": "h"}, {"h": np.zeros((2, 6), "f")}, runs)


def leaky():
    """A state that grows, and that each run computes anew."""
    text = """g (float[n] x, float[old] past) => (float y, float[total] present) {
        faded = Mul(past, half)
        present = Concat<axis = 0>(faded, x)
        y = ReduceSum<keepdims = 0>(present)
    }"""
    runs = [{"x": _floats(n)} for n in _LENGTHS]
    return Stream(
        onnx_model(text, half=np.float32(0.5)), {"present": "past"}, {"past": np.zeros(0, "f")}, runs
    )


def concatenated():
    text = """g (float[b, n, 3] x, float[b, old, 3] past)
        => (float[b, n, total] y, float[b, total, 3] present) {
        present = Concat<axis = 1>(past, x)
        keys = Transpose<perm = [0, 2, 1]>(present)
        y = MatMul(x, keys)
    }"""
    runs = [{"x": _floats(2, n, 3)} for n in _LENGTHS]
    return Stream(onnx_model(text), {"present": "past"}, {"past": np.zeros((2, 0, 3), "f")}, runs)


def grouped():
    """As ONNX Runtime GenAI's builder writes it: even the size of a head is dynamic."""
    text = """g (float[b, n, 64] qkv, int64[b, total] mask, float[b, 2, old, d] k, float[b, 2, old, d] v)
        => (float[b, n, 32] y, float[b, 2, total, d] keys, float[b, 2, total, d] values) {
        count = ReduceSum<keepdims = 0>(mask, axes)
        last = Sub(count, one)
        lengths = Cast<to = 6>(last)
        shape = Shape(mask)
        width = Gather(shape, one)
        all = Cast<to = 6>(width)
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(
            qkv, "", "", k, v, lengths, all)
    }"""
    model = onnx_model(text, axes=np.int64([1]), one=np.int64(1))
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    sizes = zip(_LENGTHS, np.cumsum(_LENGTHS), strict=True)
    runs = [{"qkv": _floats(1, n, 64), "mask": np.ones((1, total), np.int64)} for n, total in sizes]
    return Stream(model, {"keys": "k", "values": "v"}, dict.fromkeys("kv", np.zeros((1, 2, 0, 8), "f")), runs)


def scattered():
    text = """g (float[2, 1, 4] x, int64[2] at, float[2, 50, 4] cache) => (float y, float[2, 50, 4] next) {
        next = TensorScatter(cache, x, at)
        y = ReduceSum<keepdims = 0>(next)
    }"""
    model = onnx_model(text)
    model.opset_import[0].version = 24
    runs = [{"x": _floats(2, 1, 4) * n, "at": np.int64([n, 2 * n % 5])} for n in range(1, 6)]
    return Stream(model, {"next": "cache"}, {"cache": np.zeros((2, 50, 4), "f")}, runs)


def updated_slice():
    writer = Writer()
    x, at, cache = (
        writer.input("x", (1, 4)),
        writer.input("at", (2,), "int32"),
        writer.input("cache", (50, 4)),
    )
    writer.output(writer.op("DYNAMIC_UPDATE_SLICE", cache, x, at, name="next", shape=(50, 4)))
    runs = [{"x": _floats(1, 4) * n, "at": np.int32([17 * n, 0])} for n in range(1, 6)]
    return Stream(writer.to_bytes(), {"next": "cache"}, {"cache": np.zeros((50, 4), "f")}, runs)


STREAMS = {
    make.__name__: make for make in (recurrent, leaky, concatenated, grouped, scattered, updated_slice)
}
