import numpy as np
import pytest

from nnjit.compiler.graph import constant
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.movement import move_axis
from nnjit.compiler.ops.regions import RoiAlign
from nnjit.compiler.ops.sampling import Sample

WILD = [np.nan, np.inf, -np.inf, 1e30, -1e30]


@pytest.fixture
def places(rng):
    """Coordinates in and around a map of these sizes."""
    return lambda space, *shape: [rng.uniform(-4, size + 3, shape).astype("f") for size in space]


@pytest.mark.parametrize(
    ("op", "space", "channels"),
    [
        (Sample(), (5, 7), 3),
        (Sample(), (5, 7), 39),
        (Sample("nearest", "border"), (4, 1, 3), 5),
        (Sample("cubic", "reflection", True), (6,), 1),
    ],
)
def test_points_in_and_around_a_map(check, normal, places, op, space, channels):
    inputs = normal(2, *space, channels), normal(2, 83), *places(space, 2, 83)
    check(lambda *values: op.apply(*values)[0], *inputs, threads=2)


@pytest.mark.parametrize("channels", [2, 6])
def test_wild_points_and_a_nan_at_the_edge_give_zeros_outside(check, normal, places, channels):
    def sample(x, *coordinates):
        return Sample.of(move_axis(x, 1, -1), constant(np.float32(1)), *coordinates)

    x, (rows, columns) = normal(1, channels, 4, 5), places((4, 5), 1, 40)
    guarded = check(sample, x, rows, columns, dynamic_axes=[(2, 3), (1,), (1,)])
    x[:, :, 0], rows[0, :6] = np.nan, [*WILD, -3]
    (result,) = guarded.check(x[:, :, :3], rows[:, :21], columns[:, :21])
    assert not result[0, :6].any()


def test_boxes_with_a_fixed_number_of_samples(check, normal, rng):
    op, boxes = RoiAlign((2, 3), 0.5, 2, True, False), rng.uniform(-6, 24, (5, 4)).astype("f")
    check(lambda *values: op.apply(*values)[0], normal(2, 8, 9, 19), boxes, np.int64([1, 0, 1, 1, 0]))


@pytest.mark.parametrize("size", [9, 200])
def test_gathers_whose_indices_lie_close_together_or_not(check, normal, rng, size):
    near = np.arange(160) * (size - 1) // 159
    indices = np.concatenate([near, near[::-1], near - size, rng.integers(-size, size, 35)])
    check(lambda x, i: gather(x, i, 1), normal(3, size), indices)
