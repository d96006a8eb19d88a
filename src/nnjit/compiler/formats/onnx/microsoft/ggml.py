"""Embedding tables in the block formats of ggml. A block holds its scales and its codes together."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from nnjit.compiler.formats.onnx.registry import MICROSOFT, onnx_op
from nnjit.compiler.formats.onnx.tensors import element_type
from nnjit.compiler.graph import Value, constant, equal
from nnjit.compiler.ops.bits import unpack, words
from nnjit.compiler.ops.elementwise import cast, where
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.movement import concat, pad, reshape, split, unsqueeze
from nnjit.errors import require

_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
"""What the codes of the IQ4 formats stand for."""


@onnx_op("GatherPacked", domain=MICROSOFT, typed_by=None)
def gather_packed_rows(
    table: Value,
    indices: Value,
    *,
    K: int,
    packed_type: Literal[0, 1, 2, 6, 8, 13, 14, 20, 23, 30, 42],
    output_dtype: Literal[1, 10, 16] = 16,
) -> Value:
    """An index that is negative or too large picks row 0."""
    weights, fields, decode = _FORMATS[packed_type]
    fits = table.rank == 2 and K % weights == 0 and equal(table.shape[1], K // weights * sum(fields))
    require(
        fits and table.dtype == np.uint8, f"{table.type} does not hold rows of {K} in format {packed_type}"
    )
    rows = gather(table, where((indices >= 0) & (indices < table.shape[0]), indices, 0), 0)
    blocks = reshape(rows, (indices.size, K // weights, sum(fields)))
    return cast(reshape(decode(*split(blocks, -1, fields)), (*indices.shape, K)), element_type(output_dtype))


def _real(x: Value) -> Value:
    return cast(x, np.float32)


def _half(data: Value) -> Value:
    return _real(words(data, np.float16))


def _bfloat16(data: Value) -> Value:
    return words(pad(data, [(0, 0), (0, 0), (2, 0)]), np.float32)


def _signed(data: Value) -> Value:
    return _real(cast(data, np.int8))


def _level(codes: Value) -> Value:
    return gather(constant(_LEVELS, np.float32), unpack(codes, 4, run=16), 0)


def _in_groups(x: Value, scales: Value) -> Value:
    """Split a block's numbers evenly among its scales, and multiply."""
    return reshape(x, (*scales.shape, x.shape[-1] // scales.shape[-1])) * unsqueeze(scales, -1)


def _q2_0(scale: Value, codes: Value) -> Value:
    return (_real(unpack(codes, 2)) - 1) * _half(scale)


def _q4_0(scale: Value, codes: Value) -> Value:
    return (_real(unpack(codes, 4, run=16)) - 8) * _half(scale)


def _q5_0(scale: Value, high: Value, low: Value) -> Value:
    return (_real(unpack(low, 4, run=16) | unpack(high, 1) << 4) - 16) * _half(scale)


def _q8_0(scale: Value, codes: Value) -> Value:
    return _signed(codes) * _half(scale)


def _q5_k(
    scale: Value, offset: Value, scales: Value, offsets: Value, rest: Value, high: Value, low: Value
) -> Value:
    """Eight groups have a 6-bit scale and offset each. The last four borrow their top bits from the first."""
    scales, offsets = (
        _real(concat([first & 63, last | first >> 6 << 4], -1))
        for first, last in ((scales, rest & 15), (offsets, rest >> 4))
    )
    codes = _real(unpack(low, 4, run=32) | unpack(high, 1, run=32) << 4)
    return _in_groups(codes, scales * _half(scale)) - unsqueeze(offsets * _half(offset), -1)


def _q6_k(low: Value, high: Value, scales: Value, scale: Value) -> Value:
    codes = _real(unpack(low, 4, run=64) | unpack(high, 2, run=32) << 4) - 32
    return _in_groups(codes, _signed(scales) * _half(scale))


def _iq4_nl(scale: Value, codes: Value) -> Value:
    return _level(codes) * _half(scale)


def _iq4_xs(scale: Value, high: Value, low: Value, codes: Value) -> Value:
    return _in_groups(_level(codes), (_real(unpack(low, 4) | unpack(high, 2) << 4) - 32) * _half(scale))


class _Format(NamedTuple):
    weights: int
    """In one block."""
    fields: tuple[int, ...]
    """The bytes in each argument of `decode`."""
    decode: Callable[..., Value]


_FORMATS = {
    0: _Format(1, (4,), partial(words, dtype=np.float32)),
    1: _Format(1, (2,), _half),
    2: _Format(32, (2, 16), _q4_0),
    6: _Format(32, (2, 4, 16), _q5_0),
    8: _Format(32, (2, 32), _q8_0),
    13: _Format(256, (2, 2, 4, 4, 4, 32, 128), _q5_k),
    14: _Format(256, (128, 64, 16, 2), _q6_k),
    20: _Format(32, (2, 16), _iq4_nl),
    23: _Format(256, (2, 2, 4, 128), _iq4_xs),
    30: _Format(1, (2,), _bfloat16),
    42: _Format(64, (2, 16), _q2_0),
}
