import itertools

import pytest

from nnjit.compiler.llvm.builder import IRBuilder
from nnjit.compiler.llvm.index import divide, larger, less, smaller
from nnjit.compiler.llvm.library import Library
from nnjit.host import TARGETS
from nnjit.runtime.cache import Cache

EXPRESSIONS = {
    "linear": lambda a, b: 3 * (a - 2) - (5 - b) + a,
    "product": lambda a, b: (a + 3) * (2 * b - 1),
    "floor quotient": lambda a, b: a // b,
    "remainder": lambda a, b: a % b,
    "by constants": lambda a, b: a // 4 + 100 * (a // -3) + 10_000 * (b % 5) + 7 // b,
    "extremes": lambda a, b: smaller(a, b) - 2 * larger(a, 1) + abs(b),
    "counts": lambda a, b: 100 * divide(abs(a), abs(b))[0] + divide(abs(a), abs(b))[1],
}


@pytest.fixture
def k():
    return IRBuilder(TARGETS["baseline"], 2)


@pytest.mark.parametrize("expression", EXPRESSIONS.values(), ids=EXPRESSIONS)
def test_run_time_integers_agree_with_python(jit, expression):
    function = jit(lambda k, a, b: expression(a, b))
    for a, b in itertools.product([-13, -4, 0, 1, 12, 1 << 33], [-5, -1, 1, 4, 7]):
        assert function(a, b) == expression(a, b)


def test_division_by_zero_does_not_trap(jit):
    assert jit(lambda k, a, b: a // b + divide(a, b)[0])(0, 0) == 0


def test_what_cancels_is_known_while_generating(k):
    a, b = k.parameter(0), k.parameter(1)
    assert (a + b + 3) * 2 - 2 * b - a - a == 6
    assert a * 0 == 0
    assert less(a + 1, a + 2) is True
    with pytest.raises(TypeError, match="cannot steer"):
        bool(a)


def test_arithmetic_is_shared_and_leaves_the_loop(k):
    a, b = k.parameter(0), k.parameter(1)
    with k.loop(0, a):
        first, second = ((a * b).register for _ in range(2))
    assert first == second and first.depth == 0


def test_equal_functions_are_kept_once():
    def scaled(factor):
        k = IRBuilder(TARGETS["baseline"], 1)
        k.leave_if(True, k.parameter(0) * factor)
        return k

    with Library(Cache()) as library:
        keys = [library.add(scaled(factor)) for factor in (2, 3, 2)]
    assert keys[0] == keys[2] != keys[1]
