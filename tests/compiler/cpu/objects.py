"""Reads the symbol tables of 64-bit ELF, Mach-O and COFF objects."""

import struct


def undefined_symbols(code):
    reader = {b"\x7fELF": _elf, b"\xcf\xfa\xed\xfe": _mach_o}.get(code[:4], _coff)
    return {name.partition(b"\0")[0].decode() for name in reader(code)} - {""}


def _elf(code):
    start, count = struct.unpack_from("<Q12xH", code, 40)
    sections = [struct.unpack_from("<4xI16xQQI", code, start + 64 * n) for n in range(count)]
    _, offset, size, names = next(section for section in sections if section[0] == 2)
    for name, section in struct.iter_unpack("<I2xH16x", code[offset : offset + size]):
        if section == 0:
            yield code[sections[names][1] + name :]


def _mach_o(code):
    at = 32
    while (command := struct.unpack_from("<II", code, at))[0] != 2:
        at += command[1]
    offset, count, names = struct.unpack_from("<III", code, at + 8)
    for name, kind in struct.iter_unpack("<IB11x", code[offset : offset + 16 * count]):
        if kind & 0x0E == 0:
            yield code[names + name :]


def _coff(code):
    at, count = struct.unpack_from("<II", code, 8)
    names = at + 18 * count
    while at < names:
        name, section, extras = struct.unpack_from("<8s4xh3xB", code, at)
        if section == 0:
            yield name if any(name[:4]) else code[names + int.from_bytes(name[4:], "little") :]
        at += 18 * (1 + extras)
