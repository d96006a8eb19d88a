"""Packs the rows that meet block-quantised weights: as they are, or in 8 bits with a scale for each run."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnjit.compiler.cpu.block_weights import U8, BlockLayout
from nnjit.compiler.cpu.kernel import KernelBuilder, Tensor
from nnjit.compiler.graph import Dim, TensorType, dims
from nnjit.compiler.llvm.index import Size, divide
from nnjit.compiler.llvm.memory import Pointer
from nnjit.compiler.llvm.shuffles import fold, padded
from nnjit.compiler.llvm.vector import F32, I32, Vector
from nnjit.compiler.views import View

BAND = 64
"""The rows that meet each weight while it is in a register."""
BIAS = 1.5 * 2**23
"""Near this float, the bits count in steps of 1. So adding it rounds, and bits convert at no cost."""
BIAS_BITS = int(np.float32(BIAS).view(np.int32))
SCALE, START, TOTAL = range(3)
"""What a record has for each row, after the codes: the size of a step; the bits of `BIAS`, less what the
weights' middle code adds to the sum of products; and the sum of the rounded numbers."""

_LEAST_MAGNITUDE = 2e-36  # Its step is still a normal float.
_CYCLES_PER_RUN = 20


@dataclass(frozen=True)
class RowLayout:
    """Rows as records [bands, runs, groups], each for one run of a `group` of rows.

    A record is floats, or codes [words, group, word] in the order in which the weights' bytes give theirs.
    """

    run: int
    runs: int
    word: int
    bits: int
    """Those of the weights."""
    is_rounded: bool

    @staticmethod
    def beside(weights: BlockLayout, is_rounded: bool) -> RowLayout:
        runs = weights.blocks * weights.block // weights.run
        return RowLayout(weights.run, runs, weights.word, weights.bits, is_rounded)

    @property
    def group(self) -> int:
        """The rows that one instruction multiplies."""
        return self.word // 4 if self.is_rounded else 1

    def temporary(self, rows: Dim) -> View:
        groups = dims.minimum(dims.ceil_div(rows, self.group), BAND // self.group)
        nbytes = self.group * (self.run + 3 * 4) if self.is_rounded else self.run * 4
        return View.temporary(TensorType(U8, (dims.ceil_div(rows, BAND), self.runs, groups, nbytes)))

    def field(self, record: Pointer, number: int) -> Pointer:
        return record + self.group * (self.run + 4 * number)


def emit_packing(k: KernelBuilder, layout: RowLayout, source: View, packed: View) -> Dim:
    """`source` is [rows, depth]. Zeros follow it, up to the last run."""
    x, records, (rows, depth) = Tensor(k, source), Tensor(k, packed), source.shape
    start, stop, tasks = k.task_range(rows, layout.runs * _CYCLES_PER_RUN)
    with k.loop(start, stop) as row:
        band, within = divide(row, BAND)
        group, member = divide(within, layout.group)
        whole, rest = divmod(int(depth), layout.run)
        if whole:
            with k.loop(0, whole) as run:
                numbers = x.load([row, run * layout.run], layout.run)
                _pack_run(layout, numbers, records.at(band, run, group), member)
        for run in range(whole, layout.runs):
            is_begun = rest and run == whole
            numbers = x.load([row, run * layout.run], rest) if is_begun else k.full(0, F32, layout.run)
            _pack_run(layout, padded(numbers, layout.run), records.at(band, run, group), member)
    return tasks


def _pack_run(layout: RowLayout, numbers: Vector, record: Pointer, member: Size) -> None:
    if not layout.is_rounded:
        record.store(numbers)
        return
    # A NaN or an infinity makes the scale NaN. As integers, their bits exceed those of any number.
    magnitudes = numbers.real("abs").bitcast(I32)
    largest = fold(magnitudes, lambda a, b: a.extreme("max", b))
    largest = largest.extreme("max", int(np.float32(_LEAST_MAGNITUDE).view(np.int32))).bitcast(F32)
    scale = largest.fma(1 / 127, largest - largest)
    steps = numbers.fma((largest.like(127) / largest).splat(layout.run), BIAS).bitcast(I32) - BIAS_BITS
    total = fold(steps, lambda a, b: a + b)

    word, fields = layout.word, 8 // layout.bits
    starts = range(0, layout.run, word * fields)
    order = [start + i * fields + field for start in starts for field in range(fields) for i in range(word)]
    codes = steps.cast(U8).shuffle(order).bitcast(np.dtype(f"u{word}"))
    (record + member * word).store(codes, layout.group * word)
    first = total * -(1 << layout.bits - 1) + BIAS_BITS
    for number, value in ((SCALE, scale), (START, first), (TOTAL, total.cast(F32) * scale)):
        (layout.field(record, number) + member * 4).store(value)
