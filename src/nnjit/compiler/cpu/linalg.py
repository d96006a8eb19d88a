"""Inverses and determinants, by Gauss-Jordan elimination with the largest pivot of each column."""

from __future__ import annotations

import math

import numpy as np

from nnjit.compiler.cpu.elementwise import LoopNest
from nnjit.compiler.cpu.kernel import KernelBuilder, Tensor
from nnjit.compiler.cpu.lowering import CpuLowering
from nnjit.compiler.graph import Dim, Graph, Node, Op, TensorType, dims, product
from nnjit.compiler.llvm.index import Size, differs, smaller
from nnjit.compiler.llvm.memory import Words
from nnjit.compiler.llvm.vector import BOOL, I64, Vector
from nnjit.compiler.ops.terms import input_term
from nnjit.compiler.views import View

_ELEMENTS_PER_TASK = 2048


def linalg_reason(op: Op, node: Node) -> str | None:
    dtype = node.output.dtype
    return None if dtype.itemsize >= 4 else f"there is no {op.name} kernel for {dtype.name}"


def lower_linalg(lowering: CpuLowering, op: Op, node: Node, graph: Graph) -> None:
    (x,), result = node.inputs, node.output
    *batch, side, _ = x.shape
    matrices, view = (product(batch), side, side), lowering.view(x)
    source = view.reshape(matrices)
    if source is None:
        lowering.copy(view, dense := View.temporary(x.type))
        source = View.dense(dense.storage, x.type.with_shape(matrices))
    shape = matrices if result.rank == x.rank else matrices[:1]
    target = View.dense(lowering.place(result, View.temporary(result.type)).storage, x.type.with_shape(shape))
    lowering.add_kernel(op.name, 2 * x.size * side, [target, source], _emit_task, source, target)


def _emit_task(k: KernelBuilder, source: View, target: View) -> Dim:
    """`source` is [matrices, N, N]. `target` has that shape for inverses, and one axis for determinants."""
    count, side, _ = source.shape
    each = k.size(share := _ELEMENTS_PER_TASK // dims.maximum(side * side, 1) + 1)
    elimination, result = _Elimination(k, source.type, keeps_inverse=target.rank > 1), Tensor(k, target)
    with k.keeping_subnormals(), k.loop(k.task * each, smaller((k.task + 1) * each, k.size(count))) as number:
        determinant, is_singular = elimination.run(source.item(k.dim(number)))
        if target.rank == 1:
            result.store([number], is_singular.where(determinant.like(0), determinant).cast(target.dtype))
        else:
            with k.loops([k.size(side)] * 2) as (row, column):
                item = elimination.matrix.load([row, column], 1)
                place = [number, row, elimination.order[column]]
                result.store(place, is_singular.where(item.like(math.nan), item))
    return dims.ceil_div(count, share)


class _Elimination:
    """Turns a matrix into its inverse in place, but with the columns in the `order` of the pivots' rows."""

    def __init__(self, k: KernelBuilder, matrices: TensorType, *, keeps_inverse: bool) -> None:
        self.k, self.keeps_inverse, self.dtype, side = k, keeps_inverse, matrices.dtype, matrices.shape[-1]
        self.lanes = k.target.vector_bytes // self.dtype.itemsize
        if isinstance(side, int):
            self.lanes = min(self.lanes, 1 << max(side - 1, 0).bit_length())
        padded, order = (
            TensorType(self.dtype, (side, dims.round_up(side, self.lanes))),
            TensorType(I64, (side,)),
        )
        self.matrix = Tensor(k, View.dense(k.scratch(padded.nbytes), padded))
        self.order = Words(k.pointer(View.dense(k.scratch(order.nbytes), order)).address)
        self.side, self.pitch = map(k.size, padded.shape)

    def run(self, source: View) -> tuple[Vector, Vector]:
        """Return the determinant in float64, and whether a pivot was 0."""
        k, matrix = self.k, self.matrix
        with k.loop(0, self.side) as row:
            self.order[row] = row
            matrix.store([row, self.pitch - self.lanes], k.full(0, self.dtype, self.lanes))
        inside = matrix.view.narrow(1, 0, source.shape[1])
        LoopNest.plan(input_term(0, self.dtype), (), [source], inside, k.target.lanes).emit(k)
        found = [k.full(1, np.dtype(np.float64), 1), k.full(0, BOOL, 1)]
        with k.loop(0, self.side, 1, found) as column:
            row = self._largest(column)
            with k.when(differs(row, column), found):
                self._swap(row, column)
                found[0] = -found[0]
            pivot = matrix.load([column, column], 1)
            found[:] = (
                found[0] * pivot.cast(np.dtype(np.float64)),
                found[1].binary("or", pivot.binary("eq", 0)),
            )
            self._eliminate(column, pivot.like(1) / pivot)
        return found[0], found[1]

    def _largest(self, column: Size) -> Size:
        """Return the row, from the diagonal down, with the largest magnitude in `column`."""
        k = self.k
        best = [k.full(-1, self.dtype, 1), Vector.counting(k, column, 0, 1)]
        with k.loop(column, self.side, 1, best) as row:
            size = self.matrix.load([row, column], 1).real("abs")
            is_larger = best[0].binary("lt", size)
            best[:] = is_larger.where(size, best[0]), is_larger.where(Vector.counting(k, row, 0, 1), best[1])
        return best[1].lane(0)

    def _swap(self, a: Size, b: Size) -> None:
        self.order[a], self.order[b] = self.order[b], self.order[a]
        with self.k.loop(0, self.pitch, self.lanes) as at:
            one, other = (self.matrix.load([row, at], self.lanes) for row in (a, b))
            self.matrix.store([a, at], other)
            self.matrix.store([b, at], one)

    def _eliminate(self, column: Size, reciprocal: Vector) -> None:
        """Clear `column` with its diagonal's row. It then holds the inverse's column, in place of zeros."""
        k, matrix, lanes = self.k, self.matrix, self.lanes
        own = column - column % lanes
        is_own = Vector.counting(k, own, 1, lanes).binary("eq", Vector.counting(k, column, 0, lanes))
        first_row, first = (0, 0) if self.keeps_inverse else (column + 1, own)

        def replace_item(row: Size, item: float) -> None:
            matrix.store(
                [row, own], is_own.where(k.full(item, self.dtype, lanes), matrix.load([row, own], lanes))
            )

        replace_item(column, 1)
        with k.loop(first, self.pitch, lanes) as at:
            matrix.store([column, at], matrix.load([column, at], lanes) * reciprocal.splat(lanes))
        with k.loop(first_row, self.side) as row, k.when(differs(row, column)):
            factor = -matrix.load([row, column], 1)
            replace_item(row, 0)
            for at, width in k.pieces(self.pitch - first, [4 * lanes, lanes]):
                places = [[n, first + at] for n in (column, row)]
                pivots, items = (matrix.load(place, width) for place in places)
                matrix.store(places[1], pivots.fma(factor.splat(width), items))
