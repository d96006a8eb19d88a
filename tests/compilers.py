"""The compilers that tests run on, by name."""

import os
from contextlib import contextmanager

import pytest

from nnjit.backends.cpu import CpuCompiler
from nnjit.backends.gpu import CudaCompiler, OpenClCompiler
from nnjit.errors import BackendError

GPU_BACKENDS = {"cuda": CudaCompiler, "opencl": OpenClCompiler}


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
    compiler = gpu_compiler(name) if name in GPU_BACKENDS else CpuCompiler(name)
    yield compiler
    compiler.close()
