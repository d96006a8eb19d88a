"""Generates kernels for CUDA and OpenCL, as C source.

`support` accepts nodes, `kernels` says which module lowers each, and `lowering` makes the steps.
"""
