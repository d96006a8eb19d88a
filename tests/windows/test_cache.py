"""The cache, on a system where a file that is open or mapped can be neither replaced nor deleted."""

import mmap
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

import nnjit
from tests.windows.support import Product, output_of, start_python

pytestmark = pytest.mark.usefixtures("cache_dir")

LOAD = """
import sys, nnjit
from tests.windows.support import Product
with nnjit.load(sys.argv[1]) as net:
    Product().check(net)
    print(net.cached)
"""


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def megabytes_in(folder):
    return sum(path.stat().st_size for path in files_in(folder)) / 2**20


def load_and_check(product, model=None):
    """Returns whether the load came from the cache."""
    with nnjit.load(model or product.content) as net:
        product.check(net)
        return net.cached


def test_this_system_guards_a_mapped_file(tmp_path):
    """Without that, the other tests here would prove little."""
    (path := tmp_path / "mapped").write_bytes(b"old")
    (tmp_path / "other").write_bytes(b"new")
    with open(path, "rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with mapping:
        for change in (path.unlink, lambda: os.replace(tmp_path / "other", path)):
            with pytest.raises(PermissionError):
                change()


@pytest.mark.parametrize("size", [8, 1024], ids=["small", "large"])
def test_a_second_load_is_cached_while_the_first_is_in_use(size):
    product = Product(size=size)
    assert not load_and_check(product)
    with nnjit.load(product.content) as first, nnjit.load(product.content) as second:
        assert first.cached and second.cached
        for net, rows in [(first, 1), (second, 200), (first, 200)]:
            product.check(net, rows)


def test_threads_and_processes_race_to_fill_it(tmp_path, cache_dir):
    product = Product()
    path = product.save(tmp_path / "model.onnx")
    others = [start_python("-c", LOAD, path) for _ in range(2)]
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(load_and_check, [product] * 3, [path] * 3))
    for process in others:
        output_of(process)
    with nnjit.load(path) as net:
        assert net.cached
        assert output_of(start_python("-c", LOAD, path)) == "True"


def test_the_cap_holds_once_the_entries_in_use_are_let_go(cache_dir, monkeypatch):
    monkeypatch.setenv("NNJIT_CACHE_MB", "10")
    products = [Product(seed) for seed in range(5)]
    with ExitStack() as stack:
        nets = [stack.enter_context(nnjit.load(product.content)) for product in products[:4]]
        for product, net in zip(products, nets, strict=False):
            product.check(net)
    assert [load_and_check(products[4]) for _ in range(2)] == [False, True]
    assert megabytes_in(cache_dir) <= 10


def test_a_cap_of_zero_turns_it_off(cache_dir, monkeypatch):
    monkeypatch.setenv("NNJIT_CACHE_MB", "0")
    assert [load_and_check(Product(size=8)) for _ in range(2)] == [False, False]
    assert not cache_dir.exists()


def test_the_folder_can_be_cleared_during_use_and_deleted_after_it(cache_dir):
    product = Product()
    load_and_check(product)
    with nnjit.load(product.content) as net:
        shutil.rmtree(cache_dir, ignore_errors=True)
        product.check(net, rows=200)
        load_and_check(product)
    shutil.rmtree(cache_dir)
    assert [load_and_check(product) for _ in range(2)] == [False, True]


@pytest.mark.parametrize("damage", ["a byte", "the end"])
def test_damaged_entries_are_replaced(cache_dir, damage):
    """So a load must let go of a damaged entry before it writes the new one."""
    product = Product()
    load_and_check(product)
    for path in files_in(cache_dir):
        if content := bytearray(path.read_bytes()):
            content[len(content) // 2] ^= 0x40
            path.write_bytes(content if damage == "a byte" else content[: len(content) // 2])
    assert [load_and_check(product) for _ in range(2)] == [False, True]


def test_entries_that_another_program_holds_open_cost_only_time(cache_dir):
    """As a virus scanner does. They are damaged, and cannot be replaced meanwhile."""
    product = Product(size=8)
    load_and_check(product)
    with ExitStack() as stack:
        for path in files_in(cache_dir):
            stack.enter_context(open(path, "wb"))
        held = set(files_in(cache_dir))
        load_and_check(product)
        assert not [path for path in set(files_in(cache_dir)) - held if "partial" in path.name]
    load_and_check(product)
    assert load_and_check(product)


@pytest.mark.parametrize("external", [None, "weights"], ids=["one file", "external data"])
def test_a_model_can_be_overwritten_and_deleted_while_it_is_loaded(tmp_path, external):
    old, new = Product(0), Product(1)
    path = old.save(tmp_path / "models/model.onnx", external)
    with nnjit.load(path) as cold, nnjit.load(path) as warm:
        new.save(path, external)
        load_and_check(new, path)
        shutil.rmtree(path.parent)
        for net in (cold, warm):
            old.check(net, rows=200)


def test_a_file_that_changes_but_keeps_its_size_and_time_is_a_miss(tmp_path):
    """`copy` and `shutil.copy2` overwrite a file in this way, and its time of creation stays too."""
    old, new = Product(0, 8), Product(1, 8)
    path = old.save(tmp_path / "model.onnx")
    status = path.stat()
    time.sleep(3.1)  # The cache does not trust a younger file's times.
    assert [load_and_check(old, path) for _ in range(2)] == [False, True]
    new.save(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not load_and_check(new, path)


def test_the_default_folder_is_in_the_local_application_data(tmp_path, monkeypatch):
    monkeypatch.delenv("NNJIT_CACHE_DIR")
    monkeypatch.setenv("LOCALAPPDATA", str(tmp_path / "Local"))
    load_and_check(Product(size=8))
    assert files_in(Path(tmp_path, "Local", "nnjit"))
