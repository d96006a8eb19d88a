"""Float layers with `precision="int8"`."""

import numpy as np
import pytest

from nnjit.compiler.graph import constant
from nnjit.compiler.ops.elementwise import relu
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.windows import Conv, Window
from tests.guarded import Guarded


@pytest.fixture
def rounded(compiler):
    if compiler.target.is_arm and "dotprod" not in compiler.target.features:
        pytest.skip("8 bits do not pay without a dot product")

    def rounded(function, *inputs, **options):
        guarded = Guarded(compiler, function, *inputs, precision="int8", **options)
        assert "int8" in " ".join(step.label for step in guarded.program.steps)
        return guarded

    return rounded


@pytest.fixture
def on_a_grid(rng):
    def on_a_grid(shape, axis, low, high):
        """Whole numbers that reach both ends along `axis`, so that rounding changes none."""
        numbers = np.moveaxis(rng.normal((low + high) / 2, 12, shape).round().clip(low, high), axis, 0)
        numbers[0], numbers[1] = low, high
        return np.moveaxis(numbers, 0, axis).astype("f")

    return on_a_grid


@pytest.mark.parametrize(("depth", "columns"), [(256, 224), (333, 211)])
def test_rows_and_columns_each_have_their_own_step(rounded, rng, normal, on_a_grid, depth, columns):
    def rows(count):
        return on_a_grid((count, depth), 1, -31, 223) * 2 ** rng.integers(-9, 9, (count, 1)).astype("f")

    w = on_a_grid((depth, columns), 0, -127, 127) * 2 ** rng.integers(-9, 9, columns).astype("f")
    guarded = rounded(lambda x: MatMul.of(x, constant(w)), rows(5), dynamic_axes=(0,), threads=2)
    for x in map(rows, (1, 5, 37)):
        (result,) = guarded.run(x)
        assert (np.abs(result - x.astype("d") @ w) <= 1e-5 * (np.abs(x) @ np.abs(w))).all()


def test_a_strided_window_is_one_row_and_feeds_the_next_layer(rounded, normal):
    window = Window.of((3, 2), (2, 2), (1, 2), ((1, 1), (0, 1)))
    first, second, residual = constant(normal(3, 2, 45, 200) / 16), constant(normal(200, 197)), normal(197)

    def layers(x):
        return MatMul.of(relu(Conv.of(x, first, window=window) + 0.5), second) + constant(residual)

    guarded = rounded(layers, x := normal(2, 9, 7, 45), threads=2)
    assert " ".join(step.label for step in guarded.program.steps).count("int8") == 2
    guarded.check(x, tolerance=0.03)


def test_special_values_stay_in_their_rows(rounded, normal):
    x, w = normal(8, 260), normal(260, 200)
    x[0, 259], x[1, 3], x[2, 70], x[3], x[4], x[5] = np.nan, -np.inf, -np.nan, 0, 1e-44, np.abs(x[5])
    x[6] *= 1e35
    w[:, 9] = 0
    (result,) = rounded(lambda x: MatMul.of(x, constant(w)), x).run(x)
    assert np.isnan(result[:3]).all() and not result[3:5].any() and not result[3:, 9].any()
    wanted = x[5:].astype("d") @ w
    assert (np.linalg.norm(result[5:] - wanted, axis=1) < 0.02 * np.linalg.norm(wanted, axis=1)).all()


@pytest.mark.parametrize(("depth", "columns", "odd"), [(8, 300, 1), (300, 3, 1), (256, 256, np.inf)])
def test_layers_stay_in_float_where_8_bits_do_not_pay_or_fit(check, normal, depth, columns, odd):
    w = normal(depth, columns)
    w[0, 0] = odd
    check(lambda x: MatMul.of(x, constant(w)), normal(5, depth), precision="int8")
