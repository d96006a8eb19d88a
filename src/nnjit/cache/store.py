"""The cache folder. Whatever goes wrong in it is a miss."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from nnjit.cache.entry import Bytes, Entry, write_entry
from nnjit.errors import InputError

_DEFAULT_MEGABYTES = 8192
_ABANDONED_AFTER = 3600
"""Seconds after which a partial file belongs to a writer that was killed."""
_SMALL_WRITE = 1 << 16
_SMALL_WRITES_PER_TRIM = 64


def digest_of(content: Any) -> str:
    """Identifies the bytes of a buffer."""
    return hashlib.sha256(content).hexdigest()[:40]


def key_of(*parts: object) -> str:
    """A key for plain values whose `repr` says everything about them."""
    return digest_of(ascii(parts).encode())


class Cache:
    """With a `capacity` of 0 it holds nothing and touches no file."""

    def __init__(self, folder: Path, capacity: int) -> None:
        self.folder, self.capacity = folder, capacity

    @staticmethod
    def from_environment() -> Cache:
        megabytes = os.environ.get("NNJIT_CACHE_MB") or str(_DEFAULT_MEGABYTES)
        if not megabytes.isdecimal():
            raise InputError(f"NNJIT_CACHE_MB must be a whole number of megabytes, got {megabytes!r}")
        root = os.environ.get("NNJIT_CACHE_DIR")
        if not root:
            import platformdirs

            root = platformdirs.user_cache_dir("nnjit", appauthor=False)
        return Cache(Path(root).absolute() / "entries", int(megabytes) << 20)

    @staticmethod
    def disabled() -> Cache:
        return Cache(Path(), 0)

    def read(self, key: str) -> Entry | None:
        try:
            if not self.capacity or not self._is_private():
                return None
            with open(self.folder / key, "rb") as file:
                entry = Entry(file, key)
        except (OSError, ValueError):
            return None
        with suppress(OSError):
            os.utime(self.folder / key)  # Trimming drops what has not been read for longest.
        return entry

    def write(self, key: str, document: bytes, blobs: Sequence[Bytes] = ()) -> Entry | None:
        """Store an entry atomically, and return it as `read` would."""
        nbytes = len(document) + sum(blob.nbytes for blob in blobs)
        if nbytes >= self.capacity:
            return None
        partial = self.folder / f"{key}.{os.urandom(6).hex()}.partial"
        try:
            self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            self.folder.mkdir(0o700, exist_ok=True)
            if not self._is_private():
                return None
            if self._is_trim_due(key, nbytes):
                self._trim(self.capacity - nbytes)
            with open(partial, "xb") as file:
                write_entry(file, key, document, blobs)
            os.replace(partial, self.folder / key)
        except OSError:
            return None
        finally:
            with suppress(OSError):
                partial.unlink()
        return self.read(key)

    def discard(self, key: str) -> None:
        with suppress(OSError):
            (self.folder / key).unlink()

    def _is_private(self) -> bool:
        """Entries hold machine code, so nobody but this user and the superuser may write here."""
        status = self.folder.stat()
        return not hasattr(os, "geteuid") or (
            status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022
        )

    def _is_trim_due(self, key: str, nbytes: int) -> bool:
        """Listing the folder costs more than a small write, so only some of those pay for it."""
        is_small = nbytes < min(_SMALL_WRITE, self.capacity >> 12)
        return not is_small or hash(key) % _SMALL_WRITES_PER_TRIM == 0

    def _trim(self, room: int) -> None:
        files = []
        with os.scandir(self.folder) as items:
            for item in items:
                with suppress(OSError):
                    status = item.stat()
                    if not item.name.endswith(".partial"):
                        files.append((status.st_mtime_ns, status.st_size, item.path))
                    elif status.st_mtime < time.time() - _ABANDONED_AFTER:
                        os.unlink(item.path)
        for _, size, path in sorted(files, reverse=True):
            room -= size
            if room < 0:
                with suppress(OSError):
                    os.unlink(path)
