import numpy as np
import pytest

from nnjit.compiler.cpu import algorithms, integers
from nnjit.compiler.cpu.outliers import with_outliers
from nnjit.compiler.graph import constant
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.windows import Conv, Window
from nnjit.host import TARGETS


@pytest.fixture(params=[0, 1], ids=["single words", "runs of two"])
def forced(request, compiler, monkeypatch):
    """Bytes are multiplied, however much excess that leaves."""
    if request.param >= len(integers.of_bytes(compiler.target, np.zeros((8, 8), np.int16))):
        pytest.skip("the target has no such product")

    def quickest(machine, layer, weights):
        return integers.of_bytes(compiler.target, weights)[: request.param + 1][-1]

    monkeypatch.setattr(algorithms, "_quickest_arithmetic", quickest)


def extremes(rng, shape, dtype):
    limits = np.iinfo(dtype)
    return rng.choice([limits.min, limits.max, limits.max, 3], shape).astype(dtype)


@pytest.mark.parametrize(("depth", "columns", "largest"), [(8, 3, 255), (33, 17, 127), (88, 100, 255)])
def test_products_never_saturate(check, forced, rng, depth, columns, largest):
    w = rng.choice([-largest, largest, -128, 127, 3], (depth, columns)).astype(np.int16)
    x = extremes(rng, (23, depth), np.uint8)
    guarded = check(lambda x: MatMul.of(x, constant(w)), x, dynamic_axes=(0,), threads=3)
    guarded.check(np.full((2, depth), 255, np.uint8))


@pytest.mark.parametrize(
    ("depth", "groups", "window"),
    [(3, 1, [(3, 5), (2, 2)]), (16, 1, [(2, 3), None, (1, 2), [(1, 0), (2, 2)]]), (24, 3, [(3, 2)])],
    ids=["words across pixels", "dilated", "groups"],
)
def test_sparse_excess_finds_its_place_in_a_window(check, forced, rng, depth, groups, window):
    window = Window.of(*window)
    w = constant(rng.normal(0, 50, (*window.kernel, depth // groups, 39)).astype(np.int16))
    check(lambda x: Conv.of(x, w, window=window, groups=groups), extremes(rng, (2, 7, 12, depth), np.int8))


@pytest.mark.parametrize(
    ("name", "spread", "group", "run"),
    [
        ("avx2", 12, 4, 2),
        ("avx2", 32, 4, 1),
        ("avx2", 70, 2, 1),
        ("neon-dot", 40, 4, 1),
        ("avx2-vnni", 90, 2, 1),
    ],
)
def test_the_quickest_arithmetic_follows_the_weights(rng, name, spread, group, run):
    w, target = np.clip(rng.normal(0, spread, (512, 64)), -255, 255).astype(np.int16), TARGETS[name]
    options = [
        with_outliers(option, w) for option in (*integers.of_bytes(target, w), integers.of_int16(target))
    ]
    best = min(options, key=lambda option: option.cycles / option.group)
    assert (best.group, best.run) == (group, run)
