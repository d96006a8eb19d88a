"""Between float32 and the bits of bfloat16, which vectors hold as uint16."""

from __future__ import annotations

import numpy as np

from nnjit.compiler.llvm.vector import F32, Vector

_U16, _U32 = np.dtype(np.uint16), np.dtype(np.uint32)


def narrow(value: Vector) -> Vector:
    """Rounded to even. An instruction for it turns denormals into zero."""
    if _is_native(value):
        return _through_bfloat16(value, "fptrunc", "bitcast", _U16)
    bits = value.bitcast(_U32)
    rounded = bits + bits.binary("shr", 16).binary("and", 1) + 0x7FFF
    return value.binary("ne", value).where(bits.binary("or", 0x400000), rounded).binary("shr", 16).cast(_U16)


def widen(bits: Vector) -> Vector:
    if _is_native(bits):  # In this form LLVM cancels it against a `narrow` that follows.
        return _through_bfloat16(bits, "bitcast", "fpext", F32)
    return bits.cast(_U32).binary("shl", 16).bitcast(F32)


def _is_native(vector: Vector) -> bool:
    return "avx512bf16" in vector.function.target.features


def _through_bfloat16(source: Vector, first: str, second: str, dtype: np.dtype) -> Vector:
    function, between = source.function, f"<{source.lanes} x bfloat>"
    halfway = function.emit(f"{first} {source.typed} to {between}")
    result = Vector(function, halfway, dtype, source.lanes)
    return result.renamed(function.emit(f"{second} {between} {halfway.text} to {result.llvm_type}"))
