import numpy as np
import pytest

from nnjit.compiler.ops.regions import RoiAlign, RoiPool
from nnjit.errors import InputError
from tests.compilers import on_the_best_target

BOXES = np.float32(
    [
        [1, 2, 15.5, 13],
        [4, 4, 4, 4],
        [9, 9, 2, 3],
        [-9, -5, 40, 30],
        [50, 50, 60, 70],
        [0, 0, 3e3, 2],
        [np.nan] * 4,
    ]
)
IMAGES = np.int64([1, 0, -1, 1, 0, 0, 1])


def applying(op):
    return lambda *values: op.apply(*values)[0]


@pytest.mark.parametrize(("is_aligned", "takes_maximum"), [(True, False), (False, True)])
def test_boxes_of_any_size(check, normal, is_aligned, takes_maximum):
    op = RoiAlign((3, 2), 0.5, 0, is_aligned, takes_maximum)
    check(applying(op), normal(2, 8, 9, 147), BOXES, IMAGES, threads=2)


def test_the_maximum_of_whole_pixels(check, normal):
    check(applying(RoiPool((3, 2), 0.5)), normal(2, 8, 9, 19), np.c_[IMAGES.astype("f"), BOXES])


@on_the_best_target
def test_dynamic_sizes_and_bad_inputs(check, normal):
    op, x = RoiAlign((2, 2), 1.0, 0, True, False), normal(2, 5, 4, 21)
    guarded = check(applying(op), x, BOXES, IMAGES, dynamic_axes=[(1, 2, 3), (0,), (0,)])
    guarded.check(normal(2, 1, 7, 3), BOXES[:3], IMAGES[:3])
    (result,) = guarded.run(x, np.float32([[-np.inf, 0, np.inf, 1e30], [0, 0, np.inf, 3]]), IMAGES[:2])
    assert not result.any()
    with pytest.raises(InputError, match="index 2 is out of range for an axis of size 2"):
        guarded.run(x, BOXES, IMAGES + 1)
