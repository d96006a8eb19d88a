import pytest

from nnjit.compiler.graph import constant
from nnjit.compiler.graph.dims import symbol
from nnjit.compiler.ops.indexing import Gather
from nnjit.compiler.ops.movement import concat, flip, reshape, slice_axis, transpose
from nnjit.compiler.optimize.reshaping import axis_groups
from tests.compiler.optimize.support import optimized

N = symbol("n")


@pytest.mark.parametrize(
    ("before", "after", "groups"),
    [
        ((2, 3, 4), (6, 4), [([0, 1], [0]), ([2], [1])]),
        ((1, 6, 1), (2, 1, 3), [([1], [0, 2])]),
        ((2, 3), (3, 2), [([0, 1], [0, 1])]),
        ((N, 4, 2), (4 * N, 2), [([0, 1], [0]), ([2], [1])]),
        ((0, 3), (3, 0), None),
        ((N, 2), (symbol("m"), 2), None),
    ],
)
def test_axis_groups(before, after, groups):
    assert axis_groups(before, after) == groups


@pytest.mark.parametrize(
    ("build", "left"),
    [
        (lambda x: reshape(reshape(x, [-1]), x.shape), {}),
        (lambda x: reshape(reshape(x, [-1]), [-1, 2]), {"Reshape": 1}),
        (lambda x: transpose(transpose(x, (1, 2, 3, 0)), (3, 0, 1, 2)), {}),
        (lambda x: transpose(transpose(x, (1, 2, 3, 0)), (1, 2, 3, 0)), {"Transpose": 1}),
        (lambda x: transpose(x, (1, 0, 2, 3)), {"Reshape": 1}),
        (lambda x: flip(flip(x, 2), 2), {}),
        (lambda x: slice_axis(slice_axis(x, 2, 7, 0, -2), 2, None, None, -3), {"Slice": 1}),
        (lambda x: concat([x, concat([x, concat([x, x], 3)], 3)], 3), {"Concat": 1}),
        (lambda x: concat([concat([x, x], 2)] * 2, 3), {"Concat": 2}),
        (lambda x: slice_axis(concat([x, -x], 2), 2, 8, None), {"neg": 1}),
        (lambda x: slice_axis(concat([-x, x, -x], 2), 2, 14, 8, -2), {"Slice": 1}),
        (lambda x: slice_axis(concat([x, -x], 2), 2, 7, 9), {"neg": 1, "Concat": 1, "Slice": 1}),
        (lambda x: Gather.of(x, constant([0, 0, 0]), axis=1), {"Broadcast": 1}),
    ],
)
def test_views_merge(build, left):
    assert optimized(build, ("n", 1, 8, 4), tolerance=0).kinds == left


def test_the_concats_of_a_dense_block_extend_each_other():
    def block(x):
        parts = [x, -x]
        for _ in range(4):
            parts.append(slice_axis(concat(parts, 1) * 1.5, 1, None, None, 2))
        return concat(parts, 1)

    concats = [node for node in optimized(block, ("n", 3)).nodes if node.op.name == "Concat"]
    assert [len(node.inputs) for node in concats] == [2] * 5
