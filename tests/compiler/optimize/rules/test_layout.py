import numpy as np
import pytest

from nnjit.compiler.graph import constant
from nnjit.compiler.ops.elementwise import apply, relu
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.movement import (
    Concat,
    Transpose,
    broadcast,
    concat,
    move_axis,
    narrow,
    pad,
    reshape,
    slice_axis,
    squeeze,
    transpose,
    unsqueeze,
)
from nnjit.compiler.ops.quantization import Dequantize, Quantize
from nnjit.compiler.ops.reduction import normalize, reduce, softmax
from nnjit.compiler.ops.resize import Sampling, resize
from tests.compiler.optimize.support import conv_first, fused, optimized, weights


def requantized(x):
    grid = constant(np.linspace(0.1, 0.4, 8).reshape(8, 1, 1), np.float32), constant(0, np.int8)
    return Dequantize.of(Quantize.of(x, *grid), *grid)


def doubled(x, mode):
    return resize(x, {2: 2 * x.shape[2], 3: 2 * x.shape[3]}, Sampling(mode))


BETWEEN = {
    "per channel": lambda x: relu(x) * weights(8, 1, 1),
    "residual": lambda x: x + conv_first(x, 8),
    "concat": lambda x: concat([x, conv_first(x, 3), conv_first(x, 1)], 1),
    "concat rows": lambda x: concat([x, x], 2),
    "slice": lambda x: slice_axis(narrow(x, 1, 2, 4), 3, None, None, -2),
    "pad": lambda x: pad(x, [(0, 0), (1, 0), (0, 2), (3, 1)], fill=2),
    "reflect": lambda x: pad(x, [(0, 0), (0, 0), (1, 1), (2, 0)], "reflect"),
    "gather": lambda x: gather(x, constant([3, -1, 0]), 1),
    "softmax": lambda x: softmax(x, 1),
    "instance norm": lambda x: normalize(x, [2, 3], 1e-5),
    "excite": lambda x: x * apply("sigmoid", conv_first(reduce("mean", x, [2, 3]), 8)),
    "context": lambda x: concat([broadcast(reduce("maximum", x, [2, 3]), x.shape), x], 1),
    "spatial gate": lambda x: x * apply("sigmoid", conv_first(x, 1)),
    "quantize": requantized,
    "nearest": lambda x: doubled(x, "nearest"),
    "bilinear": lambda x: doubled(x, "linear"),
    "channel mixer": lambda x: move_axis(
        MatMul.of(normalize(move_axis(x, 1, -1), [3], 1e-6), weights(8, 8)), -1, 1
    ),
    "flat": lambda x: reshape(softmax(reshape(x, (*x.shape[:2], -1)), 2), x.shape),
}


@pytest.mark.parametrize("shape", [(1, 3, 4, 5), ("n", 3, "h", "w")], ids=["static", "open"])
@pytest.mark.parametrize("between", BETWEEN.values(), ids=BETWEEN)
def test_only_the_ends_keep_a_transpose(between, shape):
    result = optimized(lambda x: conv_first(between(conv_first(x, 8, 3)), 4), shape)
    large = [n for n in result.nodes if isinstance(n.op, Transpose)]
    assert [n.op.order for n in large] == [(0, 2, 3, 1), (0, 3, 1, 2)]


@pytest.mark.parametrize("shape", [(1, 3, 4, 5), ("n", 3, "h", "w")], ids=["static", "open"])
def test_a_channel_shuffle_moves_only_channels(shape):
    def network(x):
        y = conv_first(x, 6)
        shuffled = transpose(reshape(y, (y.shape[0], 2, 3, *y.shape[2:])), (0, 2, 1, 3, 4))
        return conv_first(reshape(shuffled, y.shape), 4)

    orders = [n.op.order for n in optimized(network, shape).nodes if isinstance(n.op, Transpose)]
    assert orders == [(0, 2, 3, 1), (0, 1, 2, 4, 3), (0, 3, 1, 2)]


def test_a_one_dimensional_net_may_add_and_drop_an_axis():
    def network(x):
        y = relu(squeeze(conv_first(unsqueeze(conv_first(x, 4, 3), 2), 6), 2))
        return conv_first(y, 2, 3)

    assert optimized(network, ("n", 3, "t")).kinds["Transpose"] == 2


def test_a_detection_head_ends_without_a_transpose():
    def network(x):
        levels = [concat([conv_first(x, 20), conv_first(x, 1, 3)], 1) for _ in range(2)]
        return transpose(concat([reshape(level, (1, 21, -1)) for level in levels], 2), (0, 2, 1))

    assert optimized(network, (1, 3, 4, 5)).kinds["Transpose"] == 1


def test_a_classifier_takes_the_flattening_into_its_weights():
    def network(x):
        return MatMul.of(reshape(conv_first(x, 4), (x.shape[0], 24)), weights(24, 3))

    assert optimized(network, ("n", 3, 2, 3)).kinds["Transpose"] == 1


def test_a_growing_cache_keeps_its_layout():
    result = fused(
        lambda past, new: concat([past, transpose(new, (0, 2, 1, 3))], 2), (1, 2, "t", 4), (1, 3, 2, 4)
    )
    assert isinstance(result.graph.outputs[0].op, Concat)


def test_preprocessing_writes_channels_last():
    def network(x):
        return conv_first(concat([slice_axis(x, 2, start, None, 2) for start in (0, 1)], 1) * 0.5, 4)

    (core,) = [node for node in fused(network, (1, 3, 4, 5)).nodes if node.op.name.startswith("Conv")]
    assert not isinstance(core.inputs[0].op, Transpose)


@pytest.mark.parametrize("groups", [1, 2, 8])
def test_an_exported_group_norm_stays_channels_last(groups):
    def network(x):
        x = conv_first(x, 8)
        flat = normalize(reshape(x, (x.shape[0], groups, -1)), [2], 1e-5) * weights(groups, 1) + 0.0
        return conv_first(reshape(flat, x.shape) * weights(8, 1, 1), 3, 3)

    assert optimized(network, ("n", 3, "h", 5)).kinds["Transpose"] == 2
