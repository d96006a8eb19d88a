"""Running sums and products. Those of float32 are kept in float64, so their order hardly shows."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from nnjit.compiler.cpu import scalars
from nnjit.compiler.cpu.kernel import KernelBuilder, Tensor
from nnjit.compiler.cpu.lowering import CpuLowering
from nnjit.compiler.graph import Dim, Graph, Node, dims
from nnjit.compiler.llvm.index import Size, differs, divide, equals, less, smaller
from nnjit.compiler.llvm.vector import Vector
from nnjit.compiler.ops.cumulative import Accumulate
from nnjit.compiler.views import View

_COLUMNS = 1024
_F64 = np.dtype(np.float64)


def lower_accumulate(lowering: CpuLowering, op: Accumulate, node: Node, graph: Graph) -> None:
    source = lowering.with_dense_rows(lowering.view(node.inputs[0]))
    target = lowering.destination(node.output, dense_rows=True)
    lowering.add_kernel(op.name, source.type.size, [target, source], emit_accumulate, op, source, target)


def accumulate_reason(op: Accumulate, node: Node) -> str | None:
    dtype = node.output.dtype
    return None if scalars.is_plain(dtype) else f"there is no kernel that accumulates {dtype.name}"


def emit_accumulate(k: KernelBuilder, op: Accumulate, source: View, target: View) -> Dim:
    """An item is a block of the columns at one outer index."""
    outer, length, inner = source.shape
    blocks, columns = dims.ceil_div(inner, _COLUMNS), k.size(inner)
    first, last, tasks = k.task_range(outer * blocks, length * dims.minimum(inner, _COLUMNS) + 8)
    with k.keeping_subnormals(source.dtype.kind == "f"):
        if (is_single := equals(columns, 1)) is not False:
            with k.when(is_single), k.loop(first, last) as row:
                _Totals(k, op, *map(_as_one_column, (source, target))).along_lanes(row)
        if is_single is not True:
            with k.when(differs(columns, 1)), k.loop(first, last) as number:
                row, block = divide(number, k.size(blocks))
                _Totals(k, op, source, target).across_lanes(row, block * _COLUMNS)
    return tasks


class _Totals:
    def __init__(self, k: KernelBuilder, op: Accumulate, source: View, target: View) -> None:
        self.k, self.op, (_, length, self.inner) = k, op, source.shape
        if op.reverse:
            source, target = (x.slice((0, length - 1, 0), (1, -1, 1), x.shape) for x in (source, target))
        self.source, self.target, self.length = Tensor(k, source), Tensor(k, target), k.size(length)
        self.dtype = _F64 if source.dtype.kind == "f" else source.dtype
        self.lanes = min(max(k.target.vector_bytes // self.dtype.itemsize, 4), 16)
        self.neutral = -0.0 if op.function == "add" and self.dtype == _F64 else op.identity

    def along_lanes(self, row: Size) -> None:
        """Combine within each vector in logarithmic steps. A float64 has no bits to spare for that."""
        k, shift, total = self.k, int(self.op.exclusive), [self.k.full(self.neutral, self.dtype, 1)]
        if shift:
            self._store([row, 0, 0], total[0].like(self.op.identity), 1)
        widths = [1] if self.source.element == _F64 else [self.lanes, 1]
        for at, lanes in k.pieces(self.length - shift, widths, carried=total):
            items = self.source.load([row, at, 0], lanes, 1).cast(self.dtype)
            for distance in (1 << n for n in range((lanes - 1).bit_length())):
                earlier = [lane - distance if lane >= distance else lanes for lane in range(lanes)]
                items = items.binary(self.op.function, items.shuffle(earlier, items.like(self.neutral)))
            self._store([row, at + shift, 0], items.binary(self.op.function, total[0].splat(lanes)), 1)
            total[0] = total[0].binary(self.op.function, items.shuffle([lanes - 1]))

    def across_lanes(self, row: Size, start: Size) -> None:
        k, totals = self.k, self.k.scratch_tensor(self.dtype, _COLUMNS + self.lanes)
        columns = k.size(self.inner)
        count = columns if less(_COLUMNS, columns) is False else smaller(columns - start, _COLUMNS)
        leftover = columns % self.lanes if isinstance(columns, int) else None
        with k.loop(0, count, self.lanes) as at:
            totals.store(
                [at], k.full(self.op.identity if self.op.exclusive else self.neutral, self.dtype, self.lanes)
            )
        with k.loop(0, self.length) as step:
            for at, lanes in k.pieces(count, [self.lanes, 1], leftover):
                place, before = [row, step, start + at], totals.load([at], lanes)
                after = before.binary(self.op.function, self.source.load(place, lanes).cast(self.dtype))
                totals.store([at], after)
                self._store(place, before if self.op.exclusive else after, 2)

    def _store(self, place: list[Size], totals: Vector, along: int) -> None:
        self.target.store(place, totals.cast(self.target.element), along)


def _as_one_column(view: View) -> View:
    """Return `view` for the runs in which it has one column."""
    outer, step, _ = view.strides
    return replace(view, shape=(*view.shape[:2], 1), strides=(outer, 1 if step == view.shape[2] else step, 0))
