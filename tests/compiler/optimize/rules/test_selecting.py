import numpy as np
import pytest

from nnjit.compiler.ops.blockwise import BlockMatMul
from nnjit.compiler.ops.elementwise import apply
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.matmuls import Attention, MatMul
from nnjit.compiler.ops.movement import narrow, reshape, select, transpose
from nnjit.compiler.ops.reduction import normalize, softmax
from tests.compiler.optimize import support
from tests.compiler.optimize.support import optimized, weights


def last_layer(x, mask):
    x = x + MatMul.of(x, weights(32, 32))
    hidden = normalize(x, [-1], 1e-5, centered=False) * weights(32)
    gate, up = (MatMul.of(hidden, weights(32, 8)) for _ in range(2))
    x = (x + MatMul.of(gate * apply("sigmoid", gate) * up, weights(8, 32))) * mask
    return BlockMatMul.of(x, weights(9, 1, 16, dtype=np.uint8), weights(9, 1), bits=4, may_round=True)


def rows_multiplied(result):
    return {node.output.shape[1] for node in result.nodes if isinstance(node.op, MatMul | BlockMatMul)}


@pytest.mark.parametrize("example", [1, 7])
@pytest.mark.parametrize("mask", [("t", 1), ("n", 1, 32)])
def test_only_the_last_position_is_computed(monkeypatch, example, mask):
    monkeypatch.setitem(support.OPEN_SIZES, "t", example)
    result = optimized(lambda x, m: select(last_layer(x, m), 1, x.shape[1] - 1), ("n", "t", 32), mask)
    assert rows_multiplied(result) == {1}


def test_strided_rows_go_first_too():
    result = optimized(lambda x, m: narrow(last_layer(x, m), 1, 7, 3, -2), (2, 9, 32), (9, 1))
    assert rows_multiplied(result) == {3}


def test_a_slice_stops_at_work_that_mixes_rows_or_that_others_need():
    mixed = optimized(lambda x: select(softmax(MatMul.of(x, weights(4, 4)), 1), 1, 0), (2, 9, 4))
    shared = optimized(lambda x: [select(y := MatMul.of(x, weights(4, 4)), 1, 0), y * y], (2, 9, 4))
    assert rows_multiplied(mixed) == rows_multiplied(shared) == {9}
    assert "needed" in shared.reason("slice_first")


def test_a_classifier_needs_one_query_of_its_last_attention():
    def classifier(x, mask):
        q, k, v = (
            transpose(reshape(MatMul.of(x, weights(8, 8)), (*x.shape[:2], 2, 4)), (0, 2, 1, 3))
            for _ in range(3)
        )
        heads = transpose(Attention.of(q, k, v, mask, scale=0.5), (0, 2, 1, 3))
        return select(x + MatMul.of(reshape(heads, x.shape), weights(8, 8)), 1, 0)

    result = optimized(classifier, ("n", "t", 8), ("n", 1, "t", "t"))
    assert result.only(Attention).output.shape[-2] == 1
    assert [node.output.shape[1] for node in result.nodes if isinstance(node.op, MatMul)].count(1) == 2


@pytest.mark.parametrize(
    ("indices", "rows"), [(np.array(-2), 1), (np.array([8, 0, 8]), 3), (np.zeros(20, int), 9)]
)
def test_a_few_gathered_rows_go_first(indices, rows):
    result = optimized(lambda x, m, i: gather(last_layer(x, m), i, 1), (2, 9, 32), (9, 1), indices)
    assert rows_multiplied(result) == {rows}


def test_only_the_columns_that_are_read_are_computed():
    def scores(x):
        return narrow(apply("sigmoid", MatMul.of(x, weights(4, 50)) + weights(50)), 1, 7, 2, 3)

    assert optimized(scores, ("n", 4)).only(MatMul).inputs[1].shape == (4, 2)
