"""Intel's AMX: eight registers of up to 16 × 16 words, and the product of two of them added to a third."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import contextmanager

from nnjit.compiler.llvm.builder import IRBuilder
from nnjit.compiler.llvm.index import Size, register_of
from nnjit.compiler.llvm.memory import Pointer
from nnjit.compiler.llvm.vector import Element

LEFTS, RIGHTS = (4, 5), (6, 7)  # after the four registers of sums
_SIDE = 16


class TileRegisters:
    def __init__(self, k: IRBuilder, words: int) -> None:
        """The operands are `words` deep."""
        self.k, self.words = k, words

    @contextmanager
    def in_use(self, room: Pointer) -> Iterator[None]:
        """`room` is 64 spare bytes. Released registers cost a thread switch nothing."""
        row_bytes = [4 * (self.words if tile in LEFTS else _SIDE) for tile in range(8)]
        rows = [self.words if tile in RIGHTS else _SIDE for tile in range(8)]
        configuration = struct.pack("<B15x8H16x8B8x", 1, *row_bytes, *rows)  # of palette 1
        for index, word in enumerate(struct.unpack("<8q", configuration)):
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
