"""NaN, infinities, zeros, outliers and subnormals reach exactly the results that the definitions say."""

import numpy as np
import pytest

from nnjit.compiler.graph import constant
from nnjit.compiler.ops.elementwise import apply, relu, where
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.movement import move_axis
from nnjit.compiler.ops.reduction import softmax
from nnjit.compiler.ops.windows import Conv, Pool, Window, conv_transpose
from tests.guarded import Guarded

SAME = [(1, 1), (1, 1)]


def sprinkled(rng, x, values=(np.nan, np.inf, -np.inf), count=6):
    x = x.copy()
    x.flat[rng.choice(x.size, count, replace=False)] = np.resize(values, count)
    return x


def with_blocks(rng, x, factor, groups=1):
    """Rectangles of pixels are multiplied by `factor`, each in the channels of one group."""
    x = x.copy().reshape(*x.shape[:-1], groups, -1)
    for _ in range(4 * groups):
        image, top, left, group = map(rng.integers, x.shape[:-1])
        x[image, top : top + rng.integers(1, 8), left : left + rng.integers(1, 8), group] *= factor
    return x.reshape(*x.shape[:-2], -1)


def hard_feature_maps(rng, shape, groups=1):
    x = rng.standard_normal(shape, "f")
    yield sprinkled(rng, x)
    yield with_blocks(rng, x, 0, groups)
    yield x * (rng.random((*shape[:-1], 1)) < 0.1) * (rng.random(shape) < 0.3)
    yield with_blocks(rng, x, 1e-5, groups)
    yield with_blocks(rng, with_blocks(rng, x, 0, groups), np.nan, groups)
    yield with_blocks(rng, x, 0, groups) * np.float32(1e-25)
    yield sprinkled(rng, with_blocks(rng, x, 0, groups), (1e5, -1e12, 3e37))


def check_each_result(guarded, layer, x, w):
    """Each error is small beside the inputs in its own window, so a window of zeros gives 0."""
    wanted = layer(constant(x), constant(w)).array
    sizes = layer(constant(abs(x)), constant(np.ones_like(w))).array
    (result,), is_finite = guarded.run(x), np.isfinite(wanted)
    np.testing.assert_array_equal(result[~is_finite], wanted[~is_finite])
    assert (abs(result[is_finite] - wanted[is_finite]) <= 3e-5 * sizes[is_finite]).all()


@pytest.mark.parametrize(
    ("tile", "shape", "columns", "groups", "pads", "dynamic_axes"),
    [
        (4, (2, 14, 21, 19), 21, 1, SAME, ()),
        (2, (1, 11, 12, 10), 32, 2, [(0, 0), (3, 2)], ()),
        pytest.param(4, (1, 13, 18, 64), 96, 2, [(2, 0), (0, 1)], (1, 2), marks=pytest.mark.slow),
    ],
)
def test_3x3_windows_keep_to_themselves(
    compiler, rng, normal, force_winograd, tile, shape, columns, groups, pads, dynamic_axes
):
    def layer(x, w):
        return Conv.of(x, w, window=Window.of((3, 3), pads=pads), groups=groups)

    force_winograd((tile, 3), (tile, 3))
    w = normal(3, 3, shape[-1] // groups, columns)
    w[rng.random(w.shape) < 0.1] = 0
    guarded = Guarded(
        compiler, lambda x: layer(x, constant(w)), normal(*shape), threads=2, dynamic_axes=dynamic_axes
    )
    for x in hard_feature_maps(rng, shape, groups):
        check_each_result(guarded, layer, x, w)


def test_a_filter_of_ones_counts_exactly(check, rng):
    ones, mask = constant(np.ones((3, 3, 32, 32), "f")), rng.integers(0, 2, (1, 24, 24, 32)).astype("f")
    check(lambda x: Conv.of(x, ones, window=Window.of((3, 3), pads=SAME)), mask, tolerance=0)


@pytest.mark.parametrize(
    ("kernel", "groups", "depth", "width"),
    [((3, 2), 8, 4, 4), ((1, 1), 14, 3, 5), pytest.param((2, 1), 19, 1, 2, marks=pytest.mark.slow)],
)
def test_narrow_groups_keep_to_themselves(compiler, rng, normal, kernel, groups, depth, width):
    def layer(x, w):
        return Conv.of(x, w, window=Window.of(kernel), groups=groups)

    shape, w = (1, 4, 4, groups * depth), normal(*kernel, depth, groups * width)
    w[rng.random(w.shape) < 0.1] = 0
    guarded = Guarded(compiler, lambda x: layer(x, constant(w)), normal(*shape), threads=2)
    for x in hard_feature_maps(rng, shape, groups):
        check_each_result(guarded, layer, x, w)


@pytest.mark.slow
def test_a_transposed_convolution_keeps_to_its_kernel(compiler, rng, normal):
    def layer(x, w):
        return conv_transpose(x, w, Window.of((3, 2), (2, 2), (1, 2), [(1, 0), (0, -1)]))

    shape, w = (1, 6, 5, 3), normal(3, 2, 3, 17)
    guarded = Guarded(compiler, lambda x: layer(x, constant(w)), normal(*shape), optimized=True)
    for x in hard_feature_maps(rng, shape):
        check_each_result(guarded, layer, x, w)


@pytest.mark.parametrize("rows", [1, 21])
def test_a_mask_hides_any_score(check, rng, normal, rows):
    def attend(q, k, v, visible):
        return MatMul.of(softmax(where(visible, MatMul.of(q, move_axis(k, -1, -2)), -np.inf), -1), v)

    keys, visible = (
        sprinkled(rng, normal(2, 19, 8), (np.nan, np.inf, -np.inf, 1e36)),
        rng.random((2, rows, 19)),
    )
    visible = (visible < 0.8) & (abs(keys) < 9).all(-1)[:, None]
    visible[0, 1:2] = True
    check(attend, normal(2, 21, 8), keys, normal(2, 19, 5), visible, optimized=True)


def check_subnormals(compiler, function, *inputs):
    wanted = [value.array for value in function(*map(constant, inputs))]
    for result, array in zip(
        Guarded(compiler, function, *inputs, optimized=True).run(*inputs), wanted, strict=True
    ):
        np.testing.assert_allclose(result, array, rtol=2e-5)


def test_element_wise_work_and_pools_keep_subnormals(compiler):
    def functions(x):
        pooled = Pool.of(x, window=Window.of([2]), function="maximum")
        return [
            apply("log", x),
            apply("pow", x, -0.5),
            apply("pow", x, 0.3),
            1e-9 / x,
            x > 0,
            x * 1e30,
            pooled,
        ]

    check_subnormals(
        compiler, functions, np.array([0, 1e-45, 3e-42, 1.1e-38, 1.2e-38, 2], "f").reshape(1, 6, 1)
    )


def test_epilogues_keep_subnormals_that_matter(compiler, normal):
    def functions(x, tiny):
        sums = [relu(MatMul.of(x, w)) for w in weights]
        return [apply("log", sums[0] + 1e-40), apply("log", sums[1] + tiny), where(tiny > 0, sums[2], 7)]

    weights = [constant(np.round(normal(5, 19) * 9)) for _ in range(3)]
    check_subnormals(compiler, functions, np.round(normal(3, 5) * 9), np.full((3, 19), 1e-41, "f"))
