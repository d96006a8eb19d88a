"""From an ELF object with one function to bytes that run at any address that is a multiple of 64."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from typing import NamedTuple

from nnjit.errors import BackendError

ALIGNMENT = 64

_HEADER = struct.Struct("<40xQ12xH")
SECTION = struct.Struct("<IIQQQQIIQQ")
SYMBOL = struct.Struct("<IBBHQQ")
RELOCATION = struct.Struct("<QIIq")
PROGRAM_BITS, _SYMBOLS, RELOCATIONS = 1, 2, 4
WRITABLE, ALLOCATED, EXECUTABLE = 1, 2, 4

_RELATIVE_32 = {2, 4, 261}  # R_X86_64_PC32, R_X86_64_PLT32 and R_AARCH64_PREL32
_PAGE_21 = 275
_LOW_12 = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}  # with the bits by which each is scaled


class Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    item_size: int


class Symbol(NamedTuple):
    name: str
    info: int
    section: int
    """0 if the object leaves it undefined."""
    value: int
    size: int


class Relocation(NamedTuple):
    section: int
    offset: int
    kind: int
    symbol: Symbol
    addend: int


class ElfObject:
    """The parts of a relocatable object that a program needs in memory."""

    def __init__(self, elf: bytes | bytearray) -> None:
        start, count = _HEADER.unpack_from(elf)
        sections = [Section(*SECTION.unpack_from(elf, start + i * SECTION.size)) for i in range(count)]
        self._elf = elf
        self.sections = {
            i: x for i, x in enumerate(sections) if x.type == PROGRAM_BITS and x.flags & ALLOCATED
        }
        table = next(section for section in sections if section.type == _SYMBOLS)
        names = bytes(self.content(sections[table.link]))
        self.symbols = [
            Symbol(names[name : names.index(0, name)].decode(), info, home, value, size)
            for name, info, _, home, value, size in SYMBOL.iter_unpack(self.content(table))
        ]
        self.relocations = [
            Relocation(section.info, offset, kind, self.symbols[symbol], addend)
            for section in sections
            if section.type == RELOCATIONS and section.info in self.sections
            for offset, kind, symbol, addend in RELOCATION.iter_unpack(self.content(section))
        ]

    def content(self, section: Section) -> memoryview:
        return memoryview(self._elf)[section.offset : section.offset + section.size]


def relocate(elf: bytes) -> bytes:
    """Return the function, followed by its constants."""
    parts, code, starts = ElfObject(elf), bytearray(), {}
    for index, section in sorted(parts.sections.items(), key=lambda item: not item[1].flags & EXECUTABLE):
        code += bytes(-len(code) % min(max(section.alignment, 1), ALIGNMENT))
        starts[index] = len(code)
        code += parts.content(section)
    for home, offset, kind, symbol, addend in parts.relocations:
        if symbol.section not in starts:
            raise BackendError(f"generated code calls {symbol.name}, which an image cannot hold")
        patch(code, kind, starts[home] + offset, starts[symbol.section] + symbol.value + addend)
    return bytes(code)


def join(parts: Iterable[bytes]) -> tuple[bytes, list[int]]:
    """Return relocated functions end to end, and where each starts."""
    code, starts = bytearray(), []
    for part in parts:
        code += bytes(-len(code) % ALIGNMENT)
        starts.append(len(code))
        code += part
    return bytes(code), starts


def patch(code: bytearray, kind: int, place: int, target: int, *, keeps_pages: bool = False) -> None:
    """Make the instruction at `place` refer to `target`. Code that `keeps_pages` is mapped as it lies."""
    (word,) = struct.unpack_from("<I", code, place)
    if kind in _RELATIVE_32:
        word = (target - place) & 0xFFFF_FFFF
    elif kind == _PAGE_21 and keeps_pages:
        pages = (target >> 12) - (place >> 12)
        word |= (pages & 3) << 29 | (pages >> 2 & 0x7_FFFF) << 5
    elif kind == _PAGE_21 and abs(distance := (target & ~0xFFF) - place) < 1 << 20:
        # ADRP would tie the code to a page boundary. ADR reaches the same place from anywhere.
        word = 0x1000_0000 | (distance & 3) << 29 | (distance >> 2 & 0x7_FFFF) << 5 | word & 31
    elif kind in _LOW_12:
        word |= (target & 0xFFF) >> _LOW_12[kind] << 10
    else:
        raise BackendError(f"generated code has a relocation of type {kind} that cannot be applied")
    struct.pack_into("<I", code, place, word)
