import numpy as np
import pytest

from nnjit.compiler.ops.linalg import Determinant, Inverse
from nnjit.compiler.ops.movement import transpose


def both(x):
    return [Inverse.of(x), Determinant.of(transpose(x, (1, 0, 3, 2)))]


@pytest.fixture
def matrices(rng):
    """Makes well-conditioned ones, which need their rows swapped."""

    def make(*shape, dtype="f"):
        side = shape[-1]
        return (rng.standard_normal((*shape, side)) / side / 4 + rng.permutation(np.eye(side))).astype(dtype)

    return make


def test_one_build_serves_matrices_of_any_size(check, matrices):
    guarded = check(both, matrices(2, 3, 5), dynamic_axes=range(4), threads=2)
    for shape in [(1, 1, 1), (300, 2, 3), (1, 2, 16), (2, 1, 83)]:
        guarded.check(matrices(*shape))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_singular_matrix_spoils_only_its_own_inverse(check, matrices, dtype):
    x = matrices(2, 2, 3, dtype=dtype)
    x[0, 1, :, 1] = 0
    inverses, determinants = check(both, x).run(x)
    assert np.isnan(inverses).sum() == np.isnan(inverses[0, 1]).sum() == 9
    assert determinants[1, 0] == 0
