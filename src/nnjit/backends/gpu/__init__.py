"""The `cuda` and `opencl` backends: one kernel generator, and a driver for each."""

from nnjit.backends.gpu.cuda.compiler import CudaCompiler
from nnjit.backends.gpu.opencl.compiler import OpenClCompiler

__all__ = ["CudaCompiler", "OpenClCompiler"]
