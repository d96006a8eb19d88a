"""Tensors of other libraries, through DLPack."""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from nnjit.errors import InputError
from nnjit.lazy import importing
from nnjit.types import Array, DType

CUDA = 2
"""DLPack's number for this kind of device."""
HOST = (1, 3, 11)
"""Its numbers for the host's memory: plain, pinned by CUDA, and pinned by ROCm."""

_VERSION = (1, 0)
_READ_ONLY, _IS_COPIED = 1, 2
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BFLOAT, _BOOL = 4, 6

_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))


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


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


class Exported(NamedTuple):
    capsule: Any
    """It stays unclaimed, so it keeps the memory alive and lets go of it when it is dropped."""
    device_type: int
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    """In elements; `None` if the tensor is dense."""
    dtype: DType
    is_read_only: bool
    """Whether the producer forbids writes, or would not see them. Before DLPack 1.0 none could say so."""


def export(source: Any, **options: Any) -> Exported:
    """Ask `source` for its tensor. The options go to its `__dlpack__`."""
    try:
        capsule = source.__dlpack__(max_version=_VERSION, **options)
    except TypeError:  # A producer from before DLPack 1.0.
        capsule = source.__dlpack__(**options)
    if (name := _name_of(capsule)) == b"dltensor_versioned":
        versioned = _Versioned.from_address(_pointer_in(capsule, name))
        if versioned.version[0] != _VERSION[0]:
            raise InputError(f"version {versioned.version[0]} of DLPack is not supported")
        tensor, is_read_only = versioned.tensor, bool(versioned.flags & (_READ_ONLY | _IS_COPIED))
    else:
        tensor, is_read_only = _Tensor.from_address(_pointer_in(capsule, b"dltensor")), False
    shape = tuple(tensor.shape[: tensor.rank])
    strides = tuple(tensor.strides[: tensor.rank]) if tensor.strides else None
    dense = 1
    for size, stride in zip(reversed(shape), reversed(strides or ()), strict=False):
        if size != 1 and stride != dense and 0 not in shape:
            break
        dense *= size
    else:
        strides = None
    address = tensor.data + tensor.offset
    return Exported(capsule, tensor.device[0], address, shape, strides, _dtype(tensor), is_read_only)


def host_array(source: Any) -> Array:
    """Return an array over the memory of a tensor on the host.

    `numpy.from_dlpack` lacks bfloat16, and gives read-only arrays unless NumPy and the producer are both new.
    """
    tensor = export(source)
    if tensor.device_type not in HOST:
        raise InputError(f"a tensor on DLPack's device type {tensor.device_type} is not in the host's memory")
    shape, strides, dtype = tensor.shape, tensor.strides, tensor.dtype
    if 0 in shape:  # Its address may be null.
        return np.empty(shape, dtype)
    interface = {
        "version": 3,
        "data": (tensor.address, tensor.is_read_only),
        "shape": shape,
        "strides": strides and tuple(stride * dtype.itemsize for stride in strides),
        "typestr": f"|V{dtype.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor)).view(dtype)


def capsule(
    owner: object, address: int, shape: tuple[int, ...], dtype: DType, device: tuple[int, int]
) -> object:
    """Return a capsule for a dense tensor on any device, which keeps `owner` alive.

    NumPy makes it, from an array that is never read, and only the device and bfloat16's kind are changed.
    """
    is_bfloat = dtype.name == "bfloat16"
    typestr = "=u2" if is_bfloat else dtype.str
    interface = {"version": 3, "data": (address, False), "shape": shape, "typestr": typestr}
    made = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).__dlpack__()
    tensor = _Tensor.from_address(_pointer_in(made, b"dltensor"))
    tensor.device[:], tensor.kind = device, _BFLOAT if is_bfloat else tensor.kind
    return made


def _dtype(tensor: _Tensor) -> DType:
    if tensor.lanes != 1 or tensor.bits < 8 or (tensor.kind not in _KINDS and tensor.kind != _BOOL):
        raise InputError(f"DLPack's element type {tensor.kind} of {tensor.bits} bits is not supported")
    if _KINDS.get(tensor.kind) == "bfloat":
        with importing:
            import ml_dtypes  # noqa: F401 - it teaches NumPy the name
    return np.dtype("bool" if tensor.kind == _BOOL else f"{_KINDS[tensor.kind]}{tensor.bits}")
