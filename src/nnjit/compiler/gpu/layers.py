"""Lowers matmuls, convolutions and pools to their kernels."""

from __future__ import annotations

import itertools
from collections.abc import Callable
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
from nnjit.compiler.gpu.norms import Moments, moments_of
from nnjit.compiler.gpu.operands import Operands
from nnjit.compiler.gpu.persistent import emit_persistent
from nnjit.compiler.gpu.rotary import RotatedMatMul
from nnjit.compiler.gpu.scalars import F32, leaves_of, summed_as
from nnjit.compiler.gpu.tensors import spell_out
from nnjit.compiler.gpu.tiling import Tiling, choose_tiling, tilings_by_rows
from nnjit.compiler.graph import Dim, Node, TensorType, Value, constant, dims, product
from nnjit.compiler.ops.functions import extremes
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.terms import call, input_term
from nnjit.compiler.ops.windows import Conv, Pool, Window
from nnjit.compiler.views import Storage, View


def lower_matmul(lowering: GpuLowering, op: MatMul, node: Node) -> None:
    x, shape = node.inputs[0], node.output.shape
    if has_weights(node) and (moments := moments_of(node)) and node.output.dtype == F32:
        _lower_before_norm(lowering, node, moments)
    else:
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


def lower_moments(lowering: GpuLowering, op: Moments, node: Node) -> None:
    """Without sums of parts, as where a matmul has not taken the work before the norm, it reads the rows."""
    (x,), target = node.inputs, lowering.destination(node.output)
    count, parts = len(op.powers), lowering.row_sums.get(x)
    first, second = input_term(0, F32), input_term(count - 1, F32)
    if parts is None:
        rows, mean = [lowering.view(x)] * count, call("mean", first)
        centered = first - mean if op.norm.centered else first
        variance = call("mean", centered * centered)
    else:
        rows = [parts.narrow(-1, i, 1).transpose(range(x.rank)) for i in range(count)]
        squares, mean = (call("sum", term) / int(x.shape[-1]) for term in (first, second))
        variance = call("max", squares - mean * mean, 0) if op.norm.centered else squares
    term = 1 / call("sqrt", variance + op.norm.epsilon)
    shape = (count, *rows[0].shape)
    if op.norm.centered:
        is_mean = View.of_array(np.arange(2, dtype=F32).reshape(2, *[1] * x.rank))
        term, rows = call("where", call("maximum", input_term(2, F32)) > 0, mean, term), [*rows, is_mean]
    ends = target.broadcast((1, *target.shape)).transpose([x.rank, *range(1, x.rank), 0])
    lowering.add_nest(term, (x.rank,), [view.broadcast(shape) for view in rows], ends, op.name)


def _lower_before_norm(lowering: GpuLowering, node: Node, moments: Moments) -> None:
    """The matmul also sums parts of its rows, and writes the narrow copy that the next one needs."""
    (x, w), y, epilogue = node.inputs[:2], node.output, lowering.epilogue(node)
    given = operands.of_product(lowering, x, w, y.shape)
    if (target := epilogue.target).dtype != given.dtype:
        copy = lowering.memory_for(TensorType(given.dtype, y.shape))
        epilogue = replace(epilogue, twin=(epilogue.term, copy))
        lowering.shared_copy((target, copy.dtype, y.shape[-1]), lambda: copy)
    ((tiling, _),) = _tilings(lowering, given, epilogue, sums_rows=True)
    shape = (*y.shape[:-1], RowSums.part_count(tiling, y.shape[-1]), len(moments.powers))
    parts = lowering.row_sums[y] = lowering.memory_for(TensorType(F32, shape))
    emit, k = emit_persistent if tiling.teams else emit_product, Kernel(lowering.device)
    emit(k, given.left, given.right, tiling, epilogue, RowSums(moments.powers, parts))
    views = [given.left.view, given.right.view, *epilogue.views, parts]
    lowering.add_kernel(k, "product", node.op.name, 2 * y.size * w.shape[0], views)


def lower_convolution(lowering: GpuLowering, op: Conv, node: Node) -> None:
    x, w = node.inputs[:2]
    if op.groups > 1 and x.shape[-1] == node.output.shape[-1] == op.groups:
        weights = lowering.in_memory(lowering.view(w)).transpose([*range(w.rank - 2), w.rank - 1])
        _emit_sliding(lowering, node, op.window, weights, "fma", op.fill)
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
    flops = node.output.size * product(window.kernel) * (2 if w else 1)
    lowering.add_kernel(k, "sliding", node.op.name, flops, [x, epilogue.target, *epilogue.operands])


def _lower_product(
    lowering: GpuLowering, node: Node, groups: int, multiply_by: Callable[[Value], Operands]
) -> None:
    """Tensor cores take int8 weights, so wider ones are shifted: sum(x w) = sum(x (w - s)) + s sum(x)."""
    w, epilogue = node.inputs[1], lowering.epilogue(node)
    shift = operands.shift_into_int8(lowering, node)
    given = multiply_by(w if shift is None else constant(w.array - shift, np.int8))
    epilogue = epilogue.with_views([*map(given.arrange, epilogue.views)])
    if shift is not None:
        type = TensorType(shift.dtype, (*node.output.shape[:-1], groups))
        summing = multiply_by(constant(np.ones((*map(int, w.shape[:-1]), groups), np.int8)))
        total, sums = input_term(0, type.dtype), summing.arrange(lowering.memory_for(type))
        _emit_product(lowering, "sum of inputs", summing, Epilogue(total, (), sums))
        shifts = given.arrange(View.of_array(shift).broadcast(node.output.shape))
        a, b = (input_term(len(epilogue.views) + i, type.dtype) for i in range(2))
        extras = (*epilogue.operands, sums.broadcast(shifts.shape), shifts)
        epilogue = Epilogue(epilogue.term.substitute({0: total + a * b}), extras, epilogue.target)
    count = node.output.size * sums_per_result(given.left, given.right, epilogue)
    taps = product(given.left.window.kernel) if given.left.window else 1
    _emit_product(lowering, node.op.name, given, epilogue, 2 * count * taps * w.shape[-2])


def _emit_product(lowering: GpuLowering, label: str, given: Operands, last: Epilogue, flops: Dim = 0) -> None:
    for tiling, is_on in _tilings(lowering, given, last):
        first = last if tiling.splits == 1 else _keeping_splits(tiling, last.target, is_on)
        emit = emit_persistent if tiling.teams else emit_product
        emit(k := Kernel(lowering.device), given.left, given.right, tiling, first, None)
        views = [given.left.view, given.right.view, *first.views]
        lowering.add_kernel(k, "product", label, flops, views, is_on)
        if tiling.splits > 1:
            _add_splits(lowering, first.target, last, is_on)


def _tilings(
    lowering: GpuLowering, given: Operands, epilogue: Epilogue, *, sums_rows: bool = False
) -> list[tuple[Tiling, Dim]]:
    """Each with a size that is 1 where it is the one to run, and otherwise 0."""
    sums, rows = sums_per_result(given.left, given.right, epilogue), given.left.rows
    terms = {part for term, _ in spell_out(lowering.device, epilogue) for part in term.walk() if part.args}
    large = (
        x for x in epilogue.views[1:] if x.varies_along(-1) and any(map(x.varies_along, range(x.rank - 1)))
    )
    problem = given.problem._replace(
        operations=len(terms) // sums,
        residuals=sum(max(x.dtype.itemsize // 2, 1) for x in large) / sums,
        may_split=sums == 1 and not sums_rows,
        sums_rows=sums_rows,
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
    parts, extras = [partial.item(i) for i in range(int(partial.shape[0]))], epilogue.operands
    first, *others = (input_term(len(extras) + i, partial.dtype) for i in range(len(parts)))
    inputs = {
        x.value: input_term(x.value - 1, x.dtype) if x.value else sum(others, first).cast(x.dtype)
        for x in leaves_of(epilogue.term)
    }
    term = epilogue.term.substitute(inputs)
    lowering.add_nest(term, (), [*extras, *parts], epilogue.target, "sum of splits", is_on)


def _keeping_splits(tiling: Tiling, target: View, is_on: Dim) -> Epilogue:
    type = TensorType(summed_as(tiling.dtype), (tiling.splits, *target.shape))
    return Epilogue(
        input_term(0, type.dtype), (), View.dense(Storage("temporary", type.nbytes * is_on), type)
    )
