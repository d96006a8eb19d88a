"""Lowers matmuls, convolutions and pools to their kernels."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from nnjit.compiler.epilogue import Epilogue
from nnjit.compiler.gpu import operands
from nnjit.compiler.gpu.depthwise import emit_sliding
from nnjit.compiler.gpu.epilogue import RowSums, sums_per_result
from nnjit.compiler.gpu.gating import has_weights
from nnjit.compiler.gpu.index import common_width
from nnjit.compiler.gpu.kernel import Kernel
from nnjit.compiler.gpu.lowering import GpuLowering
from nnjit.compiler.gpu.matmul import emit_product
from nnjit.compiler.gpu.norms import powers_to_sum
from nnjit.compiler.gpu.operands import Operands
from nnjit.compiler.gpu.persistent import emit_persistent
from nnjit.compiler.gpu.precision import is_residual_stream, remainder_of
from nnjit.compiler.gpu.rotary import RotatedMatMul
from nnjit.compiler.gpu.scalars import F32, computed_type, summed_as
from nnjit.compiler.gpu.teams import accumulate
from nnjit.compiler.gpu.tensors import Tensor, Writer, finished_at_once, spell_out
from nnjit.compiler.gpu.tiling import Tiling, choose_tiling, tilings_by_rows
from nnjit.compiler.graph import Dim, Node, TensorType, Value, constant, dims, product
from nnjit.compiler.ops.functions import extremes
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.terms import input_term
from nnjit.compiler.ops.windows import Conv, Pool, Window
from nnjit.compiler.views import Storage, View

_THIN_GROUPS = (2, 4, 8)
"""Groups of so many channels would leave a matmul's tiles nearly empty."""


def lower_matmul(lowering: GpuLowering, op: MatMul, node: Node) -> None:
    x, shape = node.inputs[0], node.output.shape
    _lower_product(lowering, node, 1, lambda w: operands.of_product(lowering, x, w, shape))


def lower_rotated(lowering: GpuLowering, op: RotatedMatMul, node: Node) -> None:
    (x, w, *extras), (*rows, columns) = node.inputs, node.output.shape
    given, shape = operands.of_product(lowering, x, w, node.output.shape), (*rows, columns // (2 * op.half))
    halves = lowering.destination(node.output).reshape((*shape, 2, op.half))
    assert halves
    first, second = (halves.narrow(-2, i, 1).transpose([*range(len(shape)), -1]) for i in range(2))
    views = tuple(lowering.view(value).broadcast(first.shape) for value in extras)
    epilogue = Epilogue(op.terms[0], views, first, (op.terms[1], second))
    _emit_product(lowering, op.name, given, epilogue, 2 * node.output.size * w.shape[0])


def lower_convolution(lowering: GpuLowering, op: Conv, node: Node) -> None:
    x, w = node.inputs[:2]
    depth = w.shape[-2]
    is_square = op.groups > 1 and x.shape[-1] == node.output.shape[-1]
    if is_square and (depth == 1 or (depth in _THIN_GROUPS and x.dtype == F32 and x.shape[-1] % 8 == 0)):
        _emit_sliding(lowering, node, op.window, lowering.in_memory(lowering.view(w)), "fma", op.fill)
    else:
        _lower_product(lowering, node, op.groups, lambda w: operands.of_convolution(lowering, op, x, w))


def lower_pool(lowering: GpuLowering, op: Pool, node: Node) -> None:
    function, fill = ("add", 0) if op.function == "sum" else ("max", extremes(node.inputs[0].dtype)[0])
    _emit_sliding(lowering, node, op.window, None, function, fill)


def _emit_sliding(
    lowering: GpuLowering, node: Node, window: Window, w: View | None, function: str, fill: float
) -> None:
    x, epilogue = lowering.in_memory(lowering.view(node.inputs[0])), lowering.epilogue(node)
    emit_sliding(k := Kernel(lowering.device), window, x, w, function, fill, epilogue)
    flops = node.output.size * product(window.kernel) * (2 * w.shape[-2] if w else 1)
    lowering.add_kernel(k, "sliding", node.op.name, flops, [x, epilogue.target, *epilogue.operands])


def _lower_product(
    lowering: GpuLowering, node: Node, groups: int, multiply_by: Callable[[Value], Operands]
) -> None:
    """Tensor cores take int8 weights, so wider ones are shifted: sum(x w) = sum(x (w - s)) + s sum(x)."""
    w, y, epilogue = node.inputs[1], node.output, lowering.epilogue(node)
    shift = operands.shift_into_int8(lowering, node)
    given = multiply_by(w if shift is None else constant(w.array - shift, np.int8))
    if epilogue.target.dtype == lowering.narrow != y.dtype and is_residual_stream(y):
        remainder = lowering.remainders[y] = lowering.memory_for(TensorType(np.dtype(np.uint8), y.shape))
        epilogue = replace(epilogue, twin=(remainder_of(epilogue.term, epilogue.target.dtype), remainder))
    epilogue = epilogue.with_views([*map(given.arrange, epilogue.views)])
    if shift is not None:
        type = TensorType(shift.dtype, (*node.output.shape[:-1], groups))
        summing = multiply_by(constant(np.ones((*map(int, w.shape[:-1]), groups), np.int8)))
        total, sums = input_term(0, type.dtype), summing.arrange(lowering.memory_for(type))
        _emit_product(lowering, "sum of inputs", summing, Epilogue(total, (), sums))
        shifts = given.arrange(View.of_array(shift).broadcast(node.output.shape))
        a, b = (input_term(len(epilogue.operands) + 1 + i, type.dtype) for i in range(2))
        extras = (*epilogue.operands, sums.broadcast(shifts.shape), shifts)
        exact = {0: total + a * b}
        twin = epilogue.twin and (epilogue.twin[0].substitute(exact), epilogue.twin[1])
        epilogue = Epilogue(epilogue.term.substitute(exact), extras, epilogue.target, twin)
    count = node.output.size * sums_per_result(given.left, given.right, epilogue)
    taps = product(given.left.window.kernel) if given.left.window else 1
    powers = powers_to_sum(y) if has_weights(node) else ()
    parts = _emit_product(lowering, node.op.name, given, epilogue, 2 * count * taps * w.shape[-2], powers)
    if powers:
        lowering.row_sums[y] = parts


def _emit_product(
    lowering: GpuLowering,
    label: str,
    given: Operands,
    last: Epilogue,
    flops: Dim = 0,
    powers: Sequence[int] = (),
) -> list[tuple[View | None, Dim]]:
    """Return each tiling's sums of `powers` of parts of the rows, if it has any, and where it runs."""
    found = []
    for tiling, is_on in _tilings(lowering, given, last):
        first, parts = last if tiling.splits == 1 else _keeping_splits(tiling, last.target, is_on), None
        if powers and tiling.splits == 1 and tiling.ends_in_registers:
            shape = (*given.left.row_shape, RowSums.part_count(tiling, given.right.rows), len(powers))
            with lowering.only_if(is_on):
                parts = lowering.memory_for(TensorType(F32, shape))
        emit, k = emit_persistent if tiling.teams else emit_product, Kernel(lowering.device)
        emit(k, given.left, given.right, tiling, first, RowSums(powers, parts) if parts else None)
        views = [given.left.view, given.right.view, *first.views]
        lowering.add_kernel(k, "product", label, flops, views, is_on)
        if tiling.splits > 1:
            _add_splits(lowering, first.target, last, is_on)
        found.append((parts, is_on))
    return found


def _tilings(lowering: GpuLowering, given: Operands, epilogue: Epilogue) -> list[tuple[Tiling, Dim]]:
    """Each with a size that is 1 where it is the one to run, and otherwise 0."""
    sums, rows = sums_per_result(given.left, given.right, epilogue), given.left.rows
    terms = {part for term, _ in spell_out(lowering.device, epilogue) for part in term.walk() if part.args}
    large = (
        x for x in epilogue.views[1:] if x.varies_along(-1) and any(map(x.varies_along, range(x.rank - 1)))
    )
    problem = given.problem._replace(
        operations=len(terms) // sums,
        residuals=sum(x.dtype.itemsize for x in large) / given.dtype.itemsize / sums,
        may_split=sums == 1,
    )
    if isinstance(rows, int) or not lowering.device.has_warps:
        return [(choose_tiling(lowering.device, problem), 1)]
    ranges = tilings_by_rows(lowering.device, problem._replace(rows=common_width(0, rows)))
    reached: list[Dim] = [1, *(dims.minimum(rows // least, 1) for least, _ in ranges[1:]), 0]
    chosen: dict[Tiling, Dim] = {}
    for (_, tiling), (start, end) in zip(ranges, itertools.pairwise(reached), strict=True):
        chosen[tiling] = chosen.get(tiling, 0) + start - end
    return [*chosen.items()]


def _add_splits(lowering: GpuLowering, partial: View, epilogue: Epilogue, is_on: Dim) -> None:
    """Sum in a fixed order, which atomics would not, and finish."""
    k, lanes, shape = Kernel(lowering.device), finished_at_once(epilogue), epilogue.target.shape
    writer, parts = (
        Writer(k, epilogue, lanes, [len(shape) - 1, 1]),
        Tensor(k, partial, [1, len(shape) - 1, 1]),
    )
    row, piece = k.spread([product(shape[:-1]), shape[-1] // lanes])
    fetched = writer.fetch([row, piece * lanes])
    first, *others = (parts.load([i, row, piece * lanes], lanes) for i in range(int(partial.shape[0])))
    totals = [k.variable(computed_type(partial.dtype), lane) for lane in first]
    for other in others:
        for total, lane in zip(totals, other, strict=True):
            accumulate(k, "add", partial.dtype, total, lane)
    writer.finish([row, piece * lanes], totals, fetched)
    lowering.add_kernel(k, "splits", "sum of splits", partial.type.size, [partial, *epilogue.views], is_on)


def _keeping_splits(tiling: Tiling, target: View, is_on: Dim) -> Epilogue:
    type = TensorType(summed_as(tiling.dtype), (tiling.splits, *target.shape))
    return Epilogue(
        input_term(0, type.dtype), (), View.dense(Storage("temporary", type.nbytes * is_on), type)
    )
