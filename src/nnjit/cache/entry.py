"""The file format of one entry: a checked head, then aligned blobs that are each checked on demand."""

from __future__ import annotations

import json
import mmap
import os
import struct
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, BinaryIO, TypeAlias

import numpy as np

Bytes: TypeAlias = np.ndarray[Any, np.dtype[np.uint8]]

_MAGIC = b"nnjit\0\0\1"
_PREFIX = struct.Struct("<8sQQI")
"""The magic, the lengths of the table and of the document, and the checksum of those two."""
_ALIGNMENT = 64
_HUGE_PAGE = 2 << 20
"""Linux can map what is written in such pieces with huge pages, through which weights stream faster."""
_SMALLEST_MAPPED = 1 << 20
"""A mapping holds a file descriptor, so a small entry is read instead."""


class Entry:
    """`document` has been checked. A blob has been once `is_intact` says so."""

    def __init__(self, file: BinaryIO, key: str) -> None:
        """Raises `ValueError` if the file is damaged, or is another key's."""
        self._content = content = _read_only_content(file)
        if content.size < _PREFIX.size:
            raise ValueError("truncated")
        magic, table_size, document_size, checksum = _PREFIX.unpack(content[: _PREFIX.size].tobytes())
        head = content[_PREFIX.size : _PREFIX.size + table_size + document_size].tobytes()
        if magic != _MAGIC or len(head) != table_size + document_size or zlib.crc32(head) != checksum:
            raise ValueError("damaged head")
        stored_key, rows = json.loads(head[:table_size])
        self.document = head[table_size:]
        self.checksum: int = checksum
        self.blobs: list[Bytes] = []
        self._checksums: list[int] = [crc for _, crc in rows]
        end = _PREFIX.size + len(head)
        for nbytes, _ in rows:
            start = end + -end % _ALIGNMENT
            end = start + nbytes
            self.blobs.append(content[start:end])
        if stored_key != key or end != content.size:
            raise ValueError("misnamed or truncated")

    def is_intact(self, indices: Iterable[int] | None = None) -> bool:
        chosen = range(len(self.blobs)) if indices is None else indices
        return all(zlib.crc32(self.blobs[index].data) == self._checksums[index] for index in chosen)

    def page_out(self) -> None:
        """Stop counting the mapped pages as this process's. They come back when they are next read."""
        mapping = getattr(self._content.base, "obj", self._content.base)
        if isinstance(mapping, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            mapping.madvise(mmap.MADV_DONTNEED)


def write_entry(file: BinaryIO, key: str, document: bytes, blobs: Sequence[Bytes]) -> None:
    table = json.dumps([key, [(blob.nbytes, zlib.crc32(blob.data)) for blob in blobs]]).encode()
    prefix = _PREFIX.pack(_MAGIC, len(table), len(document), zlib.crc32(table + document))
    pending = bytearray(prefix + table + document)
    for blob in blobs:
        pending += bytes(-len(pending) % _ALIGNMENT)
        for start in range(0, blob.nbytes, _HUGE_PAGE):
            pending += blob[start : start + _HUGE_PAGE].data
            if whole := len(pending) // _HUGE_PAGE * _HUGE_PAGE:
                file.write(pending[:whole])
                del pending[:whole]
    file.write(pending)


def _read_only_content(file: BinaryIO) -> Bytes:
    size = os.fstat(file.fileno()).st_size
    if size >= _SMALLEST_MAPPED:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with suppress(AttributeError, OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(mapping, np.uint8)
    storage = np.empty(size + _ALIGNMENT, np.uint8)
    start = -storage.ctypes.data % _ALIGNMENT
    content = storage[start : start + size]
    content[:] = np.frombuffer(file.read(size), np.uint8)
    content.flags.writeable = False
    return content
