"""Links a library's ELF object into a shared object, as a linker would.

The object's code refers only to its own sections, and its imports are a table of absolute addresses.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable

from nnjit.compiler.llvm import link
from nnjit.compiler.llvm.link import ALLOCATED, EXECUTABLE, PROGRAM_BITS, WRITABLE, ElfObject, Section

_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_LOAD, _DYNAMIC, _STACK, _SEGMENT_COUNT = 1, 2, 0x6474E551, 6
_RUN, _WRITE, _READ = 1, 2, 4
_STRINGS, _HASH, _DYNAMIC_SECTION, _DYNAMIC_SYMBOLS = 3, 5, 6, 11
_GLOBAL_FUNCTION = 0x12
_MACHINE = struct.Struct("<18xH")
_PAGES = {62: 1 << 12, 183: 1 << 16}
"""The largest page of x86-64 and of AArch64, by their numbers in ELF."""
_NEEDED = ("libc.so.6", "libpthread.so.0")
"""musl answers to these names too."""


def link_shared_object(content: bytes | bytearray, name: str) -> bytearray:
    """Return the shared object. Each address in it is also an offset into the file."""
    elf, (machine,) = ElfObject(content), _MACHINE.unpack_from(content)
    exports = [symbol for symbol in elf.symbols if symbol.info == _GLOBAL_FUNCTION and symbol.section]
    imports = [relocation for relocation in elf.relocations if not relocation.symbol.section]
    names = [*(relocation.symbol.name for relocation in imports), *(symbol.name for symbol in exports)]
    file = _File(_PAGES[machine], [name, *_NEEDED, *names])

    # The constants come last, so that no distance in the code grows with them.
    strings = file.add(".dynstr", _STRINGS, file.strings)
    symbols = file.add(".dynsym", _DYNAMIC_SYMBOLS, bytes(24 * (1 + len(names))), 24, link=strings, info=1)
    hashes = file.add(".hash", _HASH, _hash_table(1 + len(names)), 4, link=symbols)
    fixups = file.add(".rela.dyn", link.RELOCATIONS, bytes(24 * len(imports)), 24, link=symbols)
    file.end_segment(_READ)
    homes = file.add_all(elf, ".text", EXECUTABLE)
    file.end_segment(_READ | _RUN)
    homes |= file.add_all(elf, ".data", WRITABLE)
    tags = [
        *((1, file.offset_of(library)) for library in _NEEDED),
        (14, file.offset_of(name)),
        (4, file.address(hashes)),
        (5, file.address(strings)), (10, len(file.strings)),
        (6, file.address(symbols)), (11, link.SYMBOL.size),
        (7, file.address(fixups)), (8, 24 * len(imports)), (9, link.RELOCATION.size),
        (0, 0),
    ]  # fmt: skip
    table = b"".join(struct.pack("<qQ", *tag) for tag in tags)
    dynamic = file.address(file.add(".dynamic", _DYNAMIC_SECTION, table, 16, WRITABLE, link=strings))
    file.end_segment(_READ | _WRITE)
    homes |= file.add_all(elf, ".rodata", 0)
    file.end_segment(_READ)
    file.segments += [(_DYNAMIC, _READ | _WRITE, dynamic, len(table), 8), (_STACK, _READ | _WRITE, 0, 0, 16)]

    def address(section: int, offset: int) -> int:
        return file.address(homes[section]) + offset

    for home, offset, kind, symbol, addend in elf.relocations:
        if symbol.section:
            target = address(symbol.section, symbol.value + addend)
            link.patch(file.content, kind, address(home, offset), target, keeps_pages=True)
    rows = [(0, 0, 0)] * len(imports) + [
        (homes[x.section], address(x.section, x.value), x.size) for x in exports
    ]
    file.fill(
        symbols,
        [
            bytes(24),
            *(
                link.SYMBOL.pack(file.offset_of(text), _GLOBAL_FUNCTION, 0, *row)
                for text, row in zip(names, rows, strict=True)
            ),
        ],
    )
    file.fill(
        fixups,
        [
            link.RELOCATION.pack(address(x.section, x.offset), x.kind, 1 + i, x.addend)
            for i, x in enumerate(imports)
        ],
    )
    return file.finish(machine)


def _hash_table(symbols: int) -> bytes:
    """Return a table with one bucket, whose chain holds every symbol."""
    return struct.pack(f"<{3 + symbols}I", 1, symbols, symbols - 1, 0, *range(symbols - 1))


class _File:
    """Sections end to end, grouped into segments that each start on a page. One table holds all names."""

    _SECTION_NAMES = (".dynstr", ".dynsym", ".hash", ".rela.dyn", ".text", ".data", ".dynamic", ".rodata")

    def __init__(self, page: int, names: Iterable[str]) -> None:
        self.strings = "\0".join(["", *names, *self._SECTION_NAMES, ""]).encode()
        self.content = bytearray(_HEADER.size + _SEGMENT_COUNT * _SEGMENT.size)
        self.segments: list[tuple[int, int, int, int, int]] = []
        """Each one's type, permissions, start, size and alignment."""
        self._sections, self._page, self._start = [Section(*[0] * 10)], page, 0

    def offset_of(self, name: str) -> int:
        return self.strings.index(f"\0{name}\0".encode()) + 1

    def address(self, section: int) -> int:
        return self._sections[section].address

    def add(
        self,
        name: str,
        type: int,
        content: bytes | memoryview,
        item_size: int = 0,
        flags: int = 0,
        *,
        link: int = 0,
        info: int = 0,
    ) -> int:
        """Append a section, and return its number."""
        self.content += bytes(max(self._start - len(self.content), -len(self.content) % 64))
        at = len(self.content)
        self.content += content
        header = (
            self.offset_of(name),
            type,
            ALLOCATED | flags,
            at,
            at,
            len(content),
            link,
            info,
            64,
            item_size,
        )
        self._sections.append(Section(*header))
        return len(self._sections) - 1

    def add_all(self, elf: ElfObject, name: str, flags: int) -> dict[int, int]:
        """Append the object's sections that have these flags, and return their new numbers by their old."""
        return {
            number: self.add(name, PROGRAM_BITS, elf.content(section), 0, flags)
            for number, section in elf.sections.items()
            if section.flags & (WRITABLE | EXECUTABLE) == flags
        }

    def fill(self, section: int, rows: Iterable[bytes]) -> None:
        content, start = b"".join(rows), self.address(section)
        self.content[start : start + len(content)] = content

    def end_segment(self, permissions: int) -> None:
        end = len(self.content)
        self.segments.append((_LOAD, permissions, self._start, end - self._start, self._page))
        self._start = end + -end % self._page

    def finish(self, machine: int) -> bytearray:
        self.content += bytes(-len(self.content) % 8)
        sizes = _HEADER.size, _SEGMENT.size, len(self.segments), link.SECTION.size, len(self._sections)
        identity = b"\x7fELF\2\1\1"
        head = _HEADER.pack(identity, 3, machine, 1, 0, _HEADER.size, len(self.content), 0, *sizes, 1)
        for type, permissions, start, size, alignment in self.segments:
            head += _SEGMENT.pack(type, permissions, start, start, start, size, size, alignment)
        self.content[: len(head)] = head
        self.content += b"".join(link.SECTION.pack(*section) for section in self._sections)
        return self.content
