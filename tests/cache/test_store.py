import errno
import os
import sys

import numpy as np
import pytest

from nnjit.cache import Cache
from nnjit.errors import InputError
from tests.runtime.support import run_script

needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX modes and signals")


@pytest.fixture
def cache(cache_dir):
    return Cache.from_environment()


def blob(size, fill=7):
    return np.full(size, fill, np.uint8)


@pytest.mark.parametrize("size", [100, 2 << 20], ids=["read", "mapped"])
def test_blobs_come_back_aligned_and_read_only(cache, size):
    cache.write("key", b"document", [blob(3), blob(0), blob(size, 9)])
    entry = cache.read("key")
    cache.write("key", b"replaced")
    entry.page_out()
    assert entry.document == b"document" and entry.is_intact() and cache.read("other") is None
    assert [(b.size, set(b[:5])) for b in entry.blobs] == [(3, {7}), (0, set()), (size, {9})]
    assert all(b.ctypes.data % 64 == 0 and not b.flags.writeable for b in entry.blobs if b.size)


def test_no_damage_goes_unnoticed(cache):
    cache.write("key", b"document", [blob(20)])
    path = cache.folder / "key"
    whole = path.read_bytes()
    flipped = [whole[:i] + bytes([whole[i] ^ 0x80]) + whole[i + 1 :] for i in range(len(whole))]
    for damaged in [*flipped, *(whole[:i] for i in range(len(whole))), whole + b"\0"]:
        path.write_bytes(damaged)
        if (entry := cache.read("key")) and entry.is_intact():  # Only padding was hit.
            assert (entry.document, entry.blobs[0].tolist()) == (b"document", [7] * 20)
    (cache.folder / "renamed").write_bytes(whole)
    assert cache.read("renamed") is None


def test_the_size_is_capped_and_what_was_read_last_stays(cache_dir):
    cache = Cache(cache_dir / "entries", 10_000)
    for age, key in enumerate("abc"):
        cache.write(key, b"", [blob(3000)])
        os.utime(cache.folder / key, (age, age))
    cache.read("a")
    cache.write("d", b"", [blob(3000)])
    assert cache.write("huge", b"", [blob(10_000)]) is None
    assert sorted(os.listdir(cache.folder)) == ["a", "c", "d"]


def test_a_full_disk_is_a_miss_and_leaves_nothing(cache, monkeypatch):
    def fill(file, *_):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("nnjit.cache.store.write_entry", fill)
    assert cache.write("key", b"") is None and not os.listdir(cache.folder)


def test_a_writer_that_dies_leaves_the_old_entry(cache):
    cache.write("key", b"old")
    run_script("""
        import os
        from nnjit.cache import store
        store.write_entry = lambda file, *_: (file.write(b"half"), file.flush(), os._exit(0))
        store.Cache.from_environment().write("key", b"new")
    """)
    (partial,) = cache.folder.glob("*.partial")
    os.utime(partial, (0, 0))
    cache.write("large", b"", [blob(1 << 17)])
    assert cache.read("key").document == b"old" and not partial.exists()


@needs_posix
def test_racing_processes_see_only_whole_entries(cache):
    script = """
        import os
        from nnjit.cache import Cache
        cache, fill = Cache.from_environment(), 2 * bool(first := os.fork()) + bool(second := os.fork())
        entries = [cache.write("key", bytes([fill]), [np.full(50_000, fill, np.uint8)]) for _ in range(40)]
        is_whole = all(e.is_intact() and e.blobs[0][-1] == e.document[0] for e in entries)
        children = [child for child in (first, second) if child] if second else []
        sys.exit(not is_whole or any(os.waitpid(child, 0)[1] for child in children))
    """
    assert run_script(script) == ""


@needs_posix
def test_the_folder_is_private(cache, cache_dir):
    cache.write("key", b"code")
    assert {folder.stat().st_mode & 0o777 for folder in (cache_dir, cache.folder)} == {0o700}
    cache.folder.chmod(0o777)
    assert cache.read("key") is None and cache.write("other", b"") is None


@needs_posix
def test_a_read_only_cache_still_serves(cache):
    cache.write("key", b"code")
    cache.folder.chmod(0o500)
    cache.write("other", b"")
    assert cache.read("key").document == b"code"
    cache.folder.chmod(0o700)


def test_settings(cache_dir, monkeypatch):
    monkeypatch.setenv("NNJIT_CACHE_MB", "0")
    assert Cache.from_environment().write("key", b"") is None and not cache_dir.exists()
    monkeypatch.delenv("NNJIT_CACHE_DIR")
    assert "nnjit" in Cache.from_environment().folder.parts
    monkeypatch.setenv("NNJIT_CACHE_MB", "lots")
    with pytest.raises(InputError, match="NNJIT_CACHE_MB"):
        Cache.from_environment()
