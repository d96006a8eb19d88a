"""Packs the rows that meet block-quantised weights: as they are, or in 8 bits with a scale for each run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from nnjit.compiler.cpu.block_weights import U8, BlockLayout
from nnjit.compiler.cpu.kernel import KernelBuilder, Tensor
from nnjit.compiler.graph import Dim, TensorType, dims
from nnjit.compiler.llvm.index import Size, divide
from nnjit.compiler.llvm.memory import Pointer
from nnjit.compiler.llvm.shuffles import fold_each, padded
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
    whole, together = int(depth) // layout.run, k.target.lanes // 4

    def load(row: Size, run: Size, count: int) -> Vector:
        return (
            padded(x.load([row, run * layout.run], count), layout.run)
            if count > 0
            else k.full(0, F32, layout.run)
        )

    with k.loop(start, stop) as row:
        band, within = divide(row, BAND)
        group, member = divide(within, layout.group)
        for first, count in k.pieces(whole, [together]):
            runs = [first + i for i in range(count)]
            _pack(
                layout,
                [load(row, run, layout.run) for run in runs],
                [records.at(band, run, group) for run in runs],
                member,
            )
        for run in range(whole, layout.runs):
            _pack(
                layout,
                [load(row, run, int(depth) - run * layout.run)],
                [records.at(band, run, group)],
                member,
            )
    return tasks


def _pack(layout: RowLayout, runs: Sequence[Vector], records: Sequence[Pointer], member: Size) -> None:
    """Store a few runs of one row. Their scales are computed side by side."""
    if not layout.is_rounded:
        for numbers, record in zip(runs, records, strict=True):
            record.store(numbers)
        return
    # A NaN or an infinity makes the scale NaN. As integers, their bits exceed those of any number.
    largest = _fold_runs([x.real("abs").bitcast(I32) for x in runs], lambda a, b: a.extreme("max", b))
    largest = largest.extreme("max", int(np.float32(_LEAST_MAGNITUDE).view(np.int32))).bitcast(F32)
    scales, inverses = largest.fma(1 / 127, largest - largest), largest.like(127) / largest
    steps = [x.fma(inverses.splat(layout.run, i), BIAS).bitcast(I32) - BIAS_BITS for i, x in enumerate(runs)]
    totals = _fold_runs(steps, lambda a, b: a + b)
    details = {
        SCALE: scales,
        START: totals * -(1 << layout.bits - 1) + BIAS_BITS,
        TOTAL: totals.cast(F32) * scales,
    }

    word, fields = layout.word, 8 // layout.bits
    starts = range(0, layout.run, word * fields)
    order = [start + i * fields + field for start in starts for field in range(fields) for i in range(word)]
    for i, record in enumerate(records):
        codes = steps[i].cast(U8).shuffle(order).bitcast(np.dtype(f"u{word}"))
        (record + member * word).store(codes, layout.group * word)
        for number, values in details.items():
            (layout.field(record, number) + member * 4).store(values.shuffle([i]))


def _fold_runs(runs: Sequence[Vector], combine: Callable[[Vector, Vector], Vector]) -> Vector:
    lanes = runs[0].function.target.lanes
    parts = ([x.shuffle(range(at, at + lanes)) for at in range(0, x.lanes, lanes)] for x in runs)
    return fold_each([reduce(combine, registers) for registers in parts], combine)
