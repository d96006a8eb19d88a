import numpy as np
import pytest

from nnjit.compiler.graph import constant
from nnjit.compiler.ops.blockwise import BlockMatMul, GatherBlocks
from nnjit.compiler.ops.elementwise import apply
from nnjit.compiler.ops.movement import concat, transpose
from nnjit.errors import InputError
from tests.compilers import on_the_best_target


@pytest.fixture
def matrix(rng):
    def matrix(columns, depth, bits=4, block=32, scales="f4", zeros=None):
        shape = columns, -(-depth // block)
        factors = rng.standard_normal(shape, "f") / 2**bits
        factors = (factors.view("u4") & 0xFFFF0000).view("f") if scales == "bf" else factors.astype(scales)
        parts = [rng.integers(0, 256, (*shape, block * bits // 8), np.uint8), factors.astype("f")]
        return [*map(constant, parts + ([rng.uniform(0, 2**bits, shape).astype(zeros)] if zeros else []))]

    return matrix


@pytest.fixture
def steps(rng):
    """Makes rows that rounding does not change: each run is whole steps of its own size, up to 127."""

    def steps(*shape, run=32):
        counts = rng.integers(-127, 128, shape)
        counts[..., ::run] = rng.choice([-127, 127], counts[..., ::run].shape)
        sizes = rng.uniform(0.001, 0.02, counts[..., ::run].shape).repeat(run, -1)[..., : shape[-1]]
        return (counts * sizes).astype("f")

    return steps


def product(x, weights, bits=4, may_round=True):
    return BlockMatMul.of(x, *weights, bits=bits, may_round=may_round)


def labels(guarded):
    return [step.label for step in guarded.program.steps]


@pytest.mark.parametrize(
    ("columns", "depth", "bits", "block", "scales", "zeros"),
    [
        (83, 96, 4, 32, "bf", None),
        (5, 150, 4, 128, "f2", "u1"),
        (33, 70, 8, 64, "f4", "u1"),
        (32, 48, 2, 16, "f4", "f4"),
    ],
)
def test_one_program_serves_any_rows(check, matrix, steps, columns, depth, bits, block, scales, zeros):
    weights, run = matrix(columns, depth, bits, block, scales, zeros), min(block, 32)
    x = steps(3, depth, run=run)
    guarded = check(lambda x: product(x, weights, bits), x, dynamic_axes=(0,), threads=2)
    for rows in (1, 2, 64, 135):
        guarded.check(steps(rows, depth, run=run))
    assert labels(guarded) == ["round to int8", "int8 BlockMatMul"]


@pytest.mark.parametrize(
    ("columns", "depth", "bits", "block", "zeros"),
    [(83, 600, 4, 32, "u1"), (5, 700, 8, 512, None), (40, 290, 2, 16, "f4")],
)
def test_floats_in_short_and_tall_bands(check, matrix, normal, columns, depth, bits, block, zeros):
    gate, up = (matrix(columns, depth, bits, block, zeros=zeros) for _ in range(2))

    def gated(x):
        return apply("sigmoid", product(x, gate, bits, False)) * product(x, up, bits, False)

    guarded = check(gated, normal(3, depth), dynamic_axes=(0,), threads=2)
    for rows in (1, 8, 77, 135):
        guarded.check(normal(rows, depth))


@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_sums_are_exact(check, bits):
    codes = np.uint8([0, 255]).repeat(4 * bits).reshape(2, 1, -1)
    weights, x = [constant(codes), constant(np.ones((2, 1), "f"))], np.float32([[127] * 32, [-127] * 32])
    check(lambda x: product(x, weights, bits), x, tolerance=0)


def test_rounding_is_to_the_nearest_step_and_special_values_stay_in_their_rows(check, matrix, steps, rng):
    weights, x = matrix(9, 64), steps(6, 64)
    guarded = check(lambda x: product(x, weights), x)
    (wanted,) = guarded.run(x)
    errors = rng.uniform(-0.49, 0.49, x.shape) * np.abs(x[:, ::32]).repeat(32, 1) / 127
    x = np.where(np.abs(x) < np.abs(x[:, ::32]).repeat(32, 1) * 0.999, x + errors, x).astype("f")
    x[1, 40], x[2, 3], x[3] = np.nan, -np.inf, 0
    wanted[1:3], wanted[3] = np.nan, 0
    np.testing.assert_array_equal(guarded.run(x)[0], wanted)


def test_a_gated_pair_and_its_residual_are_one_step(check, matrix, steps, normal):
    gate, up, bias = matrix(300, 128), matrix(300, 128), constant(normal(300))

    def layer(x, residual):
        opening = product(x, gate) + bias
        return opening * apply("sigmoid", opening) * product(x, up) + residual

    guarded = check(layer, steps(2, 3, 128), normal(2, 3, 300), dynamic_axes=(1,), threads=2)
    guarded.check(steps(2, 35, 128), normal(2, 35, 300))
    assert len(labels(guarded)) == 2 and "gated" in labels(guarded)[1]


@on_the_best_target
def test_products_share_their_rounding_and_their_code(check, matrix, steps):
    layers = [matrix(40, 64) for _ in range(3)]
    guarded = check(lambda x: [product(x, weights) for weights in layers], steps(2, 64))
    assert len(guarded.program.steps) == 4 and len({step.kernel for step in guarded.program.steps}) == 2


@on_the_best_target
@pytest.mark.parametrize("may_round", [False, True])
def test_operands_and_results_may_lie_anywhere(check, matrix, steps, normal, may_round):
    weights = matrix(40, 64)

    def layer(x, positions):
        return concat(
            [product(transpose(x, (1, 0, 2)), weights, 4, may_round) + positions, product(x, weights)], 1
        )

    check(layer, steps(3, 3, 64), normal(3, 40))
    check(lambda x: product(x, weights, 4, may_round), steps(64))


@pytest.mark.parametrize(("bits", "block", "zeros"), [(4, 32, None), (8, 64, "u1"), (2, 16, "u1")])
def test_tied_embeddings_are_stored_once(check, matrix, steps, bits, block, zeros):
    weights, x = matrix(70, 128, bits, block, "bf", zeros), steps(1, 128, run=min(block, 32))

    def model(tokens, x):
        return [GatherBlocks.of(tokens, *weights, bits=bits), product(x, weights, bits)]

    guarded = check(model, np.int64([[0, 69, 33], [-1, 7, 7]]), x)
    assert len({blob.ctypes.data for blob in guarded.program.weights}) == 1
    with pytest.raises(InputError, match="index 70"):
        guarded.run(np.int64([[0, 70, 0], [0, 0, 0]]), x)


@pytest.mark.parametrize(("bits", "block", "zeros"), [(4, 32, None), (8, 64, "u1"), (2, 32, "f4")])
def test_rows_stay_float_unless_they_may_be_rounded(check, matrix, normal, bits, block, zeros):
    weights = matrix(37, 70, bits, block, zeros=zeros)
    guarded = check(lambda x: product(x, weights, bits, may_round=False), normal(1, 70), dynamic_axes=(0,))
    x = normal(71, 70)
    x[5, 69] = np.nan
    guarded.check(x)


@on_the_best_target
def test_huge_scales_do_not_overflow(check, matrix, steps):
    codes, scales = matrix(9, 32)
    check(lambda x: product(x, [codes, scales * 1e34]), steps(2, 32))
