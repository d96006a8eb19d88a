"""Tensors, and descriptions of them."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from nnjit import InputError, TensorInfo, UnsupportedError, dlpack
from nnjit.compat.onnxruntime.cuda import CudaTensor
from nnjit.lazy import cached_property
from nnjit.types import Array, DType

_DEFAULT_STREAM = 1
"""DLPack's number for it."""
_ONNX_TYPE_NAMES = {
    "float32": "float",
    "float64": "double",
    "object": "string",
    "float4_e2m1fn": "float4e2m1",
    "float8_e8m0fnu": "float8e8m0",
}


def _element_name(dtype: DType) -> str:
    return _ONNX_TYPE_NAMES.get(dtype.name, dtype.name.replace("_", ""))


def _type_name(dtype: DType) -> str:
    return f"tensor({_element_name(dtype)})"


@cache
def dtype_named(type_name: str) -> DType:
    """Return the element type of a `NodeArg`'s type, such as "tensor(float)"."""
    from onnx.helper import get_all_tensor_dtypes

    for dtype in map(as_dtype, get_all_tensor_dtypes()):
        if _type_name(dtype) == type_name:
            return dtype
    raise InputError(f"{type_name!r} is not the type of a tensor")


def as_dtype(element_type: Any) -> DType:
    """From a NumPy type, or from ONNX's number for one."""
    if isinstance(element_type, int):
        from onnx.helper import tensor_dtype_to_np_dtype

        return np.dtype(tensor_dtype_to_np_dtype(element_type))
    return np.dtype(element_type)  # type: ignore[no-any-return]


def cuda_number(device_type: str, device_id: int) -> int | None:
    """Return the number of the CUDA device that is meant, or `None` for the host."""
    if device_type.lower() not in ("cpu", "cuda"):
        raise UnsupportedError(f"an OrtValue can lie on 'cpu' or 'cuda', not on {device_type!r}")
    return device_id if device_type.lower() == "cuda" else None


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]

    @staticmethod
    def _of(info: TensorInfo, sizes: Mapping[str, int]) -> NodeArg:
        type, labels = _type_name(info.dtype), dict(enumerate(info.dim_names))
        shape = [
            sizes.get(label, label) if size is None and (label := labels.get(axis)) else size
            for axis, size in enumerate(info.shape or ())
        ]
        if info.map_types:
            type = f"map({_element_name(info.map_types[0])},{_type_name(info.map_types[1])})"
        if info.kind in ("sequence", "map sequence"):
            type, shape = f"seq({type})", []
        return NodeArg(info.name, f"optional({type})" if info.optional else type, shape)


class OrtValue:
    """A result or an input. On the host it shares the memory of the array that it is made from."""

    def __init__(self, content: Array | CudaTensor | list[Array] | None) -> None:
        self._content = content

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        return cls._on(np.asarray(numpy_obj, order="C"), cuda_number(device_type, device_id))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> OrtValue:
        return cls(data.view(as_dtype(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls._on(np.zeros(shape, as_dtype(element_type)), cuda_number(device_type, device_id))

    @classmethod
    def from_dlpack(cls, data: Any) -> OrtValue:
        kind, number = data.__dlpack_device__()
        if kind != dlpack.CUDA:
            return cls.ortvalue_from_numpy(dlpack.host_array(data))
        tensor = dlpack.export(data, stream=_DEFAULT_STREAM)
        if tensor.strides:
            raise InputError(f"a device tensor must be contiguous, but its strides are {[*tensor.strides]}")
        return cls(CudaTensor(tensor.shape, tensor.dtype, number, tensor.address, owner=tensor))

    def numpy(self) -> Array:
        """Return the tensor itself if it is on the host, and else a copy."""
        return np.asarray(self._tensor())

    def update_inplace(self, data: Array | OrtValue) -> None:
        source, target = data._tensor() if isinstance(data, OrtValue) else np.asarray(data), self._tensor()
        if source.size != target.size or source.dtype != target.dtype:
            raise RuntimeError(
                f"cannot update {target.dtype}{self.shape()} from {source.dtype}{[*source.shape]}"
            )
        if isinstance(target, CudaTensor):
            target.fill(source)
        else:
            target[...] = np.asarray(source).reshape(target.shape)

    def shape(self) -> list[int]:
        return list(self._tensor().shape)

    def data_type(self) -> str:
        return _type_name(self._tensor().dtype)

    def element_type(self) -> int:
        from onnx.helper import np_dtype_to_tensor_dtype

        return int(np_dtype_to_tensor_dtype(self._tensor().dtype))

    def data_ptr(self) -> int:
        tensor = self._tensor()
        return tensor.address if isinstance(tensor, CudaTensor) else tensor.ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self._tensor().nbytes

    def device_name(self) -> str:
        return "cuda" if isinstance(self._content, CudaTensor) else "cpu"

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return isinstance(self._content, np.ndarray | CudaTensor)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list) and not any(isinstance(item, dict) for item in self._content)

    def is_sparse_tensor(self) -> bool:
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> object:
        return self._tensor().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor().__dlpack_device__()

    @classmethod
    def _on(cls, content: Any, device: int | None) -> OrtValue:
        """Return a value on a CUDA device, or on the host. Only tensors of numbers can be on a device."""
        if device is None or not isinstance(content, np.ndarray) or content.dtype.hasobject:
            return cls(content)
        tensor = CudaTensor(content.shape, content.dtype, device)
        tensor.fill(content)
        return cls(tensor)

    @classmethod
    def _at(cls, address: int, shape: Sequence[int], element_type: Any, device: int | None) -> OrtValue:
        """Return a value over the caller's memory."""
        dtype = as_dtype(element_type)
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes and not address:
            raise InputError("buffer_ptr is null")
        if device is not None:
            return cls(CudaTensor(shape, dtype, device, address))
        return cls(np.ndarray(shape, dtype, memoryview((ctypes.c_byte * nbytes).from_address(address))))

    def _tensor(self) -> Array | CudaTensor:
        if not isinstance(self._content, np.ndarray | CudaTensor):
            raise InputError("this OrtValue holds no tensor")
        return self._content

    def _is_usable_on(self, device: int | None) -> bool:
        """Say whether a session on that CUDA device, or on the host alone, can reach this value."""
        return not isinstance(self._content, CudaTensor) or self._content.number == device

    def _usable_on(self, device: int | None) -> Any:
        return self._content if self._is_usable_on(device) else self.numpy()

    @cached_property
    def _place(self) -> tuple[Any, ...] | None:
        """What two values have in common if they are the same tensor of numbers."""
        if not self.is_tensor() or (tensor := self._tensor()).dtype.hasobject:
            return None
        return self.data_ptr(), tensor.shape, tensor.dtype
