"""Conversions between element types."""

from __future__ import annotations

from typing import Literal

import numpy as np

from nnjit.compiler.formats.onnx.operators.ratios import Ratio, read_ratios
from nnjit.compiler.formats.onnx.registry import onnx_op
from nnjit.compiler.formats.onnx.tensors import element_type
from nnjit.compiler.graph import DType, Value, integer_range, is_float, size_tensor
from nnjit.compiler.ops.elementwise import Map, apply, cast, clip, where
from nnjit.compiler.ops.functions import map_objects
from nnjit.compiler.ops.terms import input_term
from nnjit.compiler.ops.text import Format, Parse
from nnjit.errors import require
from nnjit.lazy import importing

RoundMode = Literal["up", "down", "nearest"]


@onnx_op("Cast", typed_by=None)
def cast_to(x: Value, *, to: int, saturate: int = 1, round_mode: RoundMode = "up") -> Value:
    return convert(x, element_type(to), saturate, round_mode)


@onnx_op("CastLike", typed_by=None)
def cast_like(x: Value, model: Value, *, saturate: int = 1, round_mode: RoundMode = "up") -> Value:
    return convert(x, model.dtype, saturate, round_mode)


@onnx_op("BitCast", typed_by=None)
def bit_cast(x: Value, *, to: int) -> Value:
    dtype = element_type(to)
    fits = dtype.itemsize == x.dtype.itemsize and "O" not in (dtype.kind, x.dtype.kind)
    require(fits, f"cannot read {x.type} as {dtype}")
    x = cast(x, np.uint8) if x.dtype == np.bool_ else x
    return cast(_bits_as(x, np.uint8), dtype) if dtype == np.bool_ else _bits_as(x, dtype)


def convert(x: Value, dtype: DType, saturate: int = 1, round_mode: RoundMode = "up") -> Value:
    if x.dtype == dtype:
        return x
    if dtype.kind == "O":
        return Format.of(x)
    if x.dtype.kind == "O":
        x = Parse.of(x, dtype=np.dtype(np.int64 if dtype.kind in "iu" else np.float64))
    is_index = dtype.kind == "i" and dtype.itemsize >= 4
    if is_index and is_float(x.dtype) and not x.is_constant and (ratios := read_ratios(x)) is not None:
        return size_tensor(map_objects(Ratio.truncated, ratios), dtype)
    if dtype.name == "float8_e8m0fnu":
        return _bits_as(_exponents(cast(x, np.float32), saturate, round_mode), dtype)
    if dtype.name.startswith("float8") and saturate:
        with importing:
            import ml_dtypes

        largest = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
        x = clip(x if x.dtype == np.float64 else cast(x, np.float32), -largest, largest)
    if is_float(x.dtype) and dtype.name in ("int2", "uint2", "int4", "uint4"):
        low, high = integer_range(dtype)  # Beyond these the result is undefined, and ONNX's tests expect 0.
        x = where((x > low - 1) & (x < high + 1), x, 0)
    return cast(x, dtype)


def _bits_as(x: Value, dtype: DType | type) -> Value:
    return Map.of(x, term=input_term(0, x.dtype).bitcast(dtype))


def _exponents(x: Value, saturate: int, round_mode: RoundMode) -> Value:
    """The biased exponent of each float32, after its mantissa has been rounded away. 255 is NaN."""
    carry = {"up": 2**23 - 1, "nearest": 2**22, "down": 0}[round_mode]
    exponents = apply("shr", _bits_as(apply("abs", x), np.uint32) + carry, 23)
    exponents = where(apply("abs", x) <= 2.0**-127, 0, clip(exponents, None, 254 if saturate else 255))
    return cast(where(apply("ne", x, x), 255, exponents), np.uint8)
