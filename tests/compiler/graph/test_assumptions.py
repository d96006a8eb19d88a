import numpy as np
import pytest

from nnjit.compiler.graph import (
    Assumptions,
    NeedsInputs,
    TensorType,
    Value,
    broadcast_shapes,
    constant,
    dims,
    equal,
    ranges,
    read_constant,
    read_sizes,
    size_tensor,
)
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.movement import concat


@pytest.fixture
def build():
    with Assumptions().active() as assumptions:
        yield assumptions


def admitted(assumptions, **sizes):
    return all(guard.holds(sizes) for guard in assumptions.guards)


@pytest.mark.parametrize("example", [1, 4, 5, 6])
@pytest.mark.parametrize(
    "question",
    [
        lambda n: n < 5,
        lambda n: n <= 5,
        lambda n: n > 5,
        lambda n: 2 * n >= 9,
        lambda n: equal(n, 5),
        lambda n: bool(n % 2),
        lambda n: int(n // 3),
    ],
)
def test_guards_admit_just_the_sizes_that_give_the_same_answer(build, question, example):
    answer = question(build.size("n", example))
    assert answer == question(example)
    assert [n for n in range(12) if admitted(build, n=n)] == [
        n for n in range(1, 12) if question(n) == answer
    ]


def test_examples_and_extremes_add_no_guard(build):
    n = build.unknown("n", actual=4, is_data=False)
    assert dims.example(dims.maximum(n, 7) + dims.minimum(n, 2)) == 9
    assert not build.guards


def test_an_equality_becomes_an_alias_that_is_still_checked(build):
    assert equal(build.size("a", 3) * 2, build.size("b", 6)) and not build.is_settled
    again = build.refined()
    assert again.size("a", 3) * 2 == again.size("b", 6)
    assert admitted(again, a=5, b=10) and not admitted(again, a=5, b=9)


def test_a_pinned_size_is_an_integer_in_the_next_import(build):
    assert int(build.size("n", 80)) == 80
    assert build.refined().size("n", 80) == 80


def test_a_guessed_size_cannot_be_pinned(build):
    with pytest.raises(NeedsInputs):
        int(build.size("n", 8, guessed=True) + 1)


def test_an_empty_axis_has_a_variant_of_its_own(build):
    assert build.size("n", 0) == 0
    assert admitted(build, n=0) and not admitted(build, n=1)


def test_broadcasting_an_open_size_of_one_is_guarded(build):
    a, b = build.size("a", 1), build.size("b", 4)
    assert broadcast_shapes((a, 3), (b, 1)) == (b, 3)
    assert admitted(build, a=1, b=9) and not admitted(build, a=9, b=9)


def test_shape_arithmetic_folds_into_expressions(build):
    n = build.size("n", 4)
    shape = size_tensor([n, 6])
    assert read_sizes(gather(shape * 2 + 1, constant([1, 0]), 0)) == (13, 2 * n + 1)
    assert not build.scope.checks


def integers(*shape):
    return Value(TensorType(np.dtype(np.int32), shape), "x")


def test_sizes_from_data_become_symbols_that_a_check_learns(build):
    x = integers(2)
    first, second = read_sizes(x)
    assert read_sizes(concat([x + 1, constant([7], np.int32)], 0)) == (first + 1, second + 1, 7)
    assert [set(*check.learns) for check in build.scope.checks] == [dims.symbols_in([first, second])]
    with pytest.raises(NeedsInputs):
        int(first)


def test_comparing_sizes_from_data_adds_no_guard(build):
    (n,) = read_sizes(integers(1))
    results = dims.at_least(n, 5), dims.greater_of(n, 5), dims.lesser_of(n, 5)
    assert [[dims.evaluate(x, {str(n): value}) for x in results] for value in (4, 6)] == [
        [0, 5, 4],
        [1, 6, 5],
    ]
    assert not build.guards


def test_bounds_prove_inequalities(build):
    n = build.size("n", 4)
    i = build.unknown("i", [0], [n - 1])
    assert dims.lesser_of(i + 1, n) == i + 1 and dims.at_least(i, 0) == 1 and not dims.is_sure(i - 1)


def test_a_proof_about_a_long_sum_gives_up(build, monkeypatch):
    counts, tried = [build.unknown(f"count{i}", [0], [1000]) for i in range(20)], []
    monkeypatch.setattr(
        ranges, "interval", lambda x, bounds, real=ranges.interval: tried.append(x) or real(x, bounds)
    )
    assert not dims.is_sure(-sum(dims.minimum(count, 300) for count in counts))
    assert len(tried) < 2000


def test_a_made_up_size_gives_way_to_what_a_node_needs(build):
    a, b = read_sizes(integers(2))
    assert build.retrying(lambda: broadcast_shapes((a, 7), (300, b))) == (300, 7)


def test_a_guard_holds_only_in_its_scope(build):
    n = build.size("n", 4)
    with build.inside(build.new_scope(is_loop=False)):
        assert n > 2 and dims.is_sure(n - 3)
    assert not dims.is_sure(n - 3)


def test_reading_a_constant_from_data_pins_it(build):
    rate = integers()
    with pytest.raises(NeedsInputs):
        read_constant(rate / 2)
    build.evaluated[rate] = np.array(16000, np.int32)
    assert read_constant(rate / 2) == 8000 and not build.is_settled
