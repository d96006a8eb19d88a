import numpy as np
import pytest

from nnjit.compiler.llvm.index import less
from nnjit.compiler.llvm.memory import Pointer
from nnjit.compiler.llvm.vector import I32


def test_loops_and_branches_carry_values(jit):
    @jit
    def total(k, start, stop):
        state = [k.variable(100)]
        with k.loop(start, stop, 3, state) as i, k.loops([2, 3], state) as (j, n), k.when(less(j, n), state):
            state[0] = k.variable(state[0] + i * n)
        return state[0]

    for start, stop in [(0, 0), (5, 2), (2, 3), (-4, 11)]:
        assert total(start, stop) == 100 + 5 * sum(range(start, stop, 3))


def test_repeat_runs_at_least_once(jit):
    @jit
    def doubled_past(k, limit):
        state = [k.variable(1)]
        with k.repeat(state) as again:
            state[0] = k.variable(state[0] * 2)
            again.append(less(state[0], limit))
        return state[0]

    assert [doubled_past(limit) for limit in (0, 8, 9)] == [2, 8, 16]


def widths_used(jit, pieces):
    """A function of a count, which gives for each item the sum of the widths of the pieces that held it."""

    @jit
    def mark(k, address, count):
        for start, width in pieces(k, count):
            pointer = Pointer.to(address) + start * 4
            pointer.store(pointer.load(I32, width) + width)

    def used(count):
        items = np.zeros(32, np.int32)
        mark(items, count)
        return np.trim_zeros(items, "b").tolist()

    return used


def test_pieces_cover_a_run_time_count_exactly(jit):
    used = widths_used(jit, lambda k, count: k.pieces(count, [8, 2, 1]))
    assert [used(count) for count in (0, 8, 21)] == [[], [8] * 8, [8] * 16 + [2] * 4 + [1]]


def test_a_known_leftover_takes_one_piece(jit):
    used = widths_used(jit, lambda k, count: k.pieces(count, [8, 1], 3))
    assert [used(count) for count in (3, 8, 11)] == [[3] * 3, [8] * 8, [8] * 8 + [3] * 3]
    assert widths_used(jit, lambda k, _: k.pieces(13, [8, 1]))(0) == [8] * 8 + [5] * 5


@pytest.mark.parametrize(("count", "wanted"), [(0, []), (12, [6] * 12), (13, [5] * 5 + [4] * 8)])
def test_even_pieces_leave_none_narrow(jit, count, wanted):
    assert widths_used(jit, lambda k, _: k.even_pieces(count, [6, 1]))(0) == wanted
