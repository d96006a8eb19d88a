import numpy as np
import pytest

from nnjit.compiler.ops.elementwise import apply, cast, relu
from nnjit.compiler.ops.matmuls import MatMul, less_zero_point
from nnjit.compiler.optimize.weights import is_stored_narrow
from tests.compiler.optimize.support import conv, fused, weights


def linear(x, width):
    return MatMul.of(x, weights(x.shape[-1], width))


def products(result):
    return sum(node.op.name.startswith(("MatMul", "Conv")) for node in result.nodes)


def test_q_k_and_v_become_one_product_even_if_one_has_no_bias():
    result = fused(lambda x: [linear(x, 4) + weights(4), linear(x, 6), linear(x, 1) + 2], ("n", "t", 8))
    assert result.kinds == {"Fused": 1, "Slice": 3}


def test_dynamically_quantised_siblings_merge():
    def network(x, zero_point, scale):
        def branch():
            w = less_zero_point(weights(8, 4, dtype=np.int8), None)
            total = MatMul.of(less_zero_point(x, zero_point), w)
            return cast(total, np.float32) * (scale * weights(4)) + weights(4)

        return [branch(), branch(), branch()]

    assert products(fused(network, (np.uint8, ("t", 8)), (np.uint8, ()), ())) == 1


def test_narrow_convolutions_merge_with_their_activation():
    def network(x):
        branches = [conv(x, channels, 3) + weights(channels) for channels in (2, 5)]
        return [y * apply("sigmoid", y) for y in branches]

    assert fused(network, (1, 4, 4, 3)).kinds == {"Fused": 1, "Slice": 2}


@pytest.mark.parametrize(
    "build",
    [
        lambda x: [conv(x, 4), conv(x, 4, 3)],
        lambda x: [conv(x, 4, groups=2), conv(x, 4, groups=2)],
        lambda x: [conv(x, 64), conv(x, 64)],
        lambda x: [relu(conv(x, 4)), apply("tanh", conv(x, 4))],
        lambda x: [linear(x, 4) + x, linear(x, 4) + x],
        lambda x: [linear(x, 4) * linear(x, 4)],
        lambda x: [linear(x, 4) + linear(x, 4)],
        lambda x: [linear(x, 4), MatMul.of(x, x)],
    ],
    ids=["windows", "groups", "wide", "activations", "residuals", "gated", "summed", "run-time weights"],
)
def test_unlike_siblings_stay_apart(build):
    assert products(fused(build, (1, 4, 4, 4))) == 2


def test_weights_of_16_bits_merge_with_each_other_and_stay_narrow():
    def network(x):
        narrow = [MatMul.of(x, cast(weights(8, 4, dtype=np.float16), np.float32)) for _ in range(2)]
        return [*narrow, linear(x, 4)]

    kinds = [is_stored_narrow(x.inputs[1]) for x in fused(network, ("t", 8)).nodes if x.op == MatMul()]
    assert sorted(kinds) == [False, True]
