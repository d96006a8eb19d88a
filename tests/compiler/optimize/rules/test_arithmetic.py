import ml_dtypes
import numpy as np
import pytest

from nnjit.compiler.graph import constant
from nnjit.compiler.ops.elementwise import apply, cast, where
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.movement import broadcast, reshape
from nnjit.compiler.ops.reduction import reduce
from tests.compiler.optimize.support import optimized, weights

SPECIALS = np.array([np.nan, np.inf, -np.inf, 0, 1, -2.5], np.float32)


@pytest.mark.parametrize(
    "neutral",
    [
        lambda x: x + -0.0,
        lambda x: 1 * x,
        lambda x: (x - np.zeros(6)) / 1,
        lambda x: apply("pow", x, 1),
        lambda x: apply("min", apply("max", x, -np.inf), np.inf),
        lambda x: where(constant(True), x, -x),
    ],
)
def test_neutral_operations_vanish(neutral):
    assert not optimized(neutral, SPECIALS).nodes


@pytest.mark.parametrize(
    "kept",
    [lambda x: x + 0, lambda x: x - -0.0, lambda x: x * 0, lambda x: x - x, lambda x: 0 - x, lambda x: 1 / x],
)
def test_what_only_looks_neutral_stays(kept):
    assert len(optimized(kept, SPECIALS).nodes) == 1


def test_a_bias_of_zeros_vanishes():
    assert optimized(lambda x: MatMul.of(x, weights(3, 4)) + np.zeros(4), (2, 3)).kinds == {"MatMul": 1}


@pytest.mark.parametrize("shape", [(1, 1, 1), (4, 1), (4, 3)])
def test_a_neutral_operand_still_broadcasts(shape):
    assert set(optimized(lambda x: x * np.ones(shape), (3,)).kinds) <= {"Broadcast", "Reshape"}


def test_duplicates_merge_across_equal_small_constants():
    assert optimized(lambda x: apply("exp", x + 2) * apply("exp", 2 + x), (3,)).kinds == {
        "add": 1,
        "exp": 1,
        "mul": 1,
    }


def test_zeros_of_either_sign_are_not_duplicates():
    assert len(optimized(lambda x: [x / 0.0, x / -0.0], (3,)).nodes) == 2


@pytest.mark.parametrize(
    ("source", "middle", "merges"),
    [
        (np.uint8, np.int32, True),
        (np.float16, np.float32, True),
        (np.int16, np.float32, True),
        (bool, np.int8, True),
        (np.float32, np.float16, False),
        (np.float32, np.int32, False),
        (np.int32, np.float32, False),
        (np.int64, np.float64, False),
        (np.int8, np.uint32, False),
        (np.int32, bool, False),
        (np.int8, ml_dtypes.float8_e5m2, False),
        (np.float16, ml_dtypes.bfloat16, False),
    ],
)
def test_casts_merge_only_through_a_type_that_holds_every_value(source, middle, merges):
    target = np.float32 if middle is np.float64 else np.float64
    result = optimized(lambda x: cast(cast(x, middle), target), (source, (50,)), tolerance=0)
    assert result.kinds["cast"] == (1 if merges else 2)


@pytest.mark.parametrize("exponent", [2, 3, 4, 0.5, -0.5, -1])
def test_small_powers_need_no_pow(exponent):
    assert "pow" not in optimized(lambda x: apply("pow", x, exponent), (9,)).kinds


@pytest.mark.parametrize("exponent", [2, 3, 4, 0.5, -0.5, -1])
def test_small_powers_keep_their_special_cases(exponent):
    x = np.append(SPECIALS, np.float32(-0.0))
    optimized(lambda x: [power := apply("pow", x, exponent), 1 / power], x)


def test_a_norm_with_a_power_for_its_root_is_recognized():
    def norm(x):
        return x * apply("pow", reduce("mean", apply("pow", x, 2), [1]) + 1e-6, -0.5)

    assert optimized(norm, (3, 9)).kinds == {"Normalize": 1}


def test_a_negative_integer_power_keeps_its_rules():
    assert optimized(lambda x: apply("pow", x, -1), (np.int32, (9,))).kinds == {"pow": 1}


def test_division_by_a_constant_becomes_a_product():
    assert optimized(lambda x: x / 3, (9,)).kinds == {"mul": 1}


@pytest.mark.parametrize(
    "use",
    [
        lambda q: apply("floor", q),
        lambda q: cast(reshape(q + 0.5, (2, -1)) - 0.5, np.int32),
        lambda q: q < 1,
    ],
)
def test_a_quotient_that_is_rounded_or_compared_stays_exact(use):
    multiples = np.arange(200, dtype=np.float32) * 41
    assert "div" in optimized(lambda x: use(x / 41), multiples, tolerance=0).kinds


@pytest.mark.parametrize(("dtype", "divisor"), [(np.int32, 3), (np.float32, 1e-42), (np.float32, 3e38)])
def test_divisors_without_a_good_reciprocal_stay(dtype, divisor):
    assert optimized(lambda x: x / divisor, (dtype, (9,))).kinds == {"div": 1}


def test_a_map_reads_through_a_broadcast():
    assert optimized(lambda x, y: broadcast(x, y.shape) + y, (3,), ("n", 3)).kinds == {"add": 1}


def test_a_map_of_a_broadcast_computes_before_it():
    result = optimized(lambda x: apply("exp", broadcast(x, (5, 3))), (3,))
    assert [node.output.shape for node in result.nodes] == [(3,), (5, 3)]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_products_compute_in_float32_and_still_round(dtype):
    def network(x):
        return MatMul.of(MatMul.of(x, weights(8, 8, dtype=dtype)), weights(8, 3, dtype=dtype))

    result = optimized(network, (dtype, (4, 8)))
    assert result.kinds == {"MatMul": 2, "cast": 4}
    assert all(node.output.dtype == np.float32 for node in result.nodes if isinstance(node.op, MatMul))
