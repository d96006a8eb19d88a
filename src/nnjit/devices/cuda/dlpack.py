"""Reads the description of a DLPack tensor."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np

from nnjit.compiler.graph import DType
from nnjit.errors import InputError

CUDA = 2
"""DLPack's number for this kind of device."""
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BOOL = 6

_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("kind", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset", ctypes.c_uint64),
    )


class Description(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    """In elements; `None` if the tensor is dense."""
    dtype: DType


def describe(capsule: Any) -> Description:
    """The capsule stays unclaimed, so it keeps the memory alive and lets go of it when it is dropped."""
    tensor = _Tensor.from_address(_pointer_in(capsule, b"dltensor"))
    shape = tuple(tensor.shape[: tensor.rank])
    strides = tuple(tensor.strides[: tensor.rank]) if tensor.strides else None
    dense = 1
    for size, stride in zip(reversed(shape), reversed(strides or ()), strict=False):
        if size != 1 and stride != dense and 0 not in shape:
            break
        dense *= size
    else:
        strides = None
    return Description(tensor.data + tensor.offset, shape, strides, _dtype(tensor))


def _dtype(tensor: _Tensor) -> DType:
    if tensor.lanes != 1 or tensor.bits < 8 or (tensor.kind not in _KINDS and tensor.kind != _BOOL):
        raise InputError(f"DLPack's element type {tensor.kind} of {tensor.bits} bits is not supported")
    if _KINDS.get(tensor.kind) == "bfloat":
        import ml_dtypes  # noqa: F401 - it teaches NumPy the name
    return np.dtype("bool" if tensor.kind == _BOOL else f"{_KINDS[tensor.kind]}{tensor.bits}")
