"""The kernels of a language model's next token, against the reference."""

import numpy as np
import pytest

from nnjit.compiler.graph import constant
from nnjit.compiler.ops.appending import AppendRows
from nnjit.compiler.ops.blockwise import BlockMatMul, GatherBlocks
from nnjit.compiler.ops.elementwise import relu
from nnjit.compiler.ops.matmuls import Attention
from nnjit.compiler.ops.movement import narrow
from nnjit.compiler.ops.reduction import normalize
from nnjit.errors import InputError
from tests.compiler.cpu.test_selection import counted, slow
from tests.compiler.gpu.test_selection import kinds


@pytest.fixture
def matrix(rng):
    def matrix(columns, depth, bits, block, zeros=None, scales="f4"):
        shape = columns, -(-depth // block)
        parts = [
            rng.integers(0, 256, (*shape, block * bits // 8), "u1"),
            rng.random(shape).astype(scales).astype("f4"),
        ]
        return [*map(constant, parts + [rng.uniform(0, 2**bits, shape).astype(zeros)] * bool(zeros))]

    return matrix


@pytest.mark.parametrize(
    ("columns", "depth", "bits", "block", "zeros", "scales"),
    [
        (37, 96, 4, 32, None, "f2"),
        slow(19, 8300, 4, 128, "u1", "f4"),
        slow(70, 101, 8, 32, "f4", "f4"),
        slow(5, 48, 2, 16, "u1", "f2"),
        slow(4300, 32, 4, 16, None, "f4"),
    ],
)
def test_a_few_rows_read_the_codes(check, normal, matrix, columns, depth, bits, block, zeros, scales):
    weights = matrix(columns, depth, bits, block, zeros, scales)
    guarded = check(
        lambda x, y: relu(BlockMatMul.of(x, *weights, bits=bits) + y), normal(2, depth), normal(2, columns)
    )
    assert kinds(guarded) == {"blocks"}


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [(None, 1e-5), ("float16", 2.0**-10)])
def test_many_rows_decode_the_weights_first(check, normal, matrix, precision, tolerance):
    weights, bias = matrix(37, 88, 4, 32, "u1"), constant(normal(37))
    guarded = check(
        lambda x: BlockMatMul.of(x, *weights, bits=4) + bias,
        normal(1, 9, 88),
        dynamic_axes=(0, 1),
        precision=precision,
        tolerance=tolerance,
    )
    guarded.check(normal(2, 4, 88))
    guarded.check(normal(3, 11, 88), tolerance=tolerance)


@pytest.mark.slow
def test_a_gate_shares_the_kernel_of_what_it_gates(check, normal, matrix):
    weights = [matrix(37, 1100, 4, 32, zeros) for zeros in (None, "u1", None)]

    def gated(x):
        gate, up, last = (BlockMatMul.of(x, *each, bits=4) for each in weights)
        return relu(relu(gate) * up) + last

    guarded = check(gated, normal(2, 1100), dynamic_axes=(0,))
    assert sum(step.label.startswith("BlockMatMul") for step in guarded.program.steps) == 2
    guarded.check(normal(9, 1100))


@pytest.mark.slow
@pytest.mark.parametrize(("depth", "centered"), [(4200, False), (37, True)])
def test_a_few_rows_are_normalised_in_the_matmul(check, normal, matrix, depth, centered):
    first, second, gain = matrix(48, depth, 4, 32), matrix(5, 48, 4, 16, "u1"), constant(normal(depth))

    def layers(x):
        y = BlockMatMul.of(normalize(x, [1], 1e-5, centered=centered) * gain, *first, bits=4)
        return BlockMatMul.of(y, *second, bits=4)

    assert kinds(check(layers, normal(2, depth) + 1)) == {"blocks"}
    if centered:
        check(layers, normal(2, depth), dynamic_axes=(0,)).check(normal(9, depth))


@pytest.mark.slow
def test_rows_of_a_table_of_blocks(check, matrix):
    table = matrix(50, 64, 4, 32, "u1")
    check(lambda i: GatherBlocks.of(i, *table, bits=4), np.int64([[3, -1, 49]]))


def test_grouped_heads_see_the_keys_within_their_bounds(check, normal, rng):
    def feed(queries, keys):
        first, end = np.sort(rng.integers(-3, keys + 3, (2, 2, 1, 1, queries, 1)), 0)
        end[0, 0, 0, 0] = first[0, 0, 0, 0]
        return normal(2, 1, 2, queries, 24), *normal(2, 2, 1, 1, keys, 24).astype("f2"), first, end

    guarded = check(
        lambda *x: Attention.of(*x, scale=0.3, is_bounded=True),
        *feed(2, 70),
        dynamic_axes=[(), (3,), (3,), (), ()],
    )
    assert {"decoding", "softmaxes"} <= kinds(guarded)
    for keys in (1, 2500):
        guarded.check(*feed(2, keys))


@pytest.mark.slow
@pytest.mark.parametrize("zero_nan", [False, True])
def test_masks_sinks_and_a_cap(check, normal, rng, zero_nan):
    mask, visible = normal(3, 1, 131), rng.random((1, 131)) < 0.8
    mask[0], mask[1, 0, ::2] = -np.inf, np.finfo("f").min
    inputs = normal(3, 1, 5), normal(3, 131, 5), normal(3, 131, 12), mask, visible

    def attend(*x):
        plain = Attention.of(*x[:-1], scale=0.7, zero_nan=zero_nan)
        return [plain, Attention.of(*x, scale=2.0, zero_nan=zero_nan, softcap=3.0, has_sinks=True)]

    assert kinds(check(attend, *inputs, normal(3, 1, 1))) == {"decoding", "softmaxes"}


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [(None, 1e-5), ("float16", 2.0**-8)])
def test_one_build_serves_few_queries_and_many(check, normal, precision, tolerance):
    def feed(queries, keys):
        return normal(2, queries, 64), *normal(2, 2, keys, 64)

    guarded = check(
        lambda *x: Attention.of(*x, scale=0.1),
        *feed(5, 9),
        dynamic_axes=(1,),
        precision=precision,
        tolerance=tolerance,
    )
    guarded.check(*feed(4, 77))
    guarded.check(*feed(20, 30), tolerance=tolerance)


@pytest.mark.slow
def test_new_rows_go_to_each_sequence_s_start(check, normal):
    def append(past, new, starts, more):
        return AppendRows.of(past, new, starts, length=past.shape[2] + more.size)

    def feed(old, count, more, *starts):
        return (
            normal(2, 3, old, 12),
            normal(2, 3, count, 12),
            np.int64(starts).reshape(2, 1, 1, 1),
            counted(more),
        )

    guarded = check(append, *feed(5, 2, 3, 5, 1), dynamic_axes=[(2,), (2,), (), (0,)], tolerance=0)
    guarded.check(*feed(1, 7, 9, 0, 3), tolerance=0)
    with pytest.raises(InputError, match="out of range"):
        guarded.run(*feed(5, 2, 1, 5, 0))


@pytest.mark.parametrize("is_chained", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_keys_and_values_enter_their_caches_together_unless_one_needs_the_other(check, normal, is_chained):
    def attend(q, past_keys, past_values, k, v, starts):
        keys = AppendRows.of(past_keys, k, starts, length=71)
        values = AppendRows.of(
            past_values, v + narrow(keys, 2, 70, 1) if is_chained else v, starts, length=71
        )
        return [Attention.of(q, keys, values, scale=0.3), keys, values]

    inputs = (normal(2, 3, rows, 8) for rows in (1, 70, 70, 1, 1))
    guarded = check(attend, *inputs, np.int64([70, 12]).reshape(2, 1, 1, 1))
    assert [step.label for step in guarded.program.steps].count("AppendRows") == 1 + is_chained
