import numpy as np
import pytest

from nnjit.compiler.graph import constant
from nnjit.compiler.ops.windows import Conv, Pool, Window, average_pool, conv_transpose
from nnjit.errors import ModelError

WINDOWS = [
    Window.of([3], pads=[(1, 1)]),
    Window.of([2, 3], [2, 1], pads=[(0, 1), (2, 0)]),
    Window.of([3, 2], [1, 3], [2, 1], pads=[(2, 1), (0, 0)]),
    Window.of([1, 2, 2], [2, 2, 1]),
]
windows = pytest.mark.parametrize("window", WINDOWS, ids=["1-D", "strided", "dilated", "3-D"])


def image(rng, window, channels=4):
    return rng.standard_normal((2, *[6, 5, 4][: len(window.kernel)], channels))


def meetings(window, space, size):
    """Each output position with each tap, and the input position where that lies inside."""
    for position in np.ndindex(space):
        for tap in np.ndindex(window.kernel):
            met = np.multiply(position, window.strides) + np.multiply(tap, window.dilations)
            met -= [before for before, _ in window.pads]
            yield position, tap, tuple(met) if ((met >= 0) & (met < size)).all() else None


def dense(w, groups):
    """Grouped weights as a block-diagonal matrix for each tap."""
    return np.concatenate(
        [w * (np.arange(w.shape[-1]) * groups // w.shape[-1] == g) for g in range(groups)], -2
    )


@windows
@pytest.mark.parametrize("groups", [1, 2, 4])
def test_convolution(rng, window, groups):
    x, w = image(rng, window), rng.standard_normal((*window.kernel, 4 // groups, 8))
    result = Conv.of(constant(x), constant(w), window=window, groups=groups, fill=3)
    expected = np.zeros(result.shape)
    for position, tap, met in meetings(window, result.shape[1:-1], x.shape[1:-1]):
        expected[:, *position] += (x[:, *met] if met else np.full(4, 3)) @ dense(w, groups)[tap]
    np.testing.assert_allclose(result.array, expected, atol=1e-12)


@windows
@pytest.mark.parametrize("groups", [1, 2])
def test_transposed_convolution(rng, window, groups):
    x, w = image(rng, window), rng.standard_normal((*window.kernel, 4 // groups, 6))
    result = conv_transpose(constant(x), constant(w), window, groups)
    axes = zip(x.shape[1:-1], window.strides, window.spans, window.pads, strict=True)
    expected = np.zeros((2, *((n - 1) * stride + span - sum(pads) for n, stride, span, pads in axes), 6))
    for position, tap, met in meetings(window, x.shape[1:-1], expected.shape[1:-1]):
        if met:
            expected[:, *met] += x[:, *position] @ dense(w, groups)[tap]
    np.testing.assert_allclose(result.array, expected, atol=1e-12, strict=True)


@pytest.mark.parametrize(
    ("size", "stride", "gap"), [(3, 2, 1), (2, 3, 1), (3, 1, 2), (4, 2, 2), (5, 3, 2), (4, 6, 4)]
)
def test_a_transposed_convolution_spreads_a_nan_over_its_taps_only(size, stride, gap):
    x = np.ones((1, 7, 1))
    x[0, 3] = np.nan
    result = conv_transpose(constant(x), constant(np.ones((size, 1, 1))), Window.of([size], [stride], [gap]))
    assert np.flatnonzero(np.isnan(result.array)).tolist() == [3 * stride + tap * gap for tap in range(size)]


@windows
def test_pools(rng, window):
    x = image(rng, window) - 9
    largest = Pool.of(constant(x), window=window, function="maximum")
    mean, padded_mean = average_pool(constant(x), window), average_pool(constant(x), window, window.pads)
    cells = {}
    for position, _, met in meetings(window, mean.shape[1:-1], x.shape[1:-1]):
        cells.setdefault(position, []).extend([x[:, *met]] if met else [])
    for position, met in cells.items():
        np.testing.assert_array_equal(largest.array[:, *position], np.max(met, 0))
        np.testing.assert_allclose(mean.array[:, *position], np.mean(met, 0))
        np.testing.assert_allclose(padded_mean.array[:, *position], np.sum(met, 0) / np.prod(window.kernel))


@pytest.mark.parametrize(
    ("size", "kernel", "stride", "pads"),
    [(5, 3, 1, (1, 1)), (6, 3, 2, (0, 1)), (5, 4, 1, (1, 2)), (6, 1, 4, (0, 0))],
)
def test_same_padding(size, kernel, stride, pads):
    window = Window.of([kernel], [stride])
    assert window.same((size,)).pads == (pads,)
    assert window.same((size,), odd_first=True).pads == (pads[::-1],)


@pytest.mark.parametrize(("x", "w"), [((1, 2, 4), (3, 4, 2)), ((1, 5, 4), (3, 3, 2)), ((1, 5, 4), (2, 4, 2))])
def test_weights_and_windows_that_do_not_fit_are_refused(x, w):
    with pytest.raises(ModelError):
        Conv.of(constant(np.ones(x)), constant(np.ones(w)), window=Window.of([3]))


def test_the_average_of_a_window_that_misses_the_input_is_zero():
    x = constant(np.ones((1, 1, 1), "f"))
    assert average_pool(x, Window((2,), (1,), (2,), ((1, 1),))).array.tolist() == [[[0]]]
