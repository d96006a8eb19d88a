import numpy as np
import pytest

from nnjit.compiler.graph import constant
from nnjit.compiler.ops.elementwise import relu
from nnjit.compiler.ops.windows import Conv, Pool, Window, average_pool, conv_transpose

SAME = [(1, 1), (1, 1)]


@pytest.mark.parametrize(
    ("shape", "columns", "groups", "window"),
    [
        ((2, 9, 11, 5), 19, 1, [(1, 1)]),
        ((1, 9, 31, 8), 24, 1, [(1, 1), (2, 2)]),
        ((2, 13, 37, 3), 10, 1, [(3, 3), (2, 2), None, [(0, 1), (1, 2)]]),
        ((1, 7, 6, 17), 33, 1, [(5, 2), (1, 2), (1, 3), [(4, 6), (0, 3)]]),
        ((2, 50, 6), 21, 1, [(5,), (2,), (2,), [(3, 1)]]),
        ((1, 8, 9, 12), 18, 3, [(3, 3), None, None, SAME]),
        ((1, 5, 9, 40), 68, 2, [(1, 3)]),
        ((1, 6, 7, 5), 15, 5, [(3, 3), None, (2, 1)]),
        ((2, 10, 23, 21), 21, 21, [(3, 3), None, None, SAME]),
        ((1, 11, 19, 32), 32, 32, [(5, 5), (2, 2), None, [(1, 2), (2, 2)]]),
        ((1, 9, 9, 3), 3, 3, [(3, 3), None, (4, 4), [(4, 4), (4, 4)]]),
        ((2, 45, 18), 18, 18, [(31,), None, None, [(15, 15)]]),
    ],
)
def test_convolution(check, conv, normal, shape, columns, groups, window):
    layer = conv(shape[-1], columns, *window, groups=groups)
    check(lambda x: relu(layer(x)), normal(*shape), threads=2)


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_weights_that_come_at_run_time(check, normal, groups):
    window = Window.of((3, 2), None, None, SAME)
    check(
        lambda x, w: Conv.of(x, w, window=window, groups=groups),
        normal(2, 5, 6, 6),
        normal(3, 2, 6 // groups, 6),
    )


@pytest.mark.parametrize("dtype", ["float32", "uint8", "int8"])
@pytest.mark.parametrize("window", [[(3, 3), (2, 2), None, SAME], [(2, 11), None, (2, 1), [(0, 2), (5, 5)]]])
def test_padding_never_wins_a_maximum(check, normal, dtype, window):
    x = (-np.abs(normal(2, 9, 14, 37)) * 30 - 1).astype("int8").astype(dtype)
    check(lambda x: Pool.of(x, window=Window.of(*window), function="maximum"), x, tolerance=0)


def test_average_pool_and_transposed_convolution(check, normal):
    w, window = constant(normal(3, 4, 6, 5)), Window.of((3, 4), (2, 2), None, [(1, 0), (1, 1)])
    check(lambda x: [average_pool(x, window), conv_transpose(x, w, window)], normal(1, 7, 9, 6))


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(("depth", "columns", "groups"), [(3, 17, 1), (32, 40, 1), (10, 6, 2), (19, 19, 19)])
@pytest.mark.parametrize("stride", [1, 2])
def test_integer_convolution_pads_with_the_zero_point(check, rng, dtype, depth, columns, groups, stride):
    w = constant(rng.integers(-128, 128, (3, 3, depth // groups, columns), np.int8))
    window = Window.of((3, 3), (stride, stride), None, SAME)
    x = rng.integers(0, 256, (2, 13, 18, depth)).astype(dtype)
    check(lambda x: Conv.of(x, w, window=window, groups=groups, fill=77), x)


@pytest.mark.parametrize(("depth", "stride"), [(2, 1), (4, 2), (8, 1)])
def test_thin_square_groups(check, conv, normal, depth, stride):
    layer = conv(24, 24, (3, 2), (1, stride), None, [(1, 0), (2, 1)], groups=24 // depth)
    x = normal(2, 5, 7, 24)
    x[1, 2, 3, 9] = np.nan
    check(layer, x)
