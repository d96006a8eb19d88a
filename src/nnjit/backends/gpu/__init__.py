"""The `cuda` and `opencl` backends: one kernel generator, and a driver for each.

At a build, `support` accepts nodes and `lowering` makes steps of them: `operands`, `precision` and `tiling`
decide how, and `kernels` writes their C. At a run, `calls` sizes the steps, and `cuda` or `opencl` launches.
"""

from nnjit.backends.gpu.cuda.compiler import CudaCompiler
from nnjit.backends.gpu.opencl.compiler import OpenClCompiler

__all__ = ["CudaCompiler", "OpenClCompiler"]
