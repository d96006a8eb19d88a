"""Element types and stored tensors, inside the file or beside it."""

from __future__ import annotations

import math
import re
from typing import TYPE_CHECKING

import numpy as np

from nnjit import limits
from nnjit.compiler.formats.mistakes import refuse_placeholder
from nnjit.compiler.formats.model import ExternalData
from nnjit.compiler.formats.onnx.schema import EXTERNAL
from nnjit.compiler.formats.onnx.wire import OWN_FILE
from nnjit.compiler.graph import Array, DType
from nnjit.errors import ModelError, UnsupportedError, require
from nnjit.lazy import importing

if TYPE_CHECKING:
    from onnx import SparseTensorProto, TensorProto

_NUMPY_TYPES = {
    1: ("float32", "float"),
    2: ("uint8", "int32"),
    3: ("int8", "int32"),
    4: ("uint16", "int32"),
    5: ("int16", "int32"),
    6: ("int32", "int32"),
    7: ("int64", "int64"),
    8: ("object", "string"),
    9: ("bool", "int32"),
    10: ("float16", "int32"),
    11: ("float64", "double"),
    12: ("uint32", "uint64"),
    13: ("uint64", "uint64"),
}
"""Each with the type of the field that may list its elements. Only other types need the `onnx` package."""
_COMPLEX_TYPES = (14, 15)


def element_type(code: int) -> DType:
    if code in _NUMPY_TYPES:
        return np.dtype(_NUMPY_TYPES[code][0])
    if code in _COMPLEX_TYPES:
        raise UnsupportedError("complex tensors are not implemented")
    with importing:
        from onnx import helper

    try:
        return np.dtype(helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ModelError(f"{code} is not an element type that the installed onnx package knows") from None


class Storage:
    """Decodes one model's tensors. It reads each external file once."""

    def __init__(self, external: ExternalData = None, own_file: bytes | memoryview = b"") -> None:
        self._source, self._own_file = external, np.frombuffer(own_file, np.uint8)
        self.files: dict[str, Array] = {}
        """The content of each file of external data, by the model's name for it."""

    def dense(self, tensor: TensorProto) -> Array:
        subject, dtype = f"tensor {tensor.name!r}", element_type(tensor.data_type)
        _check_shape(tuple(tensor.dims), dtype, subject)
        try:
            is_external = tensor.data_location == EXTERNAL
            array = _decode(tensor, dtype, self._external(tensor, dtype) if is_external else None)
        except (ValueError, TypeError) as error:
            raise ModelError(f"the data of {subject} is not {dtype}{list(tensor.dims)}: {error}") from error
        if dtype == np.bool_:
            array = np.asarray(array.view(np.uint8) != 0)
        array.flags.writeable = False
        return array

    def sparse(self, tensor: SparseTensorProto) -> Array:
        values, indices, shape = self.dense(tensor.values), self.dense(tensor.indices), tuple(tensor.dims)
        subject = f"sparse tensor {tensor.values.name!r}"
        _check_shape(shape, values.dtype, subject)
        limits.FOLDED_BYTES.check(math.prod(shape) * values.itemsize, subject)
        array = np.zeros(shape, values.dtype)
        try:
            where = np.unravel_index(indices, shape) if indices.ndim == 1 else tuple(indices.T)
            array.flat[np.ravel_multi_index(where, shape)] = values.reshape(len(indices))
        except (ValueError, TypeError) as error:
            raise ModelError(f"the indices of {subject} do not fit it: {error}") from error
        return array

    def _external(self, tensor: TensorProto, dtype: DType) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = entries.get("location", ""), int(entries.get("offset", 0))
        length = int(entries.get("length", 0)) or -(-math.prod(tensor.dims) * _bits(dtype) // 8)
        is_valid = min(offset, length) >= 0 and dtype.kind != "O"
        require(is_valid, f"tensor {tensor.name!r} lies outside its external file")
        subject = f"the external data {location!r}"
        content = self._read(location, subject)
        refuse_placeholder(content.data, subject)
        require(
            offset + length <= len(content),
            f"{subject} is cut short: it has {len(content):,} bytes, and tensor {tensor.name!r} "
            f"needs {offset + length:,}. Download it again.",
        )
        return content[offset : offset + length]

    def _read(self, location: str, subject: str) -> Array:
        if location == OWN_FILE:
            return self._own_file
        if self._source is None:
            raise ModelError(f"{subject} cannot be found from a model in memory: load the model by its path")
        if location not in self.files:
            self.files[location] = np.frombuffer(self._source(location), np.uint8)
        return self.files[location]


def _bits(dtype: DType) -> int:
    """Return the width of an element in the file, where types narrower than a byte are packed."""
    width = re.search(r"\d+", dtype.name)
    return int(width[0]) if width else 8


def _check_shape(shape: tuple[int, ...], dtype: DType, subject: str) -> None:
    limits.check_tensor(shape, dtype.itemsize, subject)
    require(min(shape, default=0) >= 0, f"{subject} has a negative size in {list(shape)}")


def _decode(tensor: TensorProto, dtype: DType, external: Array | None) -> Array:
    """The elements, from the `external` bytes, the tensor's own bytes or its list."""
    if tensor.data_type not in _NUMPY_TYPES:
        return _decode_narrow(tensor, external)
    list_type = _NUMPY_TYPES[tensor.data_type][1]
    listed = getattr(tensor, f"{list_type}_data")
    if dtype.kind == "O":
        elements = np.array([string.decode() for string in listed], object)
    elif external is not None or tensor.HasField("raw_data"):
        raw = np.frombuffer(tensor.raw_data, np.uint8) if external is None else external
        elements = raw.view(dtype.newbyteorder("<")).astype(dtype, copy=False)
    elif dtype == np.float16:
        elements = np.array(listed, list_type).astype(np.uint16).view(dtype)  # The list holds their bits.
    else:
        elements = np.array(listed, dtype if dtype.kind == "f" else list_type).astype(dtype, copy=False)
    return elements.reshape(tensor.dims)


def _decode_narrow(tensor: TensorProto, external: Array | None) -> Array:
    with importing:
        from onnx import TensorProto, numpy_helper

    if external is None:
        return numpy_helper.to_array(TensorProto.FromString(tensor.SerializeToString()))
    return numpy_helper.to_array(
        TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=external.tobytes())
    )
