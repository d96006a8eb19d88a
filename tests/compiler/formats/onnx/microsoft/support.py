"""One-node models of ONNX Runtime's own operators, with ONNX Runtime as their judge."""

from typing import NamedTuple

import numpy as np
import onnx
import pytest

from tests.onnx_writer import peer, run, single

_rng = np.random.default_rng(0)


def f(*shape):
    return _rng.standard_normal(shape).astype(np.float32)


def f16(*shape):
    return f(*shape).astype(np.float16)


def u8(*shape):
    return _rng.integers(0, 256, shape, np.uint8)


def i8(*shape):
    """Seven bits, with which ONNX Runtime's products cannot saturate."""
    return _rng.integers(-64, 64, shape, np.int8)


def scales(*shape):
    return _rng.uniform(0.01, 0.03, shape).astype(np.float32)


def i32(values):
    return np.array(values, np.int32)


def i64(values):
    return np.array(values, np.int64)


def f32(values):
    return np.array(values, np.float32)


class Way(NamedTuple):
    """How nnjit runs a case. With `is_open`, every input is fed, and the model fixes none of its sizes."""

    backends: list[str]
    is_open: bool = False


class Case:
    """One node. `defined` picks from its outputs the parts that the operator defines.

    `like` is another node to judge it by, for what ONNX Runtime has no CPU kernel for.
    """

    def __init__(
        self, op, *inputs, outputs=1, fed=(0,), defined=list, like=None, tolerance=1e-5, **attributes
    ):
        self.op, self.inputs, self.outputs, self.attributes = op, inputs, outputs, attributes
        self.fed, self.defined, self.like, self.tolerance = fed, defined, like, tolerance

    def model(self, is_open=False):
        fed = (
            [i for i, x in enumerate(self.inputs) if np.asarray(x).dtype.kind != "V"] if is_open else self.fed
        )
        model, feed = single(
            f"com.microsoft.{self.op}", self.inputs, self.outputs, fed=fed, **self.attributes
        )
        proto = onnx.load_from_string(model)
        for info in proto.graph.input if is_open else ():
            for size in info.type.tensor_type.shape.dim:
                size.Clear()
        if self.op.endswith("MultiHeadAttention") and self.outputs == 4:  # The peer cannot infer this type.
            proto.graph.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        return proto.SerializeToString(), feed

    def expected(self):
        if self.like:
            return self.like.expected()
        model, feed = self.model()
        return self.defined(peer(model).run(None, feed))

    def check(self, way, expected=None):
        """Floats agree to rounding, 8-bit integers within a step, and other integers exactly."""
        results = self.defined(run(*self.model(way.is_open), backends=way.backends))
        for actual, wanted in zip(results, expected or self.expected(), strict=True):
            assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
            if wanted.dtype.kind == "f":
                relative = max(1e-4, 4 * np.finfo(wanted.dtype).eps)
                np.testing.assert_allclose(actual, wanted, relative, self.tolerance)
            else:
                assert np.abs(actual.astype(object) - wanted).max(initial=0) <= (wanted.itemsize == 1)


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=[case.op for case in cases])
