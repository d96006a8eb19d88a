"""Arrays as people have them, turned into arrays as kernels want them, and back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from nnjit.compiler.formats.model import Quantization
from nnjit.compiler.graph import Array, DType, integer_range, is_float, is_integer
from nnjit.devices import dlpack
from nnjit.errors import InputError

DENSE = 0x101
"""NumPy's flags for C order and element alignment."""


def as_array(given: Any, dtype: DType, what: str) -> Array:
    """`given` as an array, with no copy if it has memory of its own. Python's numbers become `dtype`."""
    if type(given) is np.ndarray:
        return given
    try:
        if hasattr(given, "__array__") or hasattr(given, "__array_interface__"):
            return np.asarray(given)
        if hasattr(given, "__dlpack__"):
            return dlpack.host_array(given)
        array = np.asarray(given, object if dtype.hasobject else None)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise InputError(f"{what} cannot be read as an array: {error}") from error
    if array.dtype not in (np.bool_, np.int64, np.uint64, np.float64):
        return array
    with np.errstate(all="ignore"):
        typed = array.astype(dtype)
    if not is_float(dtype) and not np.array_equal(typed, array):
        raise InputError(f"{what} must be {dtype.name}, which cannot hold all of the numbers given")
    return typed


def as_maps(given: Any, is_sequence: bool, what: str) -> Array:
    """A copy of a dict, or of a list of dicts, as an array of objects."""
    maps = given if is_sequence else [given]
    if not isinstance(maps, list | tuple) or not all(isinstance(item, Mapping) for item in maps):
        wanted = "a list of dicts" if is_sequence else "a dict"
        raise InputError(f"{what} must be {wanted}, got {type(given).__name__}")
    return np.array([*map(dict, maps)], object).reshape(-1 if is_sequence else ())


def is_convertible(source: DType, target: DType) -> bool:
    return source == target or _family(source) == _family(target)


def convert(array: Array, dtype: DType, what: str) -> Array:
    """A dense array of `dtype`: `array` itself if it is one."""
    if not is_convertible(array.dtype, dtype):
        raise InputError(f"{what} must be {dtype.name}, got {array.dtype.name}. Convert it with astype.")
    if dtype.hasobject:
        array = array.astype(object, copy=False)
        if not all(isinstance(item, str | bytes) for item in array.flat):
            raise InputError(f"{what} must hold strings")
    if array.dtype == dtype:
        return array if array.flags.num & DENSE == DENSE else array.copy()
    if is_integer(dtype) and array.size:
        low, high = integer_range(dtype)
        array = array if array.dtype.kind in "iu" else array.astype(np.int8)
        if outside := [n for n in (int(array.min()), int(array.max())) if not low <= n <= high]:
            raise InputError(f"{what} must be {dtype.name}, which cannot hold {outside[0]}")
    elif is_float(dtype) and array.itemsize <= 2 and dtype.itemsize <= 2:
        array = array.astype(np.float32)  # The narrow types do not all convert to each other.
    with np.errstate(over="ignore"):
        return array.astype(dtype, order="C")


def why_not_in_place(array: Array, dtype: DType) -> str:
    """Empty if a kernel can use `array` as it is."""
    if array.dtype != dtype:
        return f"it is {array.dtype}, not {dtype}" if array.dtype.isnative else "its byte order is not native"
    if not array.flags.c_contiguous:
        return "it is not contiguous"
    return "" if array.flags.aligned else "it is misaligned"


def as_quantization(given: Any) -> Quantization | None:
    """From a `Quantization`, or a tuple of its fields."""
    if given is None:
        return None
    try:
        found = given if isinstance(given, Quantization) else Quantization(*given)
        is_valid = bool(np.all(np.isfinite(found.scale) & (np.asarray(found.scale) > 0)))
    except TypeError:
        is_valid = False
    if not is_valid:
        raise InputError(f"quantization must be a positive scale and a zero point, got {given!r}")
    return found


def quantize(real: Array, quantization: Quantization, dtype: DType) -> Array:
    """Round to the nearest step, halves to even, then clamp. NaN becomes the zero point."""
    scale, zero_point = _parameters(quantization, real)
    with np.errstate(all="ignore"):
        steps = np.nan_to_num(np.rint(real.astype(np.float32) / scale)).astype(np.float64) + zero_point
    return np.asarray(np.clip(steps, *integer_range(dtype)), order="C").astype(np.int64).astype(dtype)


def dequantize(stored: Array, quantization: Quantization) -> Array:
    scale, zero_point = _parameters(quantization, stored)
    return np.asarray((stored.astype(np.int64) - zero_point).astype(np.float32) * scale, order="C")


def _parameters(quantization: Quantization, array: Array) -> tuple[Array, Array]:
    scale = np.asarray(quantization.scale, np.float32)
    zero_point = np.asarray(quantization.zero_point, np.int64)
    axis = quantization.axis
    length = array.shape[axis] if axis is not None and -array.ndim <= axis < array.ndim else 1
    if not {scale.size, zero_point.size} <= {1, length}:
        raise InputError(f"{scale.size} scales along axis {axis} do not fit the shape {list(array.shape)}")
    shape = [] if length == 1 or axis is None else [-1] + [1] * (array.ndim - 1 - axis % array.ndim)
    return scale.reshape(shape), zero_point.reshape(shape)


def _family(dtype: DType) -> str:
    if dtype.kind in "OSUT":
        return "string"
    return "float" if is_float(dtype) else "integer" if is_integer(dtype) else dtype.kind
