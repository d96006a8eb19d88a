import numpy as np
import pytest

from nnjit.compiler.ops.elementwise import cast, relu
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.movement import broadcast, concat
from nnjit.compiler.ops.windows import Window, conv_transpose
from nnjit.compiler.optimize.weights import is_stored_narrow
from tests.compiler.optimize.support import conv, dequantize, optimized, weights

IMAGE = ("n", 4, 4, 4)


def batch_norm(x):
    channels = x.shape[-1]
    return (x - weights(channels)) / (weights(channels) + 5) * weights(channels) + weights(channels)


@pytest.mark.parametrize(
    "core",
    [
        lambda x: conv(x, 6, 3),
        lambda x: conv(x, 8, 3, groups=4) + weights(8),
        lambda x: MatMul.of(x, weights(4, 5)),
        lambda x: conv_transpose(x, weights(3, 3, 2, 6), Window.of([3, 3], [2, 2], pads=[(1, 0)] * 2), 2),
    ],
    ids=["conv", "grouped with a bias", "product", "transposed"],
)
def test_batch_norm_leaves_one_bias(core):
    kinds = optimized(lambda x: batch_norm(core(x)), IMAGE).kinds
    assert (kinds["add"], kinds["mul"], kinds["sub"], kinds["div"]) == (kinds["Conv"] or 1, 0, 0, 0)


@pytest.mark.parametrize(
    "scale", [lambda: weights(4, 1), lambda: weights(4, 1, 4), lambda: np.array([1, np.inf, 2, 3])]
)
def test_a_scale_that_is_not_one_finite_factor_per_channel_stays(scale):
    assert optimized(lambda x: conv(x, 4) * scale(), IMAGE).kinds == {"Conv": 1, "mul": 1}


def test_a_scale_that_could_overflow_the_weights_stays():
    result = optimized(lambda x: MatMul.of(x, weights(4, 3) * 99) * 1e38, np.full((2, 4), 1e-9, np.float32))
    assert result.kinds == {"MatMul": 1, "mul": 1}


def test_a_scale_that_widens_one_channel_stays():
    assert optimized(lambda x: conv(x, 1) * weights(4), IMAGE).kinds == {"Conv": 1, "mul": 1}


def test_a_result_that_is_needed_unscaled_is_computed_once():
    assert optimized(lambda x: [y := conv(x, 4), y * weights(4)], IMAGE).kinds == {"Conv": 1, "mul": 1}


@pytest.mark.parametrize(
    "narrow",
    [
        lambda: dequantize(weights(4, 3, dtype=np.int8), 0.1),
        lambda: cast(weights(4, 3, dtype=np.float16), np.float32),
    ],
)
def test_narrow_weights_stay_in_sight(narrow):
    result = optimized(lambda x: [MatMul.of(x, narrow()) * weights(3) for _ in range(2)], (2, 4))
    matrices = [node.inputs[1] for node in result.nodes if isinstance(node.op, MatMul)]
    assert matrices and all(map(is_stored_narrow, matrices))


@pytest.mark.parametrize(("kernel", "convolutions"), [(1, 2), (3, 1)])
def test_a_repeated_context_is_convolved_once_if_no_padding_meets_it(kernel, convolutions):
    def network(x, context):
        return relu(conv(concat([x, broadcast(context, (*x.shape[:-1], 2)), -x], 3), 5, kernel))

    assert optimized(network, IMAGE, ("n", 1, 1, 2)).kinds["Conv"] == convolutions


@pytest.mark.parametrize(("middle", "layers"), [(24, 1), (2, 2)])
def test_linear_maps_merge_unless_they_are_a_factorisation(middle, layers):
    def dense(x):
        return MatMul.of(MatMul.of(x, weights(8, middle)) + weights(middle), weights(middle, 9)) + weights(9)

    assert optimized(dense, ("n", 8)).kinds == {"MatMul": layers, "add": layers}
    assert optimized(lambda x: conv(conv(x, middle, 3) + 0.5, 9), ("n", 5, "w", 8)).kinds["Conv"] == layers
