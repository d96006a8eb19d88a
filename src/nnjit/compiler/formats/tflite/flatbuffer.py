"""A FlatBuffer reader that checks every offset.

The generated readers check none, and importing them takes longer than parsing a model with this one.
"""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from nnjit.compiler.graph import Array
from nnjit.errors import ModelError, require

_SCALARS = {code: struct.Struct("<" + code) for code in "?bBHiIqQf"}


class FlatBuffer:
    def __init__(self, data: bytes | memoryview) -> None:
        self.data = memoryview(data).cast("B").toreadonly()
        # Tables may share their parts, so a small file could otherwise unfold into an endless one.
        self._allowance = 8 * len(self.data) + 2**16

    @property
    def root(self) -> Table:
        return Table(self, self.scalar(0, "I"))

    def span(self, start: int, size: int) -> memoryview:
        if start < 0 or start + size > len(self.data):
            raise ModelError(f"it refers to bytes {start:,} to {start + size:,}, but has {len(self.data):,}")
        return self.data[start : start + size]

    def scalar(self, position: int, code: str) -> Any:
        layout = _SCALARS[code]
        return layout.unpack(self.span(position, layout.size))[0]

    def spend(self, nbytes: int) -> None:
        self._allowance -= nbytes
        require(self._allowance >= 0, "its tables unfold into far more than the file holds")


class Table:
    """Fields are addressed by slot, and typed by the codes of the `struct` module."""

    def __init__(self, file: FlatBuffer, position: int) -> None:
        file.spend(16)
        self._file, self._position = file, position
        vtable = position - file.scalar(position, "i")
        slots = min(max(file.scalar(vtable, "H") // 2 - 2, 0), 16)
        self._offsets = struct.unpack(f"<{slots}H", file.span(vtable + 4, 2 * slots))

    def scalar(self, slot: int, code: str, default: Any = 0) -> Any:
        position = self._field(slot)
        return default if position is None else self._file.scalar(position, code)

    def table(self, slot: int) -> Table | None:
        position = self._target(slot)
        return None if position is None else Table(self._file, position)

    def tables(self, slot: int) -> list[Table]:
        first = (self._target(slot) or 0) + 4
        return [Table(self._file, first + 4 * i + jump) for i, jump in enumerate(self.items(slot, "I"))]

    def blob(self, slot: int, itemsize: int = 1) -> memoryview:
        """A vector's bytes, in place. An absent vector is empty."""
        position = self._target(slot)
        if position is None:
            return self._file.data[:0]
        return self._file.span(position + 4, self._file.scalar(position, "I") * itemsize)

    def array(self, slot: int, code: str) -> Array:
        content = self.blob(slot, _SCALARS[code].size)
        self._file.spend(len(content))
        return np.frombuffer(content, "<" + code)

    def items(self, slot: int, code: str = "i") -> tuple[Any, ...]:
        return tuple(self.array(slot, code).tolist())

    def string(self, slot: int) -> str:
        return self.array(slot, "B").tobytes().decode(errors="replace")

    def has(self, slot: int) -> bool:
        return self._field(slot) is not None

    def _field(self, slot: int) -> int | None:
        offset = self._offsets[slot] if slot < len(self._offsets) else 0
        return self._position + offset if offset else None

    def _target(self, slot: int) -> int | None:
        position = self._field(slot)
        return None if position is None else position + self._file.scalar(position, "I")
