"""Plain bytes and file descriptors as tensors. A memfd stands in for a dma-buf."""

import errno
import mmap
import os
import struct

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nnjit
from tests.runtime.support import PATIENCE, X, affine, affine_of, layers, layers_of, model


def mapping(content):
    pages = mmap.mmap(-1, mmap.PAGESIZE)
    pages.write(content)
    return pages


@pytest.mark.parametrize("wrap", [bytes, bytearray, memoryview, mapping])
def test_bytes_that_are_long_enough_serve_as_an_input(rt, wrap):
    net, raw = rt.load(affine()), wrap(X.tobytes() + b"odd")
    ex = net.execution()
    ex.set_input(0, raw)
    for results in (
        ex.run(),
        net.run(raw),
        net.run(net.import_buffer(raw)),
        net.submit(raw).result(PATIENCE),
    ):
        assert_array_equal(results["y"], affine_of(X))
    with pytest.raises(
        nnjit.InputError, match=r"float32\[1, 4\], and cannot be read from 15 bytes. It needs 16"
    ):
        ex.set_input(0, bytes(15))


def test_bytes_with_a_shape_of_their_own_keep_it(rt):
    net = rt.load(model("g (uint8[h, w] x) => (uint8[h, w] y) { y = Identity(x) }"), ["reference"])
    image = np.arange(6, dtype=np.uint8).reshape(2, 3)
    views = image.data, memoryview(image.tobytes()).cast("B", (2, 3)), np.ctypeslib.as_ctypes(image)
    for given in (*views, *map(net.import_buffer, views)):
        assert_array_equal(net.run(given)["y"], image, strict=True)


@pytest.mark.parametrize("length", ["4", "n"])
def test_a_byte_for_each_wider_integer_is_converted(rt, length):
    net = rt.load(model(f"g (int32[{length}] x) => (int32[{length}] y) {{ y = Neg(x) }}"))
    values = bytearray([1, 2, 200, 0])
    for given in (values, memoryview(values), net.import_buffer(values), net.import_buffer(bytes(values))):
        assert net.run(given)["y"].tolist() == [-1, -2, -200, 0]
    memory, ex = np.array([7, 8, 9, 300], np.int32).tobytes(), net.execution()
    assert net.run(memory)["y"].tolist() == [-7, -8, -9, -300]
    ex.set_input_shape("x", (4,))
    assert ex.run(bytearray(memory))["y"].tolist() == [-7, -8, -9, -300]


def test_bytes_follow_the_layout_and_take_an_output(rt):
    ex, room = rt.load(affine("1, 2, 3, 4")).execution(), bytearray(101)
    image = np.arange(24, dtype=np.float32).reshape(1, 2, 3, 4)
    ex.set_input(0, image.transpose(0, 2, 3, 1).tobytes(), "NHWC")
    ex.set_output(0, room)
    ex.run()
    assert room == affine_of(image).tobytes() + bytes(5)


def test_a_dynamic_dimension_takes_all_bytes_unless_it_is_set(rt):
    ex, x = rt.load(layers()).execution(), np.arange(20, dtype=np.float32).reshape(5, 4)
    for rows in (3, 5, 2):
        ex.set_input(0, x[:rows].tobytes())
        assert_array_equal(ex.run()["y"], layers_of(x[:rows]))
    with pytest.raises(nnjit.InputError, match="set_input_shape"):
        ex.set_input(0, bytes(50))
    ex.set_input_shape(0, (4, 4))
    ex.set_input(0, mapping(x.tobytes()))
    assert_array_equal(ex.run()["y"], layers_of(x[:4]))


@pytest.fixture
def memfd():
    if not hasattr(os, "memfd_create"):
        pytest.skip("needs Linux")
    descriptor = os.memfd_create("frame")
    os.ftruncate(descriptor, 3 * mmap.PAGESIZE)
    yield descriptor
    os.close(descriptor)


def test_ranges_of_a_file_descriptor_are_used_in_place(rt, memfd):
    net, start, twin = rt.load(affine()), mmap.PAGESIZE + 64, os.dup(memfd)
    before = len(os.listdir("/proc/self/fd"))
    source, target = net.import_buffer(twin, offset=start), net.import_buffer(twin, offset=32, size=16)
    os.close(twin)
    assert (source.nbytes, target.nbytes) == (3 * mmap.PAGESIZE - start, 16)
    ex = net.execution()
    for x in (X, -X):
        os.pwrite(memfd, x.tobytes(), start)
        ex.run(source, out=target)
        assert os.pread(memfd, 48, 16) == bytes(16) + affine_of(x).tobytes() + bytes(16)
    assert {transfer.strategy for transfer in ex.transfers} == {"direct"}
    ex.close()
    del ex
    net.close()
    assert len(os.listdir("/proc/self/fd")) < before


def test_descriptors_that_do_not_serve(rt, memfd, tmp_path):
    net = rt.load(affine())
    for source, options, words in [
        (-1, {}, "cannot map"),
        (memfd, {"offset": 3 * mmap.PAGESIZE}, "has only"),
        (memfd, {"offset": 8, "size": 3 * mmap.PAGESIZE}, "has only"),
        (memfd, {"offset": -1}, "offset must be"),
        (memfd, {"size": 0}, "size must be"),
        (X, {"offset": 4}, "file descriptor"),
    ]:
        with pytest.raises(nnjit.InputError, match=words):
            net.import_buffer(source, **options)
    X.tofile(tmp_path / "x")
    with open(tmp_path / "x", "rb") as file:
        frozen = net.import_buffer(file.fileno())
    assert_array_equal(net.run(frozen)["y"], affine_of(X))
    with pytest.raises(nnjit.InputError, match="read-only"):
        net.run(X, out=frozen)


@pytest.mark.parametrize("offset", [0, 1], ids=["in place", "copied"])
def test_a_dma_buf_is_only_touched_between_its_synchronisations(rt, memfd, monkeypatch, offset):
    """The mock device shows its input at the start of an access, and takes the result at the end."""
    taken, interruptions = [], [OSError(errno.EAGAIN, "again")]

    def ioctl(descriptor, request, argument):
        if interruptions:
            raise interruptions.pop()
        (flags,) = struct.unpack("Q", argument)
        assert request == 0x40086200 and flags in (3, 7)
        if flags == 7:
            taken.append(os.pread(memfd, 16, 64))
        os.pwrite(memfd, X.tobytes() if flags == 3 else bytes(100), offset)

    monkeypatch.setattr("fcntl.ioctl", ioctl)
    net = rt.load(affine())
    source, target, ex = (
        net.import_buffer(memfd, offset=offset, size=16),
        net.import_buffer(memfd, offset=64),
        net.execution(),
    )
    ex.set_input(0, source)
    ex.set_output(0, target)
    for run in (
        ex.run,
        ex.run,
        lambda: net.run(source, out=target),
        lambda: net.submit(source, out=target).result(),
    ):
        taken.clear()
        run()
        assert affine_of(X).tobytes() in taken


def test_an_offset_and_a_size_may_be_numpys_integers(rt, memfd):
    os.pwrite(memfd, X.tobytes(), 100)
    net = rt.load(affine(), ["reference"])
    buffer = net.import_buffer(memfd, offset=np.uint8(100), size=np.prod(X.shape) * 4)
    assert_array_equal(net.run(buffer)["y"], affine_of(X))
