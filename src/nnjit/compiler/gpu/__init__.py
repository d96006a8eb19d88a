"""Generates kernels for CUDA and OpenCL, as C source.

`support` accepts nodes and `lowering` makes steps of them. `operands`, `precision` and `tiling` decide how.
"""
