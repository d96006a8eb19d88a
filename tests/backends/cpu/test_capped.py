from dataclasses import replace

import numpy as np
import pytest

from nnjit.backends.cpu.kernels.capped import Capped
from nnjit.codegen import dots
from nnjit.codegen.target import TARGETS
from nnjit.graph import constant
from nnjit.ops.products import MatMul
from nnjit.ops.windows import Conv, Window


@pytest.fixture(params=[1, 2], ids=["single words", "runs of two"])
def forced(request, compiler, monkeypatch):
    """The longest run up to this one is chosen, however much excess it leaves."""
    if not dots.has_only_pair_sums(compiler.target):
        pytest.skip("the target has an exact product of bytes")
    options = Capped.options
    monkeypatch.setattr(
        Capped, "options", lambda *a: [replace(options(*a)[: request.param][-1], overhead=-2)]
    )


def extremes(rng, shape, dtype):
    limits = np.iinfo(dtype)
    return rng.choice([limits.min, limits.max, limits.max, 3], shape).astype(dtype)


@pytest.mark.parametrize(("depth", "columns"), [(8, 3), (33, 17), (88, 100)])
def test_products_never_saturate(check, forced, rng, depth, columns):
    w, x = constant(extremes(rng, (depth, columns), np.int8)), extremes(rng, (23, depth), np.uint8)
    guarded = check(lambda x: MatMul.of(x, w), x, open_axes=(0,), threads=3)
    guarded.check(np.full((2, depth), 255, np.uint8))


@pytest.mark.parametrize(
    ("depth", "groups", "window"),
    [(3, 1, [(3, 5), (2, 2)]), (16, 1, [(2, 3), None, (1, 2), [(1, 0), (2, 2)]]), (24, 3, [(3, 2)])],
    ids=["words across pixels", "dilated", "groups"],
)
def test_sparse_excess_finds_its_place_in_a_window(check, forced, rng, depth, groups, window):
    window = Window.of(*window)
    w = constant(np.clip(rng.normal(0, 45, (*window.kernel, depth // groups, 39)), -128, 127).astype(np.int8))
    check(lambda x: Conv.of(x, w, window=window, groups=groups), extremes(rng, (2, 7, 12, depth), np.int8))


@pytest.mark.parametrize(("spread", "run"), [(12, 2), (32, 1)])
def test_the_run_follows_the_weights(rng, spread, run):
    w = np.clip(rng.normal(0, spread, (512, 64)), -128, 127).astype(np.int8)
    assert min(Capped.options(TARGETS["avx2"], w), key=lambda option: option.cycles).run == run
