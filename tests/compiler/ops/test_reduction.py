import numpy as np
import pytest

from nnjit.compiler.graph import constant
from nnjit.compiler.ops.reduction import normalize, reduce, softmax

FUNCTIONS = {"sum": np.sum, "mean": np.mean, "product": np.prod, "maximum": np.max, "minimum": np.min}


def check(value, expected):
    node = value.producer
    for result in (value, node.op.decompose(*node.inputs)):
        np.testing.assert_allclose(result.array, expected, atol=1e-9, strict=True)


@pytest.mark.parametrize("axes", [(0,), (-1, 0), (0, 1, 2)])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_reductions(rng, function, axes):
    x = rng.standard_normal((2, 3, 4))
    check(reduce(function, constant(x), axes), FUNCTIONS[function](x, axes, keepdims=True))
    assert reduce(function, constant(x), axes, keep=False).shape == x.sum(axes).shape


@pytest.mark.parametrize(("function", "identity"), [("sum", 0.0), ("product", 1.0), ("maximum", -np.inf)])
def test_an_empty_reduction_gives_the_identity(function, identity):
    check(reduce(function, constant(np.ones((0, 1))), [0]), [[identity]])


def test_softmax_does_not_overflow(rng):
    x = rng.standard_normal((3, 4))
    expected = np.exp(x) / np.exp(x).sum(0)
    check(softmax(constant(x + 1000), 0), expected)
    check(softmax(constant(x + 1000), 0, log=True), np.log(expected))


def test_normalisation(rng):
    x = rng.standard_normal((3, 4))
    check(normalize(constant(x + 1e4), [0], 0.1), (x - x.mean(0)) / np.sqrt(x.var(0) + 0.1))
    check(normalize(constant(x), [0], 0.1, centered=False), x / np.sqrt((x * x).mean(0) + 0.1))


def test_float16_sums_in_float32():
    check(reduce("mean", constant(np.full(9, 60000, np.float16)), [0]), np.float16([60000]))
