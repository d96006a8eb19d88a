import numpy as np
import pytest

from nnjit.compiler.graph import constant
from nnjit.compiler.ops.elementwise import Map, apply, clip, relu
from nnjit.compiler.ops.fused import Fused
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.movement import broadcast, concat, reshape, transpose
from nnjit.compiler.ops.reduction import normalize, reduce, softmax
from nnjit.compiler.ops.windows import Window, conv_transpose
from tests.compiler.optimize.support import conv, fused, pool, weights

IMAGE = ("n", 4, 4, 20)


def silu(x):
    return x * apply("sigmoid", x)


def kernels(result):
    return [node for node in result.nodes if not node.op.moves_data]


@pytest.mark.parametrize(
    "build",
    [
        lambda x: relu(conv(x, 20) + weights(20) + x),
        lambda x: silu(conv(x, 3) + weights(3)),
        lambda x: (y := conv(x, 3)) * clip(y + 3, 0, 6) / 6,
        lambda x: pool(x, "sum") / 4,
        lambda x: silu(reshape(conv(x, 6), (-1, 2, 3)) + weights(3)),
        lambda x: (y := reshape(conv(x, 6), (-1, 6))) * 0.5 * (1 + apply("tanh", y + y * y * y)),
        lambda x: relu(transpose(MatMul.of(x, weights(20, 5)), (0, 3, 1, 2)) + weights(5, 1, 1)),
        lambda x: reshape(MatMul.of(reshape(x, (-1, 20)), weights(20, 20)), x.shape) + x,
        lambda x: silu(conv_transpose(x, weights(4, 4, 20, 3), Window.of([4, 4], [2, 2], pads=[(1, 1)] * 2))),
    ],
    ids=[
        "residual",
        "silu",
        "hard swish",
        "pool",
        "reshape",
        "flat gelu",
        "transpose",
        "flat residual",
        "transposed conv",
    ],
)
def test_one_kernel_with_an_epilogue(build):
    assert [type(node.op) for node in kernels(fused(build, IMAGE))] == [Fused]


def test_the_later_of_two_cores_adds_both():
    first, second = fused(lambda x: relu((conv(x, 20) + 1) + (conv(x, 20, 3) + 2)), IMAGE).nodes
    assert (first.op.name, second.op.name) == ("Conv+add", "Conv+add+max")


def test_an_epilogue_ends_at_a_value_that_is_needed_elsewhere():
    result = fused(lambda x: [y := conv(x, 3) + 1, relu(y)], IMAGE)
    assert [node.op.name for node in result.nodes] == ["Conv+add", "max"]


def test_an_epilogue_never_reads_what_depends_on_its_own_core():
    result = fused(lambda x: (y := relu(conv(x, 3))) * conv(y, 3, 3) + y, IMAGE)
    assert [node.op.name for node in result.nodes] == ["Conv+max", "Conv+mul+add"]


def test_an_epilogue_does_not_widen_its_core():
    assert fused(lambda x: conv(x, 1) * x, IMAGE).kinds == {"Conv": 1, "mul": 1}


def test_an_activation_after_a_concat_joins_each_part():
    result = fused(lambda x: relu(concat([conv(x, 2), conv(x, 3, 3)], 3) + weights(5)), IMAGE)
    assert result.kinds == {"Fused": 2, "Concat": 1}


@pytest.mark.parametrize(
    "build",
    [
        lambda x, y: silu(silu(x + y)) * 2,
        lambda x, y: normalize(x + y, [1], 1e-5) * weights(6) + weights(6),
        lambda x, y: softmax(x * 2 + y, 0),
        lambda x, y: apply("sqrt", reduce("sum", apply("exp", x) * y, [1]) + 99),
        lambda x, y: x / apply("max", apply("sqrt", reduce("sum", x * x, [1])), 1e-9),
        lambda x, y: softmax(normalize(x, [1], 1e-5), 1),
        lambda x, y: x * constant(2, np.float32) + np.ones((1, 1, 1)),
    ],
    ids=[
        "diamonds",
        "layer norm",
        "softmax",
        "reduction",
        "unit length",
        "equal axes",
        "rank from a literal",
    ],
)
def test_one_map(build):
    assert [type(node.op) for node in kernels(fused(build, ("t", 6), ("t", 6)))] == [Map]


@pytest.mark.parametrize(
    "build",
    [
        lambda x, row: softmax(softmax(x, 0), 1),
        lambda x, row: x + reduce("sum", row, [1]),
        lambda x, row: reduce("sum", x, [0]) * row,
        lambda x, row: x * apply("exp", row),
        lambda x, row: normalize(apply("erf", x), [1], 1e-5),
        lambda x, row: [relu(y := apply("exp", x)) + 1, y],
    ],
    ids=["other axes", "other shape", "reduced operand", "broadcast work", "work for each pass", "shared"],
)
def test_two_maps(build):
    assert len(kernels(fused(build, ("t", 6), (1, 6)))) == 2


def test_single_numbers_become_literals():
    (node,) = fused(lambda x: clip(x * np.full(6, 3), 0, 6), (6,)).nodes
    assert (repr(node.op.term), len(node.inputs)) == ("min(max(mul(x0, 3.0), 0.0), 6.0)", 1)


def test_a_kernel_has_few_inputs():
    result = fused(lambda *xs: sum(xs[1:], xs[0]), *[(3,)] * 40)
    assert len(result.nodes) <= 6 and all(len(node.inputs) <= 10 for node in result.nodes)


def test_an_addition_reads_a_repeated_row_in_place():
    def network(x, y):
        return y + reshape(broadcast(reshape(x, (3, 1, 4)), (3, 2, 4)), (6, 4))

    assert "Broadcast" not in fused(network, (3, 4), (6, 4)).kinds


def test_float16_layers_pass_on_float32():
    def network(x):
        for _ in range(3):
            x = relu(conv(x, 4, w=weights(1, 1, 4, 4, dtype=np.float16)))
        return x

    assert fused(network, (np.float16, (1, 2, 2, 4))).kinds == {"cast": 1, "Fused": 3}
