"""Reading numbers out of bytes. Everything is little-endian, and lies along the last axis."""

from __future__ import annotations

from functools import reduce
from operator import or_
from typing import Any

import numpy as np

from nnjit.compiler.graph import Dim, Value
from nnjit.compiler.ops.elementwise import Map, apply, cast
from nnjit.compiler.ops.movement import narrow, reshape, select, slice_axis, unsqueeze
from nnjit.compiler.ops.terms import input_term
from nnjit.errors import require
from nnjit.types import dtype_named


def unpack(packed: Value, bits: int, count: Dim | None = None, run: int = 1) -> Value:
    """Return the fields of up to 8 bits as uint8, lowest first; with `count`, only the first so many.

    Each `run` of bytes gives the lowest field of them all, then the next field of them all, and so on.
    """
    require(packed.dtype == np.uint8 and packed.rank, f"packed numbers must be uint8, got {packed}")
    *outer, length = packed.shape
    if 8 % bits:  # Fields cross from byte to byte.
        digits = reshape(unpack(packed, 1, length * 8 // bits * bits), (*outer, length * 8 // bits, bits))
        packed = reduce(or_, (select(digits, -1, i) << i for i in range(bits)))
    elif bits < 8:
        runs = unsqueeze(reshape(packed, (*outer, length // run, run)), -2)
        fields = apply("shr", runs, np.arange(0, 8, bits)[:, None]) & (2**bits - 1)
        packed = reshape(fields, (*outer, length * (8 // bits)))
    return packed if count is None else narrow(packed, -1, 0, count)


def narrowed(codes: Value, bits: int) -> Value:
    """Return constant codes in the narrowest type that a backend keeps weights in."""
    return cast(codes, dtype_named("uint4")) if bits <= 4 and codes.is_constant else codes


def words(data: Value, dtype: Any) -> Value:
    """Return the numbers of `dtype` that the bytes spell."""
    width = np.dtype(dtype).itemsize
    parts = (cast(slice_axis(data, -1, i, None, width), f"u{width}") << 8 * i for i in range(width))
    bits = reduce(or_, parts)
    return Map.of(bits, term=input_term(0, bits.dtype).bitcast(dtype))
