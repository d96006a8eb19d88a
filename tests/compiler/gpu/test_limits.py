"""Kernels keep within what a device allows."""

from dataclasses import replace

import numpy as np
import pytest

from nnjit.compiler.gpu.compiler import GpuCompiler
from nnjit.compiler.graph import constant
from nnjit.compiler.ops.elementwise import apply
from nnjit.compiler.ops.reduction import reduce, softmax
from nnjit.errors import BackendError
from tests.compilers import gpu_compiler
from tests.guarded import Guarded


@pytest.fixture
def compiler():
    compiler = gpu_compiler("opencl")
    small = {"threads": 16, "shared_bytes": 4096, "largest_buffer": 1 << 20, "has_float64": False}
    compiler.limits = replace(compiler.limits, **small)
    return compiler


def test_groups_fit_a_small_device(check, conv, normal):
    layer = conv(20, 70, (3, 3))

    def model(x):
        return [softmax(layer(x), 3), reduce("sum", x, [1, 2])]

    kernels = check(model, normal(1, 19, 19, 20)).program.kernels
    assert all(threads <= 16 and shared_bytes <= 4096 for _, threads, shared_bytes, _ in kernels)


def test_groups_shrink_to_what_the_driver_allows_a_kernel(monkeypatch, conv, normal):
    """A kernel that needs many registers gets fewer threads than the device's most."""
    compiler, layer, x = gpu_compiler("opencl"), conv(20, 70, (3, 3)), normal(1, 19, 19, 20)
    monkeypatch.setattr("pyopencl.Kernel.get_work_group_info", lambda *arguments: 20)
    guarded = Guarded(compiler, lambda x: [softmax(layer(x) * 2, 3), reduce("sum", x, [1, 2])], x)
    guarded.check(x)
    assert max(threads for _, threads, _, _ in guarded.program.kernels) == 16


@pytest.mark.parametrize(
    ("function", "x", "reason"),
    [
        ("neg", np.zeros(3), "no float64"),
        ("sin", np.zeros(3, "f"), "no float64"),
        ("neg", np.zeros(1 << 19, "f"), "too large"),
    ],
)
def test_refusals_give_the_reason(compiler, function, x, reason):
    assert reason in GpuCompiler(compiler).unsupported_reason(apply(function, constant(x)).producer)


def test_sizes_beyond_32_bits_are_an_error(check, normal, monkeypatch):
    guarded = check(lambda x: -x, normal(5), dynamic_axes=(0,))
    monkeypatch.setattr("nnjit.devices.calls.MOST_ELEMENTS", 10)
    with pytest.raises(BackendError, match="smaller batch"):
        guarded.run(normal(11))
