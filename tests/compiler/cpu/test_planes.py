import numpy as np
import pytest

from nnjit.compiler.graph import constant
from nnjit.compiler.ops.elementwise import relu
from nnjit.compiler.ops.windows import Conv, Pool, Window
from tests.compilers import on_the_best_target


@pytest.mark.parametrize(
    ("shape", "columns", "groups", "window"),
    [
        ((2, 4, 9, 10, 16), 32, 1, [(3, 3, 3), None, None, [(1, 1)] * 3]),
        ((1, 7, 6, 9, 3), 10, 1, [(3, 2, 3), (2, 1, 2), (2, 1, 2), [(3, 1), (0, 1), (1, 2)]]),
        ((2, 5, 4, 5, 7), 9, 1, [(1, 1, 1), (2, 2, 2)]),
        ((1, 4, 5, 6, 12), 18, 3, [(2, 1, 3), None, None, [(0, 0), (0, 0), (1, 1)]]),
        ((2, 5, 6, 7, 19), 19, 19, [(3, 2, 3), (2, 1, 1), (1, 1, 2), [(1, 1), (1, 0), (2, 1)]]),
        ((1, 3, 4, 3, 5, 2), 5, 1, [(2, 3, 1, 2), None, None, [(1, 0), (1, 1), (0, 0), (0, 1)]]),
    ],
)
@on_the_best_target
def test_convolution_of_volumes(check, conv, normal, shape, columns, groups, window):
    layer = conv(shape[-1], columns, *window, groups=groups)
    check(lambda x: relu(layer(x)), normal(*shape), threads=2)


def test_volumes_of_any_size_with_weights_that_come_at_run_time(check, normal):
    window = Window.of((3, 1, 2), (1, 1, 2), None, [(1, 1), (0, 0), (1, 0)])

    def layers(x, w):
        return Pool.of(Conv.of(x, w, window=window), window=window, function="maximum")

    w = normal(3, 1, 2, 5, 6)
    guarded = check(layers, normal(2, 4, 3, 9, 5), w, dynamic_axes=[(0, 1, 2, 3), ()])
    guarded.check(normal(3, 2, 7, 4, 5), w)


@pytest.mark.parametrize(("dtype", "groups"), [("int8", 1), ("uint8", 6)])
@on_the_best_target
def test_integer_volumes_pad_with_the_zero_point(check, rng, dtype, groups):
    w = constant(rng.integers(-128, 128, (3, 3, 3, 6 // groups, 6), np.int8))
    window = Window.of((3, 3, 3), None, None, [(1, 1)] * 3)
    x = rng.integers(0, 256, (1, 3, 5, 6, 6)).astype(dtype)
    check(lambda x: Conv.of(x, w, window=window, groups=groups, fill=77), x)
