"""The backends that kernel tests run on, by name: each target of the `cpu` backend, and each GPU backend."""

import os
from contextlib import contextmanager

import pytest

from nnjit.devices.cuda.backend import CudaBackend
from nnjit.devices.opencl.backend import OpenClBackend
from nnjit.errors import BackendError
from nnjit.host import runnable_targets
from nnjit.runtime.backends import CpuBackend
from tests.arm import emulator

# Each of the tests' kernels runs once or twice, so PoCL would spend longer optimising it than running it.
if os.environ.get("NNJIT_SLOW") != "1":
    os.environ.setdefault("POCL_EXTRA_BUILD_FLAGS", "-cl-opt-disable")
    os.environ.setdefault("POCL_WORK_GROUP_METHOD", "loops")

CPU_TARGETS = [target.name for target in runnable_targets()] + list(emulator.CORES if emulator.FOLDER else ())
GPU_BACKENDS = {"cuda": CudaBackend, "opencl": OpenClBackend}

_LESSER = [target.name for target in runnable_targets()][1:]
on_the_best_target = pytest.mark.parametrize(
    "compiler",
    [pytest.param(name, marks=[pytest.mark.slow] * (name in _LESSER)) for name in CPU_TARGETS],
    indirect=True,
)
"""For breadth: this machine's other targets join in only with NNJIT_SLOW=1."""


def gpu_compiler(name):
    """Skips the test if the backend does not work here, unless NNJIT_REQUIRE lists it."""
    try:
        return GPU_BACKENDS[name]()
    except BackendError as error:
        if name in os.environ.get("NNJIT_REQUIRE", "").split(","):
            raise
        pytest.skip(f"{name}: {error}")


@contextmanager
def open_compiler(name):
    """`name` is a GPU backend, or a target of the `cpu` backend."""
    cpu_compiler = emulator.EmulatedBackend if emulator.FOLDER and name in emulator.CORES else CpuBackend
    compiler = gpu_compiler(name) if name in GPU_BACKENDS else cpu_compiler(name)
    yield compiler
    compiler.close()
