"""Element types and stored tensors, inside the file or beside it."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from nnjit import limits
from nnjit.errors import ModelError, UnsupportedError, require
from nnjit.formats.model import Folder
from nnjit.graph import Array, DType


def element_type(code: int) -> DType:
    if code in (TensorProto.COMPLEX64, TensorProto.COMPLEX128):
        raise UnsupportedError("complex tensors are not implemented")
    try:
        return np.dtype(helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ModelError(f"{code} is not an element type that the installed onnx package knows") from None


def check_size(shape: Sequence[int], dtype: DType, subject: str) -> None:
    """Refuse a shape that is beyond the limits. An empty tensor's other axes still make strides."""
    limits.RANK.check(len(shape), subject)
    require(min(shape, default=0) >= 0, f"{subject} has a negative size in {list(shape)}")
    limits.TENSOR_BYTES.check(math.prod(filter(None, shape)) * dtype.itemsize, subject)


class Storage:
    """Decodes one model's tensors. It reads each external file once, and only inside `folder`."""

    def __init__(self, folder: Folder = None) -> None:
        self._folder = folder
        self._contents: dict[Path, Array] = {}
        self.files: dict[Path, None] = {}
        """The external files as the model names them, before links are followed."""

    def dense(self, tensor: TensorProto) -> Array:
        subject, dtype = f"tensor {tensor.name!r}", element_type(tensor.data_type)
        check_size(tensor.dims, dtype, subject)
        try:
            is_external = tensor.data_location == TensorProto.EXTERNAL
            array = self._external(tensor, dtype) if is_external else numpy_helper.to_array(tensor)
        except (ValueError, TypeError) as error:
            raise ModelError(f"the data of {subject} is not {dtype}{list(tensor.dims)}: {error}") from error
        array = np.asarray(array.view(np.uint8) != 0) if dtype == np.bool_ else np.require(array, None, "A")
        array.flags.writeable = False
        return array

    def sparse(self, tensor: SparseTensorProto) -> Array:
        values, indices, shape = self.dense(tensor.values), self.dense(tensor.indices), tuple(tensor.dims)
        subject = f"sparse tensor {tensor.values.name!r}"
        check_size(shape, values.dtype, subject)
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
        content, offset = self._read(entries.get("location", "")), int(entries.get("offset", 0))
        length = int(entries.get("length", 0)) or math.prod(tensor.dims) * dtype.itemsize
        inside = 0 <= offset <= len(content) and length >= 0
        require(inside and dtype.kind != "O", f"tensor {tensor.name!r} lies outside its external file")
        data = content[offset : offset + length]
        if dtype.kind in "biuf" and sys.byteorder == "little":
            return data.view(dtype).reshape(tensor.dims)
        packed = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data.tobytes())
        return numpy_helper.to_array(packed)

    def _read(self, location: str) -> Array:
        subject = f"the external data {location!r}"
        if self._folder is None:
            raise ModelError(f"{subject} cannot be found from bytes: load the model by its path")
        if not isinstance(self._folder, Path):
            return np.frombuffer(self._folder[Path(location).as_posix()], np.uint8)
        named = self._folder / location
        try:
            path = named.resolve()
            if Path(location).anchor or not path.is_relative_to(self._folder.resolve()):
                raise ModelError(
                    f"{subject} leads outside the model's folder, by its path or by a link. "
                    "Copy the model and its data into one folder as plain files."
                )
            require(path.is_file(), f"{subject} is not a file in the model's folder {self._folder}")
            if path not in self._contents:
                limits.TENSOR_BYTES.check(path.stat().st_size, subject)
                self._contents[path] = np.fromfile(path, np.uint8)
        except (OSError, RuntimeError) as error:
            raise ModelError(f"{subject} cannot be read: {error}") from error
        self.files[named] = None
        return self._contents[path]
