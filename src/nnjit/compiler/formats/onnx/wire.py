"""Keeps a model's large initializers away from protobuf, which would copy each of them twice."""

from __future__ import annotations

from collections.abc import Iterator

from nnjit.compiler.formats.onnx import schema

OWN_FILE = "\0"
"""The location of external data that lies in the model's own file."""

_SMALLEST_KEPT = 1 << 16
_PATH = (7, 5, 9)
"""The field numbers of `graph.initializer.raw_data`."""
_VARINT, _LENGTH, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}


def without_weights(data: memoryview) -> bytes | memoryview:
    """Return an equal model, in which large `raw_data` has become external data in `OWN_FILE`."""
    try:
        return _rewritten(data, 0, len(data), 0) if len(data) > _SMALLEST_KEPT else data
    except (IndexError, KeyError):  # Protobuf will say what is wrong with it.
        return data


def _rewritten(data: memoryview, start: int, end: int, depth: int) -> bytes:
    parts: list[bytes | memoryview] = []
    stub = b""  # It goes last, where it overrides a `data_location` that says "here".
    for tag, first, content, last in _fields(data, start, end):
        if tag == _PATH[depth] << 3 | _LENGTH and last - content >= _SMALLEST_KEPT:
            parts.append(data[start:first])
            if depth + 1 < len(_PATH):
                inner = _rewritten(data, content, last, depth + 1)
                parts += [_varint(tag), _varint(len(inner)), inner]
            else:
                place = {"location": OWN_FILE, "offset": str(content), "length": str(last - content)}
                entries = [{"key": key, "value": value} for key, value in place.items()]
                stub = schema.Tensor(data_location=schema.EXTERNAL, external_data=entries).SerializeToString()
            start = last
    return b"".join([*parts, data[start:end], stub])


def _fields(data: memoryview, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield the tag of each field of a message, and where it starts, its content starts and it ends."""
    while at < end:
        tag, content = _read_varint(data, at)
        if tag & 7 == _LENGTH:
            length, content = _read_varint(data, content)
            last = content + length
        else:
            last = _read_varint(data, content)[1] if tag & 7 == _VARINT else content + _FIXED_BYTES[tag & 7]
        if last > end:
            raise IndexError
        yield tag, at, content, last
        at = last


def _read_varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for count in range(10):
        value |= (data[at + count] & 0x7F) << 7 * count
        if data[at + count] < 0x80:
            return value, at + count + 1
    raise IndexError


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
