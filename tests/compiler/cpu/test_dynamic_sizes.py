"""One build serves every size, with tasks for many threads, whatever its example was."""

import itertools

import numpy as np
import pytest

from nnjit.compiler.graph import constant
from nnjit.compiler.ops.elementwise import apply, cast
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.movement import flip, narrow, transpose
from nnjit.compiler.ops.reduction import normalize, reduce, softmax
from nnjit.compiler.ops.selection import arg_extreme
from nnjit.host import Caches


def test_rows_that_are_shorter_than_a_vector_reduce_side_by_side(check, normal):
    def nests(x):
        return [arg_extreme("maximum", x, 1), softmax(x, 1), reduce("mean", x, [1])]

    guarded = check(nests, normal(3, 50), dynamic_axes=(0, 1), threads=2)
    for rows, columns in [(1, 1), (37, 2), (9001, 3), (16, 7), (5, 8), (21, 15), (21, 16)]:
        guarded.check(normal(rows, columns))


def test_loop_nests_end_in_partial_vectors(check, normal, rng):
    def nests(x, i):
        small = cast(x * 20, np.int8)
        moved = [
            transpose(x, (1, 0)),
            transpose(small, (1, 0)),
            flip(x, 1) > 0,
            gather(x, i, 1),
            gather(x, narrow(i, 0, 0, 2), 0),
        ]
        return [*moved, softmax(x, 1), reduce("maximum", -apply("abs", x), [1]), reduce("sum", x, [0])]

    def inputs(rows, columns):
        return normal(rows, columns), rng.integers(0, min(rows, columns), columns + 2)

    guarded = check(nests, *inputs(2, 3), dynamic_axes=[(0, 1), (0,)])
    for shape in [(1, 1), (17, 15), (16, 64), (70, 83), (3, 40001), (9001, 5)]:
        guarded.check(*inputs(*shape))


def test_few_long_reductions_are_shared_out(check, normal):
    def reductions(x):
        wide = cast(x * 100, np.int64)
        spread = reduce("mean", apply("abs", x - reduce("mean", x, [0, 1])), [0, 1])
        return [
            normalize(x, [0, 1], 1e-3),
            spread,
            reduce("mean", wide, [0, 1]),
            reduce("minimum", x, [0, 1, 2]),
        ]

    guarded = check(reductions, normal(2, 2, 5), dynamic_axes=(0, 1), threads=3)
    for shape in [(1, 1), (7, 9), (300, 211)]:
        guarded.check(normal(*shape, 5) + 1)


def test_small_layers_of_many_sizes_share_a_kernel(check, normal, monkeypatch):
    monkeypatch.setattr("nnjit.compiler.cpu.matmul_lowering._MOST_SPECIALISED", 0)
    widths = [1, 17, 64, 9, 131, 48, 70]
    layers = [(constant(normal(a, b) / a**0.5), constant(normal(b))) for a, b in itertools.pairwise(widths)]

    def perceptron(x):
        for w, bias in layers:
            x = apply("tanh", MatMul.of(x, w) + bias)
        return x

    guarded = check(perceptron, normal(3, 1), dynamic_axes=(0,), threads=2)
    assert len({step.kernel for step in guarded.program.steps[1:]}) == 1
    for rows in (1, 13, 150):
        guarded.check(normal(rows, 1))


def test_long_columns_are_normalised_part_by_part(check, compiler, normal, monkeypatch):
    monkeypatch.setattr(compiler, "caches", Caches(4 << 10, 16 << 10))
    guarded = check(lambda x: normalize(x, [1], 1e-5), normal(2, 301, 331) + 3, dynamic_axes=(1,), threads=2)
    assert len(guarded.program.steps) > 1
    guarded.check(normal(2, 1, 331))


@pytest.mark.parametrize("function", ["sum", "maximum"])
def test_a_large_tensor_reduced_over_an_axis_of_one(check, normal, monkeypatch, function):
    monkeypatch.setattr("nnjit.compiler.cpu.compiler.host_caches", lambda: Caches(1 << 10, 4 << 10))
    check(lambda x: [reduce(function, x, [0]), softmax(x, 0)], normal(1, 5001))
