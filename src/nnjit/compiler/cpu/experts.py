"""`GatherMatMul`, as in a mixture of experts. It reads only the chosen matrices, and each of them once.

One step sorts the rows by their matrix, into batches. The next multiplies each batch where its rows lie.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnjit.compiler.cpu.arithmetic import Arithmetic
from nnjit.compiler.cpu.kernel import KernelBuilder, Machine, Tensor
from nnjit.compiler.cpu.lowering import CpuLowering
from nnjit.compiler.cpu.matmul import MatMulKernel, Rows, Tile
from nnjit.compiler.cpu.packing import is_float16
from nnjit.compiler.cpu.weights import Blockwise, Narrow, Packed, Strided, Weights
from nnjit.compiler.graph import Array, Dim, Graph, Node, Origin, TensorType, Value, dims, product
from nnjit.compiler.llvm.index import Size, less, smaller
from nnjit.compiler.llvm.vector import F32, I64, Vector
from nnjit.compiler.ops.matmuls import GatherMatMul
from nnjit.compiler.ops.movement import reshape, transpose
from nnjit.compiler.optimize.weights import block_weights
from nnjit.compiler.views import View

_LARGEST_BATCH = 96
_WEIGHTS_PER_TASK = 1 << 17
_FEW_ROWS = 16  # A batch of so many prefetches all its weights.
_MATRIX, _FIRST, _COUNT = range(3)
_SOURCE, _TARGET = range(2)


@dataclass(frozen=True)
class _Routes:
    """Which rows meet which matrix."""

    batches: View
    """[batches, 3]: a matrix, and the first and the count of its `rows`. Spare batches count none."""
    rows: View
    """[rows, 2]: the bytes from the start of the source to a row, and the same in the target."""


def experts_reason(op: GatherMatMul, node: Node) -> str | None:
    x, matrices, _ = node.inputs
    if x.dtype.itemsize < F32.itemsize:
        return f"there is no {op.name} kernel for {x.dtype.name}"
    return "its matrices are empty" if 0 in matrices.shape else None


def lower_experts(lowering: CpuLowering, op: GatherMatMul, node: Node, graph: Graph) -> None:
    (x, matrices, indices), (*outer, columns) = node.inputs, node.output.shape
    (count, depth, _), rows = matrices.shape, product(outer)
    arithmetic = Arithmetic.plain(lowering.machine.target, x.dtype)
    if matrices.is_constant:
        weights = _packed(lowering.machine, arithmetic, matrices)
    else:
        weights = Strided(arithmetic, lowering.with_dense_rows(lowering.view(matrices)), 1, _LARGEST_BATCH)
    source = lowering.with_dense_rows(lowering.view(x)).broadcast((*outer, depth))
    target = View.temporary(TensorType(x.dtype, (*outer, weights.width)))
    lowering.place(node.output, target.narrow(-1, 0, columns))

    shapes = (dims.minimum(rows, count + rows // _LARGEST_BATCH), 3), (rows, 2), (count,)
    *tables, cursors = (View.temporary(TensorType(I64, shape)) for shape in shapes)
    chosen = lowering.in_memory(lowering.view(indices)).broadcast(tuple(outer))
    own = cursors.gather(0, chosen, node.origins[0] if node.origins else Origin(node.name, op.name))
    routes, flops = _Routes(*tables), 2 * node.output.size * depth
    lowering.add_kernel("route", 0, [*tables, chosen], _emit_routing, routes, cursors, own, source, target)
    read = weights.nbytes // weights.groups * dims.minimum(rows, count)
    arguments = routes, weights, source, target
    lowering.add_kernel(op.name, flops, [target, source], _emit_batches, *arguments, other_bytes=read)


def _packed(machine: Machine, arithmetic: Arithmetic, matrices: Value) -> Weights:
    """Return a group for each matrix, of whole vectors, and as narrow as the model stores it."""
    count, depth, columns = map(int, matrices.shape)
    joined = reshape(transpose(matrices, (1, 0, 2)), (depth, count * columns))

    def widened(array: Array) -> Array:
        spare = [(0, 0), (0, 0), (0, -columns % arithmetic.lanes)]
        return np.pad(array.reshape(-1, count, columns), spare).reshape(len(array), -1)

    if matrices.dtype == F32 and (blocks := block_weights(joined)):
        codes, scales, offsets = map(widened, blocks)
        return Blockwise(arithmetic, codes, scales, offsets, _LARGEST_BATCH, count)
    array = widened(joined.array)[None, None]
    if matrices.dtype == F32 and machine.target.converts_float16 and is_float16(array):
        return Narrow(arithmetic, array.astype(np.float16), _LARGEST_BATCH, count)
    return Packed(arithmetic, array, count, _LARGEST_BATCH)


def _emit_routing(
    k: KernelBuilder, routes: _Routes, cursors: View, own: View, source: View, target: View
) -> Dim:
    """Sort the rows by counting. `cursors` has a word for each matrix, and `own` looks up each row's."""
    batches, rows, each, chosen = (Tensor(k, view) for view in (routes.batches, routes.rows, cursors, own))
    matrices, outer = k.size(cursors.shape[0]), [*map(k.size, own.shape)]
    with k.loop(0, matrices) as matrix:
        each.at(matrix).set_word(0)
    with k.loops(outer) as place:
        cursor = chosen.looked_up(*place)
        cursor.set_word(cursor.word() + 1)

    filled = [k.variable(0), k.variable(0)]  # batches, and rows
    with k.loop(0, matrices, 1, filled) as matrix:
        first = filled[1]
        end = first + each.at(matrix).word()
        each.at(matrix).set_word(first)
        with k.loop(first, end, _LARGEST_BATCH, filled) as start:
            for field, item in enumerate([matrix, start, smaller(end - start, _LARGEST_BATCH)]):
                batches.at(filled[0], field).set_word(item)
            filled[0] = k.variable(filled[0] + 1)
        filled[1] = k.variable(end)
    with k.loop(filled[0], k.size(routes.batches.shape[0])) as spare:
        batches.at(spare, _COUNT).set_word(0)

    with k.loops(outer) as place:
        cursor = chosen.looked_up(*place)
        cursor.set_word((row := cursor.word()) + 1)
        for field, view in enumerate([source, target]):
            steps = (k.size(stride * view.dtype.itemsize) for stride in view.strides)
            rows.at(row, field).set_word(sum(i * step for i, step in zip(place, steps, strict=False)))
    return 1


def _emit_batches(k: KernelBuilder, routes: _Routes, weights: Weights, source: View, target: View) -> Dim:
    """A task multiplies one batch by some columns of its matrix."""
    depth, size, width = source.shape[-1], source.dtype.itemsize, weights.width
    block = (_WEIGHTS_PER_TASK // weights.panel // dims.maximum(depth, 1) + 1) * weights.panel
    counts = [routes.batches.shape[0], dims.ceil_div(width, block)]
    batch, part = k.task_indices(counts)
    batches, places, left, result = (
        Tensor(k, view) for view in (routes.batches, routes.rows, source, target)
    )
    count, column = batches.at(batch, _COUNT).word(), part * k.size(block)

    with k.when(less(0, count)):
        matrix, first = k.dim(batches.at(batch, _MATRIX).word()), batches.at(batch, _FIRST).word()

        def offset(row: Size, field: int) -> Size:
            return places.at(first + row, field).word()

        def finish(tile: Tile, sums: list[Vector]) -> None:
            for i, row in enumerate(sums):
                (result.at() + offset(tile.row + i, _TARGET) + (column + tile.column) * size).store(row)

        run = weights.block
        walk = [(k.size(depth) // run, run * size), (run, size)] if run else [(k.size(depth), size)]
        rows = Rows(count, lambda _, row: left.at() + offset(row, _SOURCE), walk)
        image, group = ((matrix,), 0) if weights.varies_by_image else ((), matrix)
        taken = k.dim(smaller(k.size(block), k.size(width) - column))
        columns = weights.columns(k, image, group, k.dim(column), taken)
        MatMulKernel(weights.arithmetic, rows, columns, finish, prefetch_for=_FEW_ROWS).emit(k)
    return product(counts)
