"""From an ELF object with one function to bytes that run at any address that is a multiple of 64."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from typing import NamedTuple

from nnjit.errors import BackendError

ALIGNMENT = 64

_HEADER = struct.Struct("<40xQ12xH")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_RELOCATION = struct.Struct("<QIIq")
_PROGRAM_BITS, _RELOCATIONS, _ALLOCATED, _EXECUTABLE = 1, 4, 2, 4

_RELATIVE_32 = {2, 4, 261}  # R_X86_64_PC32, R_X86_64_PLT32 and R_AARCH64_PREL32
_PAGE_21 = 275
_LOW_12 = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}  # with the bits by which each is scaled


class _Section(NamedTuple):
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

    def content(self, elf: bytes) -> bytes:
        return elf[self.offset : self.offset + self.size]


def relocate(elf: bytes) -> bytes:
    """Return the function, followed by its constants."""
    start, count = _HEADER.unpack_from(elf)
    sections = [_Section(*_SECTION.unpack_from(elf, start + i * _SECTION.size)) for i in range(count)]
    loaded = [i for i, x in enumerate(sections) if x.type == _PROGRAM_BITS and x.flags & _ALLOCATED]
    code, starts = bytearray(), {}
    for index in sorted(loaded, key=lambda index: not sections[index].flags & _EXECUTABLE):
        code += bytes(-len(code) % min(max(sections[index].alignment, 1), ALIGNMENT))
        starts[index] = len(code)
        code += sections[index].content(elf)
    for section in sections:
        if section.type == _RELOCATIONS and section.info in starts:
            symbols = sections[section.link]
            for offset, kind, symbol, addend in _RELOCATION.iter_unpack(section.content(elf)):
                name, _, _, home, value, _ = _SYMBOL.unpack_from(elf, symbols.offset + symbol * _SYMBOL.size)
                if home not in starts:
                    text = sections[symbols.link].content(elf)[name:].partition(b"\0")[0].decode()
                    raise BackendError(f"generated code calls {text}, which an image cannot hold")
                _patch(code, kind, starts[section.info] + offset, starts[home] + value + addend)
    return bytes(code)


def join(parts: Iterable[bytes]) -> tuple[bytes, list[int]]:
    """Return relocated functions end to end, and where each starts."""
    code, starts = bytearray(), []
    for part in parts:
        code += bytes(-len(code) % ALIGNMENT)
        starts.append(len(code))
        code += part
    return bytes(code), starts


def _patch(code: bytearray, kind: int, place: int, target: int) -> None:
    (word,) = struct.unpack_from("<I", code, place)
    if kind in _RELATIVE_32:
        word = (target - place) & 0xFFFF_FFFF
    elif kind == _PAGE_21 and abs(distance := (target & ~0xFFF) - place) < 1 << 20:
        # ADRP would tie the code to a page boundary. ADR reaches the same place from anywhere.
        word = 0x1000_0000 | (distance & 3) << 29 | (distance >> 2 & 0x7_FFFF) << 5 | word & 31
    elif kind in _LOW_12:
        word |= (target & 0xFFF) >> _LOW_12[kind] << 10
    else:
        raise BackendError(f"generated code has a relocation of type {kind} that cannot be applied")
    struct.pack_into("<I", code, place, word)
