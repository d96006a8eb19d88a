import numpy as np
import pytest

from nnjit.backends.cpu.chain import Tiling
from nnjit.backends.cpu.tiling import Estimate
from nnjit.graph import constant
from nnjit.ops.elementwise import apply, clip, relu
from nnjit.ops.movement import concat, transpose
from nnjit.ops.windows import Conv, Pool, Window, average_pool, conv_transpose

SAME = [(1, 1), (1, 1)]


@pytest.fixture
def conv(normal):
    """Makes a layer with fixed random weights."""

    def conv(depth, columns, *window, groups=1):
        window = Window.of(*window)
        w, bias = normal(*window.kernel, depth // groups, columns), constant(normal(columns))
        w = constant(w / np.sqrt(w.size / columns, dtype="f"))
        return lambda x: Conv.of(x, w, window=window, groups=groups) + bias

    return conv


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


@pytest.mark.parametrize(
    ("shape", "columns"), [((2, 15, 22, 35), 43), ((1, 7, 7, 256), 256), ((1, 32, 32, 16), 16)]
)
def test_winograd(check, conv, normal, shape, columns):
    layer = conv(shape[-1], columns, (3, 3), None, None, [(1, 1), (2, 0)])
    guarded = check(lambda x, y: relu(layer(x) + y), normal(*shape), normal(*shape[:-1], columns), threads=2)
    assert "Winograd" in guarded.program.steps[0].label


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_weights_that_come_at_run_time(check, normal, groups):
    window = Window.of((3, 2), None, None, SAME)
    check(
        lambda x, w: Conv.of(x, w, window=window, groups=groups),
        normal(2, 5, 6, 6),
        normal(3, 2, 6 // groups, 6),
    )


def test_planar_input_and_concatenated_output_need_no_copy(check, conv, normal):
    first, second = (conv(3, n, (3, 3), (2, 2), None, SAME) for n in (5, 12))

    def model(x):
        x = transpose(x, (0, 2, 3, 1))
        return concat([apply("sigmoid", first(x)), apply("tanh", second(x))], 3)

    assert all("Conv" in step.label for step in check(model, normal(1, 3, 17, 40)).program.steps)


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


@pytest.fixture
def block(conv):
    """Windows of each kind in a row, as in a mobile network."""
    layers = [
        conv(3, 16, (3, 3), (2, 2), None, SAME),
        conv(16, 16, (3, 3), None, None, SAME),
        conv(16, 64, (1, 1)),
        conv(64, 64, (5, 5), (2, 2), None, [(1, 2), (2, 2)], groups=64),
        conv(64, 24, (1, 1)),
    ]

    def block(x):
        for layer in layers:
            x = clip(layer(x), -1, 6)
        return Pool.of(x, window=Window.of((3, 3), (2, 2), None, SAME), function="maximum")

    return block


def test_chains_serve_any_picture_size(check, block, normal):
    guarded = check(block, normal(1, 96, 96, 3), open_axes=(0, 1, 2), threads=2)
    assert any(">" in step.label for step in guarded.program.steps)
    for shape in [(1, 5, 3), (2, 33, 70), (1, 301, 41)]:
        guarded.check(normal(*shape, 3))


@pytest.mark.parametrize(("band", "task_rows"), [(1, None), (2, 3), (3, 6), (None, 1)])
def test_tiling_and_threads_change_no_bit(check, block, normal, monkeypatch, band, task_rows):
    x = normal(2, 59, 70, 3)
    (wanted,) = check(block, x).run(x)

    def forced(estimate):
        granule = estimate.links[-1].stage.row_granule
        return Tiling(band and band * granule, task_rows and task_rows * granule, None)

    monkeypatch.setattr(Estimate, "tiling", property(forced))
    np.testing.assert_array_equal(check(block, x, threads=3).run(x)[0], wanted)
