"""Generates kernels for CUDA and OpenCL, as C source.

`support` accepts nodes, `kernels` says which module lowers each, and `lowering` makes the steps. For layers,
`operands`, `precision` and `tiling` decide how, and the `persistent` kernels serve compute capability 9.0.
"""
