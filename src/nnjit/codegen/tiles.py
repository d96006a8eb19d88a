"""Intel's AMX: eight registers of 16 × 16 words, and the product of two of them added to a third."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from nnjit.codegen.index import Size, register_of
from nnjit.codegen.kernel import Kernel
from nnjit.codegen.memory import Pointer
from nnjit.codegen.vector import Element

# Palette 1, then 64 bytes in a row and 16 rows for each register.
_CONFIGURATION = (1, 0, 0x0040004000400040, 0x0040004000400040, 0, 0, 0x1010101010101010, 0)


class TileRegisters:
    def __init__(self, k: Kernel) -> None:
        self.k = k

    @contextmanager
    def in_use(self, room: Pointer) -> Iterator[None]:
        """`room` is 64 spare bytes. Released registers cost a thread switch nothing."""
        for index, word in enumerate(_CONFIGURATION):
            (room + 8 * index).set_word(word)
        self._do("ldtilecfg", [], ("ptr", room.register.text))
        yield
        self._do("tilerelease", [])

    def clear(self, tile: int) -> None:
        self._do("tilezero", [tile])

    def load(self, tile: int, start: Pointer, stride: Size) -> None:
        self._do("tileloadd64", [tile], ("ptr", start.register.text), ("i64", register_of(stride).text))

    def store(self, tile: int, start: Pointer, stride: Size) -> None:
        self._do("tilestored64", [tile], ("ptr", start.register.text), ("i64", register_of(stride).text))

    def multiply(self, sums: int, left: int, right: int, element: Element) -> None:
        """Of uint8 by int8, or of bfloat16."""
        self._do("tdpbusd" if element.itemsize == 1 else "tdpbf16ps", [sums, left, right])

    def _do(self, name: str, tiles: list[int], *operands: tuple[str, str]) -> None:
        self.k.do(self.k.intrinsic(f"x86.{name}", "void", *(("i8", str(tile)) for tile in tiles), *operands))
