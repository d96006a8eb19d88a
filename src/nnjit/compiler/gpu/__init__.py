"""The `cuda` and `opencl` backends: one kernel generator, and a driver for each.

At a build, `support` accepts nodes and `lowering` makes steps of them: `operands`, `precision` and `tiling`
decide how, and `kernels` writes their C. At a run, `calls` sizes the steps, and `cuda` or `opencl` launches.
"""

from nnjit.compiler.gpu.cuda import CudaCompiler
from nnjit.compiler.gpu.opencl import OpenClCompiler

__all__ = ["CudaCompiler", "OpenClCompiler"]
