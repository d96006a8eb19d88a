"""The file format of compiled models.

An image is a header, aligned blobs of bytes, and last a JSON manifest that lists and describes them.
"""

from __future__ import annotations

import json
import os
import struct
import zlib
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO

import numpy as np

from nnjit.mapping import map_file, page_out
from nnjit.runtime.memory import ALIGNMENT, HUGE_PAGE, aligned_bytes
from nnjit.types import Array, dtype_named, name_of

VERSION = 1

MAGIC = b"nnjit\r\n\x1a"
_HEADER = struct.Struct("<8sIIQQ")
"""The magic, the version, and the manifest's checksum, offset and length."""
_PAGE = 4096
_SMALLEST_PAGE_ALIGNED = 16 * _PAGE
_SMALLEST_MAPPED = 1 << 20


class Image:
    """A manifest and the read-only blobs that it refers to by number."""

    def __init__(self, text: bytes, blobs: Callable[[int, int], Array]) -> None:
        """`blobs` returns the bytes with the given offset and length."""
        table, _, manifest = text.partition(b"\n")
        self._table: list[list[int]]
        self.key, self._table = json.loads(table)
        self.is_stored = False
        self.content: Array | None = None
        """The whole file, if there is one."""
        self.blobs = [blobs(offset, nbytes) for offset, nbytes, _ in self._table]
        self.identity = zlib.crc32(text)
        self._manifest = manifest

    @staticmethod
    def read(file: BinaryIO) -> Image:
        """Open an image, and check all but its blobs. Raises `ValueError` if it is damaged."""
        size = os.fstat(file.fileno()).st_size
        return Image.of(map_file(file, size) if size >= _SMALLEST_MAPPED else _read_aligned(file, size))

    @staticmethod
    def of(content: Array) -> Image:
        """As `read`, for aligned bytes."""
        magic, version, checksum, start, length = _HEADER.unpack(content[: _HEADER.size].tobytes().ljust(32))
        if magic != MAGIC:
            raise ValueError("it does not begin as a compiled model does")
        if version != VERSION:
            raise ValueError(f"it has format version {version}, and this nnjit reads version {VERSION}")
        text = content[start : start + length].tobytes()
        if start + length != content.nbytes or zlib.crc32(text) != checksum:
            raise ValueError("it is damaged or cut short")
        image = Image(text, lambda offset, nbytes: content[offset : offset + nbytes])
        image.content = content
        return image

    @property
    def manifest(self) -> Any:
        return self._parse(self._manifest)

    def document(self, number: int) -> Any:
        """Return what `ImageWriter.add_document` stored."""
        return self._parse(self.blobs[number].tobytes())

    def fingerprint(self, number: int) -> tuple[int, int]:
        """Return a blob's length and checksum. Equal blobs have equal fingerprints."""
        _, nbytes, checksum = self._table[number]
        return nbytes, checksum

    def is_intact(self) -> bool:
        """Check every blob, without leaving it resident."""
        for blob, (_, _, expected) in zip(self.blobs, self._table, strict=True):
            if _checksum(blob, pages_out=True) != expected:
                return False
        return True

    def _parse(self, text: bytes) -> Any:
        return json.loads(text, object_hook=self._revive if b'"@' in text else None)

    def _revive(self, item: dict[str, Any]) -> Any:
        match item:
            case {"@array": [blob, dtype, shape]}:
                return np.ndarray(shape, dtype_named(dtype), self.blobs[blob])
            case {"@objects": [shape, *items]}:
                return np.fromiter(items, object, len(items)).reshape(shape)
            case {"@bytes": text}:
                return bytes.fromhex(text)
            case {"@tuple": items}:
                return tuple(items)
            case {"@dict": pairs}:
                return dict(pairs)
        return item


class ImageWriter:
    """Builds an image blob by blob, in a file if it has one, so that weights need not stay in memory.

    Equal blobs are stored once. If the file cannot be written, the image moves to memory and notes the
    `failure`.
    """

    def __init__(self, file: BinaryIO | None = None) -> None:
        self.file = file
        self.is_worth_keeping = True
        self.failure: OSError | None = None
        self.after_blob: Callable[[], None] = lambda: None
        """Called after each large blob, whose sources may then be paged out."""
        self._table: list[tuple[int, int, int]] = []
        self._numbers: dict[tuple[int, int], int] = {}
        self._in_memory: dict[int, Array] = {}
        self._pending = bytearray(_HEADER.size)
        self._written, self._end = 0, _HEADER.size

    def add(self, array: Array | bytes) -> int:
        """Store an array's bytes as a blob, and return its number."""
        dense = np.frombuffer(array, np.uint8) if isinstance(array, bytes) else np.ascontiguousarray(array)
        blob = dense.reshape(-1).view(np.uint8)
        fingerprint = blob.nbytes, _checksum(blob)
        known = self._numbers.get(fingerprint)
        if known is not None and np.array_equal(self._read_back(*self._table[known][:2]), blob):
            return known
        alignment = _PAGE if blob.nbytes >= _SMALLEST_PAGE_ALIGNED else ALIGNMENT
        offset = self._end + -self._end % alignment
        self._attempt(lambda: self._append(offset, blob))
        if not self.file:
            self._in_memory[offset] = aligned_copy(blob)
        if blob.nbytes >= _SMALLEST_MAPPED:
            self.after_blob()
        self._end = offset + max(blob.nbytes, 1)
        self._numbers[fingerprint] = len(self._table)
        self._table.append((offset, *fingerprint))
        return len(self._table) - 1

    def add_document(self, item: Any) -> int:
        """Store plain data as a blob of its own, which a reader need not parse."""
        return self.add(self._json(item))

    def plain(self, item: Any) -> Any:
        """Return `item` in a form that keeps its tuples and its keys' types through JSON."""
        if isinstance(item, Mapping):
            return {"@dict": [[self.plain(key), self.plain(value)] for key, value in item.items()]}
        if isinstance(item, list | tuple):
            parts = [*map(self.plain, item)]
            return parts if isinstance(item, list) else {"@tuple": parts}
        return item

    def finish(self, manifest: Any, key: str = "") -> Image:
        """Write the manifest, and return the image. It lies in `file` if that is still set."""
        document = self._json(manifest)
        text = json.dumps([key, self._table], separators=(",", ":")).encode() + b"\n" + document
        self._attempt(lambda: self._complete(text))
        if self.file:
            return Image.read(self.file)
        return Image(text, lambda offset, _: self._in_memory[offset])

    def _json(self, item: Any) -> bytes:
        return json.dumps(item, separators=(",", ":"), default=self._tagged).encode()

    def _tagged(self, item: Any) -> Any:
        if isinstance(item, bytes):
            return {"@bytes": item.hex()}
        if isinstance(item, np.generic):
            return item.item()
        if item.dtype.hasobject:
            return {"@objects": [item.shape, *map(self.plain, item.flat)]}
        return {"@array": [self.add(item), name_of(item.dtype), item.shape]}

    def _attempt(self, write: Callable[[], None]) -> None:
        try:
            if self.file:
                write()
        except OSError as error:
            self.failure = error
            self._in_memory = {at: aligned_copy(self._read_back(at, n)) for at, n, _ in self._table}
            self.file = None

    def _append(self, offset: int, blob: Array) -> None:
        """Write whole huge pages, which Linux can then map as such, so that weights stream faster."""
        self._pending += bytes(offset - self._written - len(self._pending))
        head = min(blob.nbytes, -len(self._pending) % HUGE_PAGE)
        self._pending += blob[:head].data
        if len(self._pending) % HUGE_PAGE == 0:
            self._write(self._pending)
            self._pending = bytearray()
            end = blob.nbytes - (blob.nbytes - head) % HUGE_PAGE
            self._write(blob[head:end].data)
            self._pending += blob[end:].data

    def _complete(self, text: bytes) -> None:
        assert self.file
        self._append(self._end, np.frombuffer(text, np.uint8))
        self._write(self._pending)
        self._pending = bytearray()
        self.file.seek(0)
        self.file.write(_HEADER.pack(MAGIC, VERSION, zlib.crc32(text), self._end, len(text)))

    def _write(self, content: Any) -> None:
        assert self.file
        self.file.seek(self._written)
        rest = memoryview(content)
        while rest:
            rest = rest[self.file.write(rest) :]
        self._written += len(content)

    def _read_back(self, offset: int, nbytes: int) -> Array:
        if not self.file:
            return self._in_memory[offset]
        blob, on_disk = np.empty(nbytes, np.uint8), min(max(self._written - offset, 0), nbytes)
        _read_into(self.file, offset, blob[:on_disk])
        start = max(offset - self._written, 0)
        blob[on_disk:] = np.frombuffer(self._pending[start : start + nbytes - on_disk], np.uint8)
        return blob


def _checksum(blob: Array, *, pages_out: bool = False) -> int:
    """Return the CRC-32 of each whole page's sum, and of the rest. Summing is many times quicker."""
    whole, checksum = blob.nbytes // _PAGE * _PAGE if blob.nbytes >= _SMALLEST_PAGE_ALIGNED else 0, 0
    for start in range(0, whole, 4 * HUGE_PAGE):
        part = blob[start : min(start + 4 * HUGE_PAGE, whole)]
        checksum = zlib.crc32(part.view("<u8").reshape(-1, _PAGE // 8).sum(1).data, checksum)
        if pages_out:
            page_out(part)
    return zlib.crc32(blob[whole:].data, checksum)


def _read_aligned(file: BinaryIO, size: int) -> Array:
    content = aligned_bytes(size)
    _read_into(file, 0, content)
    content.flags.writeable = False
    return content


def _read_into(file: Any, offset: int, rest: Array) -> None:
    file.seek(offset)
    while rest.size:
        if not (count := file.readinto(rest.data)):
            raise ValueError("it is cut short")
        rest = rest[count:]


def aligned_copy(blob: Array) -> Array:
    copy = aligned_bytes(blob.nbytes)
    copy[:] = blob
    copy.flags.writeable = False
    return copy
