import errno
import io
import os
import sys

import numpy as np
import pytest

import nnjit
from nnjit.mapping import page_out
from nnjit.runtime.cache import Cache
from tests.runtime.support import run_script

needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX modes and signals")


@pytest.fixture
def cache(cache_dir):
    return Cache.from_environment()


def blob(size, fill=7):
    return np.full(size, fill, np.uint8)


def write(cache, key, manifest, *blobs):
    return cache.write(key, lambda writer: ([*map(writer.add, blobs)], manifest)[1])


@pytest.mark.parametrize("size", [100, 5 << 20], ids=["read", "mapped"])
def test_blobs_come_back_aligned_and_read_only(cache, size):
    write(cache, "key", "manifest", blob(3), blob(0), blob(size, 9), blob(3), blob(size, 9))
    image = cache.read("key")
    write(cache, "key", "replaced")
    page_out(image.blobs[2])
    assert image.manifest == "manifest" and image.is_intact() and cache.read("other") is None
    assert [(b.size, set(b[:5])) for b in image.blobs] == [(3, {7}), (0, set()), (size, {9})], (
        "each is kept once"
    )
    assert all(b.ctypes.data % 64 == 0 and not b.flags.writeable for b in image.blobs if b.size)


def test_blobs_with_one_checksum_stay_apart(cache):
    a = np.arange(1 << 15)
    b = np.r_[1, 0, a[2:]]
    assert [x.view(a.dtype)[0] for x in write(cache, "key", None, a, b).blobs] == [0, 1]


def test_no_damage_goes_unnoticed(cache):
    write(cache, "key", "manifest", blob(20))
    path = cache.folder / "key"
    whole = path.read_bytes()
    flipped = [whole[:i] + bytes([whole[i] ^ 0x80]) + whole[i + 1 :] for i in range(len(whole))]
    for damaged in [*flipped, *(whole[:i] for i in range(len(whole))), whole + b"\0"]:
        path.write_bytes(damaged)
        if image := cache.read("key"):  # Only padding was hit.
            assert (image.manifest, image.blobs[0].tolist()) == ("manifest", [7] * 20)
    (cache.folder / "renamed").write_bytes(whole)
    assert cache.read("renamed") is None


def test_a_large_image_is_checked_once_and_again_after_a_change(cache, monkeypatch):
    write(cache, "key", None, blob(3 << 20))
    os.utime(cache.folder / "key", (1, 1))
    assert cache.read("key")
    with monkeypatch.context() as patch:
        patch.setattr("nnjit.runtime.image.page_out", None)
        assert cache.read("key")
    with open(cache.folder / "key", "r+b") as file:
        file.seek(2 << 20)
        file.write(b"\6")
    assert cache.read("key") is None


def test_the_size_is_capped_and_what_was_read_last_stays(cache_dir):
    cache = Cache(cache_dir / "entries", 10_000)
    for age, key in enumerate("abc"):
        write(cache, key, None, blob(3000))
        os.utime(cache.folder / key, (age, age))
    cache.read("a")
    write(cache, "d", None, blob(3000))
    huge = write(cache, "huge", None, blob(10_000))
    assert not huge.is_stored and huge.blobs[0].size == 10_000
    assert sorted(os.listdir(cache.folder)) == ["a", "c", "d"]


@pytest.mark.parametrize("room", [0, 1 << 20, 3 << 20, 6 << 20])
def test_on_a_full_disk_the_image_stays_in_memory(cache, monkeypatch, room):
    class Full(io.FileIO):
        def write(self, content):
            if self.tell() >= room:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(content[: room - self.tell()])

    monkeypatch.setattr("nnjit.runtime.cache._open_shared", lambda path, mode: Full(path, mode[:2]))
    blobs = [np.random.default_rng(n).integers(0, 256, n, np.uint8) for n in (100, 5 << 19, 4 << 20, 7)]
    image = write(cache, "key", "manifest", *blobs)
    assert not image.is_stored and not os.listdir(cache.folder)
    assert image.manifest == "manifest" and all(map(np.array_equal, image.blobs, blobs))


def test_a_writer_that_dies_leaves_the_old_entry(cache):
    write(cache, "key", "old")
    run_script("""
        import os
        from nnjit.runtime.cache import Cache
        Cache.from_environment().write("key", lambda writer: (writer.add(bytes(3 << 20)), os._exit(0)))
    """)
    (partial,) = cache.folder.glob("*.partial")
    os.utime(partial, (0, 0))
    write(cache, "large", None, blob(1 << 17))
    assert cache.read("key").manifest == "old" and not partial.exists()


@needs_posix
def test_racing_processes_see_only_whole_entries(cache):
    script = """
        import os
        from nnjit.runtime.cache import Cache
        cache, fill = Cache.from_environment(), 2 * bool(first := os.fork()) + bool(second := os.fork())
        build = lambda writer: [writer.add(bytes([fill]) * 50_000), fill]
        images = [cache.write("key", build) and cache.read("key") for _ in range(40)]
        is_whole = all(image.blobs[0][-1] == image.manifest[1] for image in images)
        children = [child for child in (first, second) if child] if second else []
        sys.exit(not is_whole or any(os.waitpid(child, 0)[1] for child in children))
    """
    assert run_script(script) == ""


@needs_posix
def test_the_folder_is_private(cache, cache_dir):
    write(cache, "key", "code")
    assert {folder.stat().st_mode & 0o777 for folder in (cache_dir, cache.folder)} == {0o700}
    cache.folder.chmod(0o777)
    assert cache.read("key") is None and not write(cache, "other", None).is_stored
    with pytest.warns(nnjit.Warning, match="ignored.*chmod"):
        assert not Cache.from_environment().capacity


@needs_posix
def test_a_read_only_cache_still_serves(cache):
    write(cache, "key", "code")
    cache.folder.chmod(0o500)
    write(cache, "other", None)
    assert cache.read("key").manifest == "code"
    cache.folder.chmod(0o700)


def test_settings(cache_dir, monkeypatch):
    monkeypatch.setenv("NNJIT_CACHE_MB", "0")
    assert not write(Cache.from_environment(), "key", None).is_stored and not cache_dir.exists()
    monkeypatch.delenv("NNJIT_CACHE_DIR")
    assert "nnjit" in Cache.from_environment().folder.parts
    monkeypatch.setenv("NNJIT_CACHE_MB", "lots")
    with pytest.raises(nnjit.InputError, match="NNJIT_CACHE_MB"):
        Cache.from_environment()
