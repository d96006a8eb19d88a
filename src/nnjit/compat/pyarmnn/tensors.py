"""Tensors, their descriptions, and the lists of them that a run takes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

import nnjit
from nnjit.types import Array, DType

_DTYPES = ("float16", "float32", "uint8", "int32", "bool", "int16", "int8", "int8", "bfloat16", "int64")
"""By Arm NN's number for the type. Of the two for int8, tensors from a model get the asymmetric one."""


class TensorShape(tuple[int, ...]):
    def GetNumDimensions(self) -> int:
        return len(self)

    def GetNumElements(self) -> int:
        return math.prod(self)


@dataclass(init=False)
class TensorInfo:
    """Made from a shape and the other fields, or as a copy of another."""

    _shape: TensorShape
    _type: int
    _scale: float
    _offset: int
    _is_constant: bool

    def __init__(
        self,
        shape: Iterable[int] | TensorInfo = (),
        dataType: int = _DTYPES.index("float32"),
        quantizationScale: float = 1.0,
        quantizationOffset: int = 0,
        isConstant: bool = False,
    ) -> None:
        if isinstance(shape, TensorInfo):
            vars(self).update(vars(shape))
            return
        self._shape, self._type, self._is_constant = TensorShape(shape), dataType, isConstant
        self._scale, self._offset = quantizationScale, quantizationOffset

    @staticmethod
    def _of(info: nnjit.TensorInfo, shape: Sequence[int]) -> TensorInfo:
        numbers = {name: number for number, name in enumerate(_DTYPES)}
        if info.dtype.name not in numbers:
            raise RuntimeError(f"Arm NN has no type for {info.name!r}, which is {info.dtype}")
        quantization = info.quantization or nnjit.Quantization(1.0)
        scale, offset = np.ravel(quantization.scale)[0], np.ravel(quantization.zero_point)[0]
        return TensorInfo(tuple(shape), numbers[info.dtype.name], float(scale), int(offset))

    @property
    def _dtype(self) -> DType:
        return np.dtype(_DTYPES[self._type])

    def GetShape(self) -> TensorShape:
        return self._shape

    def SetShape(self, newShape: Iterable[int]) -> None:
        self._shape = TensorShape(newShape)

    def GetNumDimensions(self) -> int:
        return self.GetShape().GetNumDimensions()

    def GetNumElements(self) -> int:
        return self.GetShape().GetNumElements()

    def GetNumBytes(self) -> int:
        return self.GetNumElements() * self._dtype.itemsize

    def GetDataType(self) -> int:
        return self._type

    def SetDataType(self, type: int) -> None:
        self._type = type

    def GetQuantizationScale(self) -> float:
        return self._scale

    def SetQuantizationScale(self, scale: float) -> None:
        self._scale = scale

    def GetQuantizationOffset(self) -> int:
        return self._offset

    def SetQuantizationOffset(self, offset: int) -> None:
        self._offset = offset

    def IsQuantized(self) -> bool:
        return self._dtype.name in ("uint8", "int8", "int16")

    def IsTypeSpaceMatch(self, other: TensorInfo) -> bool:
        is_same_scale = (self._scale, self._offset) == (other._scale, other._offset)
        return self._type == other._type and (is_same_scale or not self.IsQuantized())

    def SetConstant(self, IsConstant: bool = True) -> None:
        self._is_constant = IsConstant

    def IsConstant(self) -> bool:
        return self._is_constant


Binding = tuple[int, TensorInfo]


class BaseTensor:
    def __init__(self, info: TensorInfo, memory: Array) -> None:
        self._info, self._memory = info, memory

    @property
    def _shaped(self) -> Array:
        return self._memory.reshape(self._info.GetShape())

    def get_memory_area(self) -> Array:
        return self._memory

    def GetInfo(self) -> TensorInfo:
        return self._info

    def GetShape(self) -> TensorShape:
        return self._info.GetShape()

    def GetDataType(self) -> int:
        return self._info.GetDataType()

    def GetNumDimensions(self) -> int:
        return self._info.GetNumDimensions()

    def GetNumElements(self) -> int:
        return self._info.GetNumElements()

    def GetNumBytes(self) -> int:
        return self._info.GetNumBytes()


class ConstTensor(BaseTensor):
    """An input. The array may have any shape with the right number of elements.

    Made from another tensor, it shares that one's memory.
    """

    def __init__(self, info: TensorInfo | BaseTensor, array: Array | None = None) -> None:
        if isinstance(info, BaseTensor):
            array, info = info._memory, info._info
        if not isinstance(array, np.ndarray) or array.dtype != info._dtype:
            raise TypeError(
                f"the data must be an array of {info._dtype}, got {getattr(array, 'dtype', type(array))}"
            )
        if array.size != info.GetNumElements():
            raise ValueError(
                f"the shape {list(info.GetShape())} needs {info.GetNumElements()} elements, got {array.size}"
            )
        super().__init__(info, np.ascontiguousarray(array))


class Tensor(BaseTensor):
    """An output, which each run fills in place. Made from another, it shares that one's memory."""

    def __init__(self, info: TensorInfo | Tensor) -> None:
        if isinstance(info, Tensor):
            super().__init__(info._info, info._memory)
        else:
            super().__init__(info, np.zeros(info.GetNumElements(), info._dtype))


def make_input_tensors(
    inputs_binding_info: Sequence[Binding], input_data: Sequence[Array]
) -> list[tuple[int, ConstTensor]]:
    if len(inputs_binding_info) != len(input_data):
        raise ValueError(f"there are {len(inputs_binding_info)} bindings, but {len(input_data)} arrays")
    return [
        (id, ConstTensor(info, array))
        for (id, info), array in zip(inputs_binding_info, input_data, strict=True)
    ]


def make_output_tensors(outputs_binding_info: Sequence[Binding]) -> list[tuple[int, Tensor]]:
    return [(id, Tensor(info)) for id, info in outputs_binding_info]


def workload_tensors_to_ndarray(workload_tensors: Sequence[tuple[int, BaseTensor]]) -> list[Array]:
    return [tensor._shaped for _, tensor in workload_tensors]
