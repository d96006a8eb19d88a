import numpy as np
import pytest

from nnjit.compiler.graph import constant
from nnjit.compiler.ops.elementwise import Map, apply, cast, clip
from nnjit.compiler.ops.terms import call, input_term, literal
from nnjit.errors import ModelError

X, Y = input_term(0, np.float32), input_term(1, np.float32)


@pytest.mark.parametrize(
    ("function", "expected"),
    [("div", [3, -3, -3, 3, 0]), ("rem", [1, -1, 1, -1, 0]), ("mod", [1, 1, -1, -1, 0])],
)
def test_the_signs_of_integer_division(function, expected):
    assert (
        apply(function, constant([7, -7, 7, -7, 7]), np.array([2, 2, -2, -2, 0])).array.tolist() == expected
    )


def test_integer_powers_with_negative_exponents_truncate():
    assert apply("pow", constant([2, 1, -1, -1]), np.array([-1, -5, -3, -2])).array.tolist() == [0, 1, -1, 1]


def test_nan_passes_a_clip_and_halves_round_to_even():
    result = apply("round", clip(constant([np.nan, 0.5, 1.5, 2.5, 9]), 0, 6)).array
    np.testing.assert_array_equal(result, [np.nan, 0, 2, 2, 6])


def test_casts_truncate_floats_and_wrap_integers():
    assert cast(constant([-1.9, 1.9]), np.int8).array.tolist() == [-1, 1]
    assert cast(constant([257, -1]), np.uint8).array.tolist() == [1, 255]


@pytest.mark.parametrize(
    "build", [lambda: constant(1) + constant(1.0), lambda: apply("exp", constant(1)), lambda: ~constant(1.0)]
)
def test_a_function_refuses_other_types(build):
    with pytest.raises(ModelError):
        build()


def test_equal_terms_are_one_object():
    assert (X + 1) * Y is (X + 1) * Y
    assert literal(np.nan, np.float32) is literal(np.nan, np.float32)
    assert literal(0.0, np.float32) is not literal(-0.0, np.float32)


def test_substitution_is_simultaneous():
    assert (X - Y * X).substitute({0: Y, 1: X + 1}) is Y - (X + 1) * Y


def test_each_subterm_rounds_to_its_own_type():
    term = (X.cast(np.float16) + 1).cast(np.float32)
    assert Map.of(constant(2048, np.float32), term=term).array == 2048


@pytest.mark.parametrize(
    ("term", "expected"), [(call("sum", X * Y) + 1, [[7], [13]]), (X + call("sum", Y), [[7] * 3, [8] * 3])]
)
def test_reductions_run_over_the_broadcast_shape(term, expected):
    inputs = constant([[1], [2]], np.float32), constant([1, 2, 3], np.float32)
    result = Map.of(*inputs, term=term, axes=(1,))
    assert result.array.tolist() == expected and result.shape == result.array.shape
