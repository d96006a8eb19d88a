"""The kernel tests here run on each target of the `cpu` backend, and on each GPU backend that works."""

import numpy as np
import pytest

from nnjit.compiler.graph import constant
from nnjit.compiler.ops.windows import Conv, Window
from tests.compilers import CPU_TARGETS, GPU_BACKENDS, open_compiler
from tests.guarded import Guarded


@pytest.fixture(scope="module", params=[*CPU_TARGETS, *GPU_BACKENDS])
def compiler(request):
    with open_compiler(request.param) as compiler:
        yield compiler


@pytest.fixture
def check(compiler):
    """Compiles a function of values, and compares it with the reference on the given inputs."""

    def check(function, *inputs, tolerance=1e-5, **options):
        guarded = Guarded(compiler, function, *inputs, **options)
        guarded.check(*inputs, tolerance=tolerance)
        return guarded

    return check


@pytest.fixture
def normal(rng):
    return lambda *shape: rng.standard_normal(shape, "f")


@pytest.fixture
def conv(normal):
    """Makes a layer with fixed random weights."""

    def conv(depth, columns, *window, groups=1):
        window = Window.of(*window)
        w, bias = normal(*window.kernel, depth // groups, columns), constant(normal(columns))
        w = constant(w / np.sqrt(w.size / columns, dtype="f"))
        return lambda x: Conv.of(x, w, window=window, groups=groups) + bias

    return conv


@pytest.fixture
def force_winograd(monkeypatch):
    """Takes the results of a tile and the taps of a piece, down and across."""

    def force(*wanted):
        def ranked(*arguments):
            (scheme,) = [
                x for x in arguments[-1] if tuple((axis.tile, axis.taps) for axis in x.axes) == wanted
            ]
            return [scheme]

        monkeypatch.setattr("nnjit.compiler.cpu.winograd_scheme.ranked", ranked)

    return force
