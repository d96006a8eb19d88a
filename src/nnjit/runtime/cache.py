"""The folder of cached images. Whatever goes wrong in it is a miss."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal

from nnjit.errors import InputError, warn
from nnjit.lazy import importing
from nnjit.runtime.image import Image, ImageWriter

_DEFAULT_MEGABYTES = 8192
_ABANDONED_AFTER = 3600
"""Seconds after which a partial file belongs to a writer that was killed."""
_SMALL_WRITE = 1 << 16
_SMALL_WRITES_PER_TRIM = 64
_ALWAYS_CHECKED = 1 << 20
_FINE_TICK_NS, _COARSE_TICK_NS = 20_000_000, 3_000_000_000


def digest_of(content: Any) -> str:
    """Return a name for the bytes of a buffer."""
    return hashlib.sha256(content).hexdigest()[:40]


def key_of(*parts: object) -> str:
    """Return a key for plain values whose `repr` says everything about them."""
    return digest_of(ascii(parts).encode())


def status_of(file: BinaryIO) -> os.stat_result:
    """Return an open file's status, in which `st_ctime_ns` is the time of its last change on every system.

    On Windows, Python gives the time of creation, which misses a write that restores the modification time.
    """
    status = os.fstat(file.fileno())
    if sys.platform == "win32":
        with importing:
            import msvcrt

        basic_info = (ctypes.c_int64 * 5)()  # The fourth is the time of change, in 100 ns since 1601.
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
        ctypes.windll.kernel32.GetFileInformationByHandleEx(handle, 0, basic_info, ctypes.sizeof(basic_info))
        # Where the file system keeps no such time, the file may have changed just now.
        changed = (basic_info[3] - 116_444_736 * 10**9) * 100 if basic_info[3] else time.time_ns()
        status = os.stat_result(status, {"st_mtime_ns": status.st_mtime_ns, "st_ctime_ns": changed})
    return status


def unsettled_ns(status: os.stat_result) -> int:
    """Return for how much longer a file could change without its times changing too."""
    tick = _FINE_TICK_NS if status.st_mtime_ns % 10_000_000 else _COARSE_TICK_NS
    return max(0, max(status.st_mtime_ns, status.st_ctime_ns) + tick - time.time_ns())


def stamp_of(status: os.stat_result) -> tuple[int, ...]:
    """Return what identifies a settled file's content, without reading it."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Cache:
    """Images by key. With a `capacity` of 0 it holds nothing and touches no file."""

    def __init__(self, folder: Path = Path(), capacity: int = 0) -> None:
        self.folder, self.capacity = folder, capacity

    @staticmethod
    def from_environment() -> Cache:
        megabytes = os.environ.get("NNJIT_CACHE_MB") or str(_DEFAULT_MEGABYTES)
        if not megabytes.isdecimal():
            raise InputError(f"NNJIT_CACHE_MB must be a whole number of megabytes, got {megabytes!r}")
        folder = Path(os.environ.get("NNJIT_CACHE_DIR") or _default_folder()).absolute() / "entries"
        cache = Cache(folder, int(megabytes) << 20)
        with suppress(OSError):
            if cache.capacity and not cache._is_private():
                warn(
                    f"the cache {folder} is ignored, because another user could write machine code into it. "
                    "Make it yours alone (chmod go-w), or set NNJIT_CACHE_DIR."
                )
                return Cache(folder)
        return cache

    def read(self, key: str) -> Image | None:
        try:
            if not self.capacity or not self._is_private():
                return None
            with _open_shared(self.folder / key, "rb") as file:
                image, status = Image.read(file), os.fstat(file.fileno())
        except (OSError, ValueError):
            return None
        if image.key != key or not self._is_intact(image, status):
            self.discard(key)
            return None
        with suppress(OSError):  # Trimming drops what has not been read for longest.
            os.utime(self.folder / key, ns=(time.time_ns(), status.st_mtime_ns))
        image.is_stored = True
        return image

    def write(self, key: str, build: Callable[[ImageWriter], Any]) -> Image:
        """Return the image whose blobs `build` adds and whose manifest it returns. Store it if possible."""
        partial = self.folder / f"{key}.{os.urandom(6).hex()}.partial"
        file = self._create(partial)
        try:
            writer = ImageWriter(file)
            image = writer.finish(build(writer), key)
            if file and writer.file and writer.is_worth_keeping:
                with suppress(OSError):
                    if (nbytes := os.fstat(file.fileno()).st_size) < self.capacity:
                        if self._is_trim_due(key, nbytes):
                            self._trim(self.capacity - nbytes)
                        os.replace(partial, self.folder / key)
                        image.is_stored = True
            return image
        finally:
            if file:
                file.close()
                with suppress(OSError):
                    partial.unlink()

    def recall(self, key: str, compute: Callable[[], Any]) -> Any:
        """Return the plain data that is stored under `key`, after storing `compute()` if there is none."""
        return (self.read(key) or self.write(key, lambda _: compute())).manifest

    def has(self, key: str) -> bool:
        return bool(self.capacity) and os.path.exists(self.folder / key)

    def discard(self, key: str) -> None:
        with suppress(OSError):
            (self.folder / key).unlink()

    def _is_intact(self, image: Image, status: os.stat_result) -> bool:
        """Check a large image once, and from then on know it by its place, size and time."""
        if status.st_size < _ALWAYS_CHECKED:
            return image.is_intact()
        seal = key_of("intact", stamp_of(status)[:-1], image.identity)  # Each read changes its ctime.
        if self.read(seal):
            return True
        is_settled = time.time_ns() - status.st_mtime_ns > _COARSE_TICK_NS
        if (is_intact := image.is_intact()) and is_settled:
            self.write(seal, lambda _: None)
        return is_intact

    def _create(self, path: Path) -> BinaryIO | None:
        with suppress(OSError):
            if self.capacity:
                self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
                self.folder.mkdir(0o700, exist_ok=True)
                if self._is_private():
                    return _open_shared(path, "x+b")
        return None

    def _is_private(self) -> bool:
        """Whether nobody but this user and the superuser can write here, as machine code requires."""
        status = self.folder.stat()
        return sys.platform == "win32" or (status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022)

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
                        files.append((status.st_atime_ns, status.st_size, item.path))
                    elif status.st_mtime < time.time() - _ABANDONED_AFTER:
                        os.unlink(item.path)
        for _, size, path in sorted(files, reverse=True):
            room -= size
            if room < 0:
                with suppress(OSError):
                    os.unlink(path)


@functools.cache
def source_stamps() -> tuple[tuple[str, tuple[int, ...]], ...]:
    """Return the path and the stamp of each of nnjit's source files, any of which may change an image."""
    package = os.path.dirname(os.path.dirname(__file__))
    found, folders = [], [package] if os.path.isdir(package) else []
    while folders:
        for item in os.scandir(folders.pop()):
            if item.name.endswith((".py", ".h")):
                found.append((item.path, stamp_of(item.stat())))
            elif item.name != "__pycache__" and item.is_dir():
                folders.append(item.path)
    return tuple(sorted(found))


def _default_folder() -> str:
    if sys.platform == "win32":
        return os.path.join(os.environ.get("LOCALAPPDATA") or os.path.expanduser("~"), "nnjit", "Cache")
    own = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(own), "nnjit")


def _open_shared(path: Path, mode: Literal["rb", "x+b"]) -> BinaryIO:
    """Open a file unbuffered, so that it can be renamed while it is mapped. Windows must be told that."""
    if sys.platform != "win32":
        return open(path, mode, buffering=0)
    with importing:
        import _winapi
        import msvcrt

    access, creation = (0xC0000000, 1) if "x" in mode else (0x80000000, 3)
    handle = _winapi.CreateFile(str(path), access, 7, 0, creation, 0x80, 0)
    return open(msvcrt.open_osfhandle(handle, os.O_BINARY), mode.replace("x", "r"), buffering=0)
