"""A network's own copy of a model file: mapped from the cache and untouched, or else in memory."""

from __future__ import annotations

import os
import time
from pathlib import Path

import numpy as np

from nnjit.cache import Cache, Entry, digest_of, key_of
from nnjit.errors import BackendError

_SETTLED_AFTER_NS = 3_000_000_000
"""A file older than the coarsest clock of any file system cannot change without its times changing too."""


class Snapshot:
    def __init__(self, digest: str, data: bytes | None, entry: Entry | None, path: Path | None) -> None:
        self.digest, self._data, self._entry, self._path = digest, data, entry, path

    @staticmethod
    def of_bytes(data: bytes) -> Snapshot:
        return Snapshot(digest_of(data), data, None, None)

    @staticmethod
    def of_file(path: Path, cache: Cache) -> Snapshot:
        """A file that the cache knows by its place, size and times is not even read."""
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            stamp = _stamp(status)
            if (known := cache.read(stamp)) and (entry := cache.read(digest := known.document.decode())):
                return Snapshot(digest, None, entry, path.absolute())
            is_old = max(status.st_mtime_ns, status.st_ctime_ns) < time.time_ns() - _SETTLED_AFTER_NS
            data = file.read()
            is_settled = is_old and len(data) == status.st_size and _stamp(os.fstat(file.fileno())) == stamp
        snapshot = Snapshot(digest_of(data), data, None, path.absolute())
        if is_settled:
            cache.write(stamp, snapshot.digest.encode())
        return snapshot

    @property
    def nbytes(self) -> int:
        return self._entry.blobs[0].nbytes if self._entry else len(self._data or b"")

    def move_to(self, cache: Cache) -> None:
        """Let the cache hold the bytes, if it can."""
        if self._data is None:
            return
        entry = cache.read(self.digest)
        if not entry or not entry.is_intact():
            entry = cache.write(self.digest, b"", [np.frombuffer(self._data, np.uint8)])
        if entry:
            entry.page_out()
            self._entry, self._data = entry, None

    def read(self) -> bytes | memoryview:
        if self._data is not None:
            return self._data
        assert self._entry
        return self._entry.blobs[0].data if self._entry.is_intact() else self._read_original()

    def page_out(self) -> None:
        if self._entry:
            self._entry.page_out()

    def _read_original(self) -> bytes:
        if self._path and self._path.is_file() and digest_of(data := self._path.read_bytes()) == self.digest:
            return data
        raise BackendError("the cache's copy of the model is damaged and the original is gone: load it again")

    def __reduce__(self) -> tuple[object, ...]:
        return Snapshot.of_bytes, (bytes(self.read()),)


def _stamp(status: os.stat_result) -> str:
    return key_of(
        "file", status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    )
