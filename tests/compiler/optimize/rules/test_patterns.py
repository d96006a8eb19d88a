import math

import pytest

from nnjit.compiler.ops.elementwise import apply
from nnjit.compiler.ops.movement import concat, split
from nnjit.compiler.ops.reduction import Normalize, reduce
from tests.compiler.optimize.support import optimized, weights

ROOT_2 = math.sqrt(2)


def mean(x, axis=-1):
    return reduce("mean", x, [axis])


def sqrt(x):
    return apply("sqrt", x)


def erf(x):
    return apply("erf", x)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("centered", [True, False])
@pytest.mark.parametrize(
    "divide",
    [lambda x, v: x / sqrt(v), lambda x, v: (1 / sqrt(v)) * x, lambda x, v: x * apply("pow", v, -0.5)],
)
def test_normalisations(divide, centered, axis):
    def network(x):
        def deviation():
            return x - mean(x, axis) if centered else x

        return divide(deviation(), 1e-3 + mean(apply("pow", deviation(), 2), axis))

    (node,) = optimized(network, ("t", 6)).nodes
    assert node.op == Normalize((axis,), pytest.approx(1e-3), centered)


@pytest.mark.parametrize(
    "build",
    [
        lambda x, y: (d := x - mean(x)) / (sqrt(mean(d * d)) + 0.1),
        lambda x, y: (d := x - mean(x)) / sqrt(mean(d * d, 0) + 0.1),
        lambda x, y: (d := x - mean(y)) / sqrt(mean(d * d) + 0.1),
        lambda x, y: (x - mean(x)) / sqrt(mean(x * x) + 0.1),
        lambda x, y: (d := x - mean(x)) / sqrt(reduce("sum", d * d, [1]) + 0.1),
        lambda x, y: (d := x - mean(x)) / sqrt(mean(d * d) + apply("abs", weights(6, 1))),
    ],
    ids=["epsilon outside", "other axes", "another's mean", "raw variance", "sum", "epsilon per row"],
)
def test_look_alikes_are_no_layer_norm(build):
    assert not any(getattr(node.op, "centered", False) for node in optimized(build, (6, 6), (6, 6)).nodes)


@pytest.mark.parametrize(
    "build",
    [
        lambda x: x * (erf(x / ROOT_2) + 1) * 0.5,
        lambda x: (0.5 * x) * (1 + erf(x * (1 / ROOT_2))),
        lambda x: ((erf(x / ROOT_2) + 1) * 0.5) * x,
        lambda x: x * (erf(x / ROOT_2) + 1) / 2,
    ],
)
def test_gelu(build):
    assert optimized(build, (20,)).kinds == {"gelu": 1}


@pytest.mark.parametrize(
    "build",
    [
        lambda x, y: x * (erf(x / 1.41) + 1) * 0.5,
        lambda x, y: x * (erf(x / ROOT_2) + 1.1) * 0.5,
        lambda x, y: x * (erf(x / ROOT_2) + 1) * 0.6,
        lambda x, y: x * (erf(y / ROOT_2) + 1) * 0.5,
        lambda x, y: x * (erf(x / -ROOT_2) + 1) * 0.5,
    ],
)
def test_look_alikes_are_no_gelu(build):
    assert "gelu" not in optimized(build, (20,), (20,)).kinds


ROTATIONS = {
    "rotary": (lambda x, first, second: concat([-second, first], -1), True),
    "the other way": (lambda x, first, second: concat([second, -first], -1), False),
    "not swapped": (lambda x, first, second: concat([-first, second], -1), False),
    "of another tensor": (lambda x, first, second: concat([-second, first * 2], -1), False),
}


@pytest.mark.parametrize(("swap", "is_rotary"), ROTATIONS.values(), ids=ROTATIONS)
def test_a_rotary_embedding_is_one_loop(swap, is_rotary):
    def network(x, cos, sin):
        return sin * swap(x, *split(x, -1, [4, 4])) + x * cos

    result = optimized(network, ("n", 3, "t", 8), ("t", 8), ("n", 1, "t", 8))
    assert ("Concat" not in result.kinds) == is_rotary
