from collections import defaultdict

import numpy as np
import pytest

from nnjit.compiler.cpu.fusion import Tiling
from nnjit.compiler.cpu.tiling import Estimate
from nnjit.compiler.formats.tracing import input_symbol
from nnjit.compiler.graph import constant, dims
from nnjit.compiler.ops.elementwise import apply, clip
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.movement import concat, transpose
from nnjit.compiler.ops.windows import Conv, Pool, Window
from nnjit.host import Caches
from nnjit.runtime.backends import CpuBackend
from tests.guarded import Guarded

SAME = [(1, 1), (1, 1)]


def test_planar_input_and_concatenated_output_need_no_copy(check, conv, normal):
    first, second = (conv(3, n, (3, 3), (2, 2), None, SAME) for n in (5, 12))

    def model(x):
        x = transpose(x, (0, 2, 3, 1))
        return concat([apply("sigmoid", first(x)), apply("tanh", second(x))], 3)

    assert all("Conv" in step.label for step in check(model, normal(1, 3, 17, 40)).program.steps)


@pytest.mark.parametrize("width", [4, 8])
def test_a_prime_number_of_narrow_groups_stays_apart(check, conv, normal, width):
    channels = 13 * width
    guarded = check(
        conv(channels, channels, (3, 3), (2, 2), None, SAME, groups=13), normal(1, 6, 15, channels)
    )
    assert sum(blob.nbytes for blob in guarded.program.weights) == 4 * channels * (9 * width + 1)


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
    guarded = check(block, normal(1, 96, 96, 3), dynamic_axes=(0, 1, 2), threads=2)
    assert any(">" in step.label for step in guarded.program.steps)
    for shape in [(1, 5, 3), (2, 33, 70), (1, 301, 41)]:
        guarded.check(normal(*shape, 3))


@pytest.mark.parametrize(("band", "task_rows"), [(1, None), (2, 3), (3, 6), (None, 1)])
def test_tiling_and_threads_change_no_bit(check, block, normal, monkeypatch, band, task_rows):
    x = normal(2, 59, 70, 3)
    (wanted,) = check(block, x).run(x)

    def forced(estimate, by_thread_count):
        granule = estimate._layers[-1].kernel.row_granule
        return Tiling(band and band * granule, task_rows and task_rows * granule, None)

    monkeypatch.setattr(Estimate, "tiling", forced)
    np.testing.assert_array_equal(check(block, x, threads=3).run(x)[0], wanted)


@pytest.mark.parametrize("window", [[(1, 1), (2, 2)], [(1, 3), None, None, [(0, 2), (1, 1)]]])
def test_ragged_bands_before_a_window_one_row_high(check, conv, normal, monkeypatch, window):
    monkeypatch.setattr(Estimate, "tiling", lambda *_: Tiling(12, None, None))
    first, second = conv(32, 64, (1, 1)), conv(64, 64, *window, groups=64)
    assert ">" in check(lambda x: second(first(x)), normal(1, 51, 49, 32)).program.steps[0].label


def test_a_feed_forward_pair_keeps_its_hidden_layer_in_cache(check, normal):
    up, down = constant(normal(21, 301) / 4), constant(normal(301, 19) / 16)
    guarded = check(
        lambda x: MatMul.of(apply("gelu", MatMul.of(x, up)), down),
        normal(2, 2000, 21),
        dynamic_axes=(1,),
        threads=2,
    )
    assert not guarded.program.temporaries
    guarded.check(normal(2, 7, 21))


@pytest.mark.parametrize("hidden", [300, 701])
def test_products_of_variable_matrices_chain_only_if_they_are_sure_to_be_small(check, normal, hidden):
    def inputs(rows, hidden):
        return normal(3, rows, 5), normal(3, 5, hidden), normal(3, hidden, 9)

    is_small = hidden == 300
    dynamic_axes = [(1,), (), ()] if is_small else [(1,), (2,), (1,)]
    guarded = check(
        lambda x, a, b: MatMul.of(MatMul.of(x, a), b), *inputs(900, 300), dynamic_axes=dynamic_axes
    )
    assert (">" in guarded.program.steps[0].label) == is_small
    guarded.check(*inputs(13, hidden))


def test_scratch_follows_the_height_where_rows_have_any_length(check, conv, normal):
    """A band that suits the example's short rows would be far taller than this picture."""
    guarded = check(conv(4, 16, (3, 2), None, None, SAME), normal(1, 4, 4, 4), dynamic_axes=(1, 2))
    wide = normal(1, 2, 5000, 4)
    sizes = {input_symbol(0, axis): size for axis, size in enumerate(wide.shape)}
    sizes = defaultdict(lambda: 1, sizes)  # One thread takes all rows as one part.
    assert 0 < max(dims.evaluate(step.scratch, sizes) for step in guarded.program.steps) < 4 * wide.nbytes
    guarded.check(wide)


def test_transformed_tiles_of_a_large_picture_stay_out_of_memory(conv, monkeypatch):
    layer = conv(64, 64, (3, 3), None, None, SAME)
    monkeypatch.setattr("nnjit.compiler.cpu.compiler.host_caches", Caches)
    assert not Guarded(CpuBackend("baseline"), layer, np.zeros((1, 224, 224, 64), "f")).program.temporaries


@pytest.mark.parametrize("window", [[(7, 1), None, None, [(3, 3), (0, 0)]], [(11, 1), (2, 2), (2, 1)]])
def test_tall_depthwise_windows_and_pools(check, conv, normal, window):
    layer, pool = conv(19, 19, *window, groups=19), Pool(Window.of(*window), "maximum")
    check(lambda x: [layer(x), *pool.apply(x)], normal(2, 43, 5, 19), threads=2)
    check(layer, normal(1, 43, 5, 19), dynamic_axes=(1, 2)).check(normal(1, 24, 1, 19))


@pytest.mark.parametrize(("groups", "columns"), [(1, 77), (2, 154)])
def test_large_weights_that_come_at_run_time_are_packed(check, normal, groups, columns):
    window = Window.of((3, 3), None, None, SAME)
    inputs = normal(2, 5, 9, 45 * groups), normal(3, 3, 45, columns) / 20
    guarded = check(lambda x, w: Conv.of(x, w, window=window, groups=groups), *inputs, threads=2)
    assert "copy" in [step.label for step in guarded.program.steps[1:]]


@pytest.mark.parametrize(("depth", "dilation"), [(1, 1), (5, 1), (1, 2)])
def test_bytes_of_a_sequence_share_words_across_taps(check, rng, depth, dilation):
    w = rng.integers(-30, 30, (51, depth, 32), np.int8)
    window, x = Window.of((51,), (3,), (dilation,), [(2, 9)]), rng.integers(0, 256, (2, 333, depth), np.uint8)
    guarded = check(lambda x: Conv.of(x, constant(w), window=window, fill=9), x, threads=2)
    assert dilation > 1 or max(blob.nbytes for blob in guarded.program.weights) < 2.1 * w.nbytes


@pytest.mark.parametrize(
    ("space", "window"),
    [
        ((11, 13), [(3, 3), None, (8, 9), [(8, 8), (9, 9)]]),
        ((9, 10), [(2, 3), None, (7, 8), [(12, 1), (3, 14)]]),
        ((20,), [(3,), None, (16,), [(32, 0)]]),
    ],
)
def test_widely_dilated_taps_skip_the_padding(check, conv, normal, space, window):
    layer, x = conv(131, 19, *window), normal(2, *space, 131)
    program = check(layer, x, threads=2).program
    assert not any("Conv" in step.label for step in program.steps)
    assert sum(blob.nbytes for blob in program.weights) < 2 * 4 * 131 * 19 * np.prod(window[0])
    guarded = check(layer, x, dynamic_axes=(1,))
    for size in (1, 7, 8, 9, 41):
        guarded.check(normal(2, size, *space[1:], 131))


@pytest.mark.parametrize(("dtype", "channels"), [("int16", 21), ("uint16", 1)])
def test_maxima_of_16_bit_activations(check, rng, dtype, channels):
    x = rng.integers(0, 1 << 16, (2, 9, 37, channels)).astype(dtype)
    check(lambda x: Pool.of(x, window=Window.of((3, 3), (2, 2), None, SAME), function="maximum"), x)


def test_a_wide_dilation_does_not_count_on_a_large_picture(check, conv, normal):
    layer = conv(131, 32, (3, 3), None, (12, 12), [(12, 12), (12, 12)])
    guarded = check(layer, normal(1, 96, 96, 131), dynamic_axes=(1, 2))
    assert not any("Conv" in step.label for step in guarded.program.steps)
    guarded.check(normal(1, 5, 14, 131))
