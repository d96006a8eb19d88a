import json
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nnjit.compiler.graph import dims

A, B = dims.symbol("a"), dims.symbol("b")

SUMS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
QUOTIENTS = {"//": operator.floordiv, "%": operator.mod}
ON_DIMS = {**SUMS, **QUOTIENTS, "max": dims.maximum, "min": dims.minimum}
ON_INTEGERS = {**SUMS, **QUOTIENTS, "max": max, "min": min}

symbols = st.sampled_from("ab")
divisors = st.integers(-6, 8).filter(bool) | symbols | st.tuples(st.just("*"), symbols, st.integers(1, 3))
trees = st.recursive(
    symbols | st.integers(-9, 9),
    lambda tree: (
        st.tuples(st.sampled_from([*SUMS, "max", "min"]), tree, tree)
        | st.tuples(st.sampled_from([*QUOTIENTS]), tree, divisors)
    ),
    max_leaves=8,
)
sizes = st.fixed_dictionaries({"a": st.integers(1, 50), "b": st.integers(1, 50)})
repeatable = settings(derandomize=True, database=None, deadline=None, max_examples=120)


def fold(tree, functions, leaves):
    if isinstance(tree, tuple):
        return functions[tree[0]](*(fold(branch, functions, leaves) for branch in tree[1:]))
    return leaves.get(tree, tree)


def dim(tree):
    return fold(tree, ON_DIMS, {"a": A, "b": B})


@repeatable
@given(trees, sizes)
def test_an_expression_has_the_value_of_its_arithmetic(tree, values):
    expected = fold(tree, ON_INTEGERS, values)
    assert dims.evaluate(dim(tree), values) == expected
    assert np.all(dims.evaluate(dim(tree), {name: np.full(2, n) for name, n in values.items()}) == expected)


@repeatable
@given(trees, sizes)
def test_an_expression_survives_json(tree, values):
    restored = dims.from_data(json.loads(json.dumps(dims.to_data(dim(tree)))))
    assert dims.evaluate(restored, values) == fold(tree, ON_INTEGERS, values)


@settings(repeatable, max_examples=40)
@given(trees, trees, trees)
def test_the_ring_laws_hold_by_form(first, second, third):
    x, y, z = map(dim, (first, second, third))
    assert x * (y + z) == z * x + y * x
    assert hash(x + y) == hash(y + x)
    assert (x + y) - y - x == 0


@pytest.mark.parametrize(
    ("found", "simplest"),
    [
        ((6 * A + 4) // 2, 3 * A + 2),
        ((4 * A + 3) // 4, A),
        (A // 2 // 3, A // 6),
        (dims.ceil_div(dims.ceil_div(A, 2), 2), dims.ceil_div(A, 4)),
        (12 * A * B // (3 * B), 4 * A),
        ((A * B + B) // (A + 1), B),
        (8 * A % 4, 0),
        (dims.maximum(A + 1, A), A + 1),
        (dims.maximum(A, B), dims.maximum(B, A)),
    ],
    ids=str,
)
def test_simplification(found, simplest):
    assert found == simplest


def test_equality_is_by_form_and_needs_no_build():
    assert A != B and A != 1 and A // 2 * 2 != A
    assert dims.symbols_in([3, A // 2, dims.maximum(B, 1)]) == {"a", "b"}
