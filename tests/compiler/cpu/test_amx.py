"""Products on tile registers. Where the processor has none, memory and vector code stand in for them."""

import contextlib

import numpy as np
import pytest

from nnjit.compiler.cpu import amx, integers
from nnjit.compiler.graph import constant
from nnjit.compiler.llvm import dots
from nnjit.compiler.llvm.vector import I32
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.windows import Conv, Window
from nnjit.compiler.views import View


class TilesInMemory:
    def __init__(self, k, words):
        self.words = words
        self.k, self.side, self.size = k, k.target.lanes, k.target.vector_bytes
        self.start = k.pointer(View(k.scratch(8 * self.side * self.size), I32, (), ()))

    def row(self, tile, index):
        return self.start + (tile * self.side + index) * self.size

    def in_use(self, room):
        return contextlib.nullcontext()

    def clear(self, tile):
        with self.k.loop(0, self.side) as i:
            self.row(tile, i).store(self.k.full(0, I32, self.side))

    def load(self, tile, start, stride):
        rows, lanes = (self.side, self.words) if tile in amx.LEFTS else (self.words, self.side)
        with self.k.loop(0, rows) as i:
            self.row(tile, i).store((start + i * stride).load(I32, lanes))

    def store(self, tile, start, stride):
        with self.k.loop(0, self.side) as i:
            (start + i * stride).store(self.row(tile, i).load(I32, self.side))

    def multiply(self, sums, left, right, element):
        with self.k.loops([self.side, self.words]) as (i, n):
            word, total = (self.row(left, i) + 4 * n).load(I32, self.side, 0), self.row(sums, i)
            total.store(
                dots.dot(total.load(I32, self.side), word, self.row(right, n).load(I32, self.side), element)
            )


@pytest.fixture(autouse=True)
def tiles(compiler, monkeypatch):
    """Returns the calls of the tile kernel."""
    if not compiler.target.is_x86:
        pytest.skip("only x86 has tile registers")
    if compiler.target.name != "amx":
        monkeypatch.setattr(amx, "TileRegisters", TilesInMemory)
        monkeypatch.setattr(integers, "of_bytes", lambda *_: [])
        monkeypatch.setattr(
            amx.TileArithmetic,
            "options",
            lambda a, _: [amx.TileArithmetic(a.target, a.left, a.right, a.sums)],
        )
    calls, emit = [], amx.emit_on_tiles
    monkeypatch.setattr(amx, "emit_on_tiles", lambda *arguments: calls.append(emit(*arguments)))
    return calls


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_any_number_of_rows(check, rng, tiles, dtype):
    w = constant(rng.integers(-128, 128, (192, 75), np.int8))
    x = rng.integers(0, 256, (300, 192)).astype(dtype)
    guarded = check(lambda x: MatMul.of(x, w) + 5, x[:40], dynamic_axes=(0,), threads=2)
    assert tiles
    for rows in (1, 15, 16, 17, 33, 300):
        guarded.check(x[:rows])


@pytest.mark.parametrize(
    ("size", "depth", "columns", "window"),
    [
        ((7, 7), 64, 48, [(3, 2), None, None, [(1, 1), (1, 0)]]),
        ((13, 15), 64, 700, [(3, 3), (2, 2), None, [(1, 1), (1, 1)]]),
        ((14, 14), 96, 33, [(1, 1), (2, 2)]),
        ((9, 40), 44, 16, [(2, 3), None, (2, 2)]),
        ((12, 45), 3, 20, [(7, 7), (2, 2), None, [(3, 3), (3, 3)]]),
    ],
)
def test_convolution_skips_the_rows_between_lines(check, rng, tiles, size, depth, columns, window):
    window = Window.of(*window)
    w = constant(rng.integers(-128, 128, (*window.kernel, depth, columns), np.int8))
    check(
        lambda x: Conv.of(x, w, window=window, fill=9),
        rng.integers(0, 256, (2, *size, depth), np.uint8),
        threads=2,
    )
    assert tiles


def test_a_few_weights_beyond_a_byte_are_added_afterwards(check, rng, tiles):
    w = rng.integers(-128, 128, (2, 3, 64, 43), np.int16)
    w.flat[rng.integers(w.size, size=9)] = rng.choice([-255, 255, 128], 9)
    x = rng.integers(0, 256, (1, 8, 40, 64), np.uint8)
    check(lambda x: Conv.of(x, constant(w), window=Window.of((2, 3), (2, 2))), x)
    assert tiles


@pytest.mark.parametrize(("taps", "depth", "stride"), [(251, 1, 10), (21, 3, 1)])
def test_a_sequence_whose_words_span_taps(check, rng, tiles, taps, depth, stride):
    w = constant(rng.integers(-128, 128, (taps, depth, 75), np.int8))
    window = Window.of((taps,), (stride,), None, [(2, 9)])
    check(lambda x: Conv.of(x, w, window=window, fill=9), rng.integers(0, 256, (2, 999, depth), np.uint8))
    assert tiles
