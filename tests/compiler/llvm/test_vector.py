import numpy as np
import pytest

from nnjit.compiler.llvm.builder import IRBuilder
from nnjit.compiler.llvm.memory import Pointer
from nnjit.compiler.llvm.shuffles import fold, interleave, join, transposed
from nnjit.compiler.llvm.vector import F32, I32
from nnjit.host import TARGETS
from tests.guarded import fenced


@pytest.fixture
def assert_gives(jit):
    """Each row becomes a vector, and `function` of them must give the elements of `wanted`."""

    def assert_gives(function, rows, wanted):
        @jit
        def compute(k, source, target):
            vectors = [
                (Pointer.to(source) + i * row.nbytes).load(row.dtype, row.size) for i, row in enumerate(rows)
            ]
            Pointer.to(target).store(function(*vectors))

        result = fenced(wanted.nbytes)[1].view(wanted.dtype)
        compute(rows, result)
        np.testing.assert_array_equal(result, wanted.ravel())

    return assert_gives


def counting(*shape):
    return np.arange(np.prod(shape), dtype=I32).reshape(shape)


def test_signedness_chooses_the_instruction(assert_gives):
    for dtype in (np.int8, np.uint8):
        x, y = rows = np.array([[-100, 7, -1], [3, -2, 1]]).astype(dtype)
        assert_gives(
            lambda x, y: x.binary("lt", y).where(x.binary("shr", 1), y), rows, np.where(x < y, x >> 1, y)
        )
        assert_gives(lambda x, y: x.extreme("max", y).cast(F32), rows, np.maximum(x, y).astype(F32))


def test_nan_wins_an_extreme(assert_gives):
    rows = np.array([[np.nan, 1, -np.inf, 2, 5], [1, np.nan, 3, -2, 5]], F32)
    assert_gives(lambda x, y: x.extreme("min", y), rows, rows.min(0))


def test_ties_round_to_even(assert_gives):
    rows = np.array([[-2.5, -0.5, 0.5, 1.5, 2.5, 2.6]], F32)
    assert_gives(lambda x: x.real("round").cast(I32), rows, np.rint(rows).astype(I32))


def test_a_mismatch_fails_where_it_is_written():
    k = IRBuilder(TARGETS["baseline"], 0)
    with pytest.raises(TypeError, match="cannot combine 4 × float32 with 8 × float32"):
        k.full(0, F32, 4) + k.full(0, F32, 8)


@pytest.mark.parametrize("shape", [(1, 5), (3, 5), (4, 4), (8, 8)])
def test_shuffles(assert_gives, shape):
    rows = counting(*shape)
    assert_gives(lambda *rows: join(transposed(rows)), rows, rows.T)
    assert_gives(lambda *rows: interleave(rows), rows, rows.T)
    assert_gives(lambda *rows: fold(join(rows), lambda a, b: a + b), rows, rows.sum(dtype=I32))


@pytest.mark.parametrize("step", [-3, -1, 0, 2, 3, 9])
def test_a_strided_load_stays_within_its_span(jit, step):
    source, result = fenced(4 * (6 * abs(step) + 1))[1].view(I32), np.zeros(7, I32)
    source[:], first = counting(source.size), max(0, -6 * step)
    jit(lambda k, a, b: Pointer.to(b).store((Pointer.to(a) + 4 * first).load(I32, 7, 4 * step)))(
        source, result
    )
    np.testing.assert_array_equal(result, first + step * np.arange(7))
