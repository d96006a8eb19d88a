"""The options of a custom operator."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any

from nnjit.errors import ModelError, require
from nnjit.lazy import importing

_DEEPEST = 16


def read_map(data: memoryview) -> dict[str, Any]:
    """A FlexBuffer map as plain data. Offsets may form cycles, so each item spends one of the bytes."""
    with importing:
        from flatbuffers import flexbuffers

    def plain(item: Any, allowance: Iterator[int], depth: int) -> Any:
        require(depth < _DEEPEST and next(allowance, None) is not None, "its options refer to themselves")
        if item.IsMap:
            pairs = zip(plain_items(item.AsMap.Keys, allowance, depth), item.AsMap.Values, strict=True)
            return {key: plain(value, allowance, depth + 1) for key, value in pairs}
        if item.IsVector:
            return plain_items(item.AsVector, allowance, depth)
        if item.IsTypedVector or item.IsFixedTypedVector:
            vector = item.AsTypedVector if item.IsTypedVector else item.AsFixedTypedVector
            return plain_items(vector, allowance, depth)
        return item.Value

    def plain_items(vector: Any, allowance: Iterator[int], depth: int) -> list[Any]:
        return [plain(item, allowance, depth + 1) for item in vector]

    if not data:
        return {}
    try:
        options = plain(flexbuffers.GetRoot(bytes(data)), iter(range(2 * len(data))), 0)
    except (AssertionError, ValueError, TypeError, LookupError, OverflowError, struct.error) as error:
        raise ModelError("its options are not a FlexBuffer") from error
    require(isinstance(options, dict), "its options are not a FlexBuffer map")
    return dict(options)
