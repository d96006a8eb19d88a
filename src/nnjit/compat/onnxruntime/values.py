"""Tensors, and descriptions of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnjit import InputError, TensorInfo, UnsupportedError, dlpack
from nnjit.types import Array, DType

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


def as_dtype(element_type: Any) -> DType:
    """From a NumPy type, or from ONNX's number for one."""
    if isinstance(element_type, int):
        from onnx.helper import tensor_dtype_to_np_dtype

        return np.dtype(tensor_dtype_to_np_dtype(element_type))
    return np.dtype(element_type)  # type: ignore[no-any-return]


def require_host(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise UnsupportedError(
            f"an OrtValue cannot lie on {device_type!r}. Use nnjit's own Network.import_buffer"
        )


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
    """A result or an input on the host. It shares the memory of the array that it is made from."""

    def __init__(self, content: Array | list[Array] | None) -> None:
        self._content = content

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        require_host(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> OrtValue:
        return cls(data.view(as_dtype(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        require_host(device_type)
        return cls(np.zeros(shape, as_dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any) -> OrtValue:
        return cls.ortvalue_from_numpy(dlpack.host_array(data))

    def numpy(self) -> Array:
        if not isinstance(self._content, np.ndarray):
            raise InputError("this OrtValue holds no tensor")
        return self._content

    def update_inplace(self, data: Array | OrtValue) -> None:
        source, target = np.asarray(data), self.numpy()
        if source.size != target.size or source.dtype != target.dtype:
            raise RuntimeError(
                f"cannot update {target.dtype}{self.shape()} from {source.dtype}{[*source.shape]}"
            )
        target[...] = source.reshape(target.shape)

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        return _type_name(self.numpy().dtype)

    def element_type(self) -> int:
        from onnx.helper import np_dtype_to_tensor_dtype

        return int(np_dtype_to_tensor_dtype(self.numpy().dtype))

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return isinstance(self._content, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list) and not any(isinstance(item, dict) for item in self._content)

    def is_sparse_tensor(self) -> bool:
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> object:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()
