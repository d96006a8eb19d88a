"""Matmuls that trade multiplications for additions. Only tuning chooses them."""

import numpy as np
import pytest

from nnjit.compiler.cpu.choices import Choices, Tuning
from nnjit.compiler.graph import constant
from nnjit.compiler.ops.elementwise import relu
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.host import TARGETS, Caches, runnable_targets
from nnjit.runtime.backends import CpuBackend
from tests.guarded import Guarded

pytestmark = pytest.mark.skipif(TARGETS["avx2"] not in runnable_targets(), reason="it needs AVX2")
DEPTH, COLUMNS = 512, 256


@pytest.fixture
def compiler(monkeypatch):
    monkeypatch.setattr(Tuning, "choose", lambda *_: Choices(adders=True))
    return CpuBackend("avx2")


def balanced_layers(guarded):
    return " ".join(step.label for step in guarded.program.steps).count("balance rows")


@pytest.fixture
def product(compiler, normal):
    def product(w, is_balanced=True):
        guarded = Guarded(
            compiler, lambda x: MatMul.of(x, constant(w)), normal(20, len(w)), dynamic_axes=(0,)
        )
        assert balanced_layers(guarded) == is_balanced
        return lambda x: guarded.run(x)[0]

    return product


@pytest.mark.parametrize(("depth", "columns", "l2"), [(268, 133, 512), (1204, 155, 48)])
def test_ragged_shapes_with_a_residual(monkeypatch, check, normal, depth, columns, l2):
    w, bias = constant(normal(depth, columns)), constant(normal(columns))

    def layer(x, residual):
        return relu(MatMul.of(x, w) + bias) + residual

    monkeypatch.setattr("nnjit.compiler.cpu.compiler.host_caches", lambda: Caches(32 << 10, l2 << 10))
    guarded = check(layer, normal(43, depth), normal(43, columns), dynamic_axes=(0,), threads=2)
    assert balanced_layers(guarded) == 1
    for rows in (1, 8, 134):
        x = normal(rows, depth)
        x[-1, :2] = 1e3  # This row goes plainly.
        guarded.check(x, normal(rows, columns))


def test_a_strided_window_is_one_row(check, conv, normal):
    first, second = conv(44, 140, (3, 2), (3, 2), (1, 2), ((1, 1), (0, 1))), conv(140, 150, (1, 1))
    guarded = check(lambda x: second(relu(first(x))), normal(2, 19, 13, 44), threads=2)
    assert balanced_layers(guarded) == 2


def test_each_row_and_column_rounds_about_as_a_plain_sum_does(product, rng, normal):
    units = 10 ** rng.uniform(-6, 6, DEPTH).astype("f")
    w = (normal(DEPTH, COLUMNS) + 0.5) * 10 ** rng.uniform(-3, 3, COLUMNS).astype("f") / units[:, None]
    spikes = normal(3, DEPTH)
    spikes[0, 7] = spikes[1, 8:10] = spikes[2, ::37] = 1e4
    sizes = 10 ** np.arange(-24, 25, 4, dtype="f")[:, None]
    x = np.vstack(
        [normal(len(sizes), DEPTH) * sizes, np.abs(normal(60, DEPTH)), np.ones((1, DEPTH), "f"), spikes]
    )
    x *= units
    exact, plain = x.astype("d") @ w, np.zeros((len(x), COLUMNS), "f")
    for left, right in zip(x.T, w, strict=True):
        plain += left[:, None] * right
    size = np.outer(np.linalg.norm(x / units.astype("d"), axis=1), np.linalg.norm(w * units[:, None], axis=0))
    own, usual = (((y - exact) / size) ** 2 for y in (product(w)(x), plain))
    for axis in (0, 1):
        assert (np.sqrt(own.mean(axis)) < 3 * np.sqrt(usual.mean(axis))).all()


def test_zeros_and_infinities_give_what_the_definition_says(product, normal):
    w, x = normal(DEPTH, COLUMNS), normal(9, DEPTH)
    w[:, 12], w[100] = 0, 0
    run = product(w)
    usual = run(x)
    x[0], x[1, 5], x[2, 4:6], x[3, 100], x[6, 77] = 0, np.inf, -np.inf, np.inf, np.nan
    result, changed = run(x), [0, 1, 2, 3, 6]
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(result[changed], (x[changed, :, None] * w).sum(1))
    assert not np.signbit(result[0]).any() and not usual[:, 12].any()
    np.testing.assert_array_equal(np.delete(result, changed, 0), np.delete(usual, changed, 0))


@pytest.mark.parametrize("change", [np.triu, np.sign, lambda w: np.where(w > 4, np.inf, w)])
def test_weights_that_are_sparse_whole_or_infinite_go_plainly(product, normal, change):
    product(change(normal(DEPTH, COLUMNS)), is_balanced=False)
