"""Lowers matmuls, convolutions, pools and attention to their kernels."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nnjit.compiler.epilogue import Epilogue
from nnjit.compiler.gpu import attention, operands
from nnjit.compiler.gpu.depthwise import emit_sliding
from nnjit.compiler.gpu.epilogue import sums_per_result
from nnjit.compiler.gpu.index import common_width
from nnjit.compiler.gpu.kernel import Kernel
from nnjit.compiler.gpu.lowering import GpuLowering
from nnjit.compiler.gpu.matmul import emit_product
from nnjit.compiler.gpu.operands import Operands
from nnjit.compiler.gpu.persistent import emit_persistent
from nnjit.compiler.gpu.persistent_attention import (
    can_be_persistent,
    emit_persistent_attention,
    prefers_persistent,
)
from nnjit.compiler.gpu.scalars import leaves_of, summed_as
from nnjit.compiler.gpu.softmax import Heads
from nnjit.compiler.gpu.tensors import spell_out, widest_access
from nnjit.compiler.gpu.tiling import Tiling, choose_tiling, tilings_by_rows
from nnjit.compiler.gpu.visibility import Visibility, surveyed
from nnjit.compiler.graph import Dim, Node, TensorType, Value, constant, dims, product
from nnjit.compiler.ops.functions import extremes
from nnjit.compiler.ops.matmuls import Attention, MatMul
from nnjit.compiler.ops.terms import input_term
from nnjit.compiler.ops.windows import Conv, Pool, Window
from nnjit.compiler.views import Storage, View


def lower_matmul(lowering: GpuLowering, op: MatMul, node: Node) -> None:
    x, shape = node.inputs[0], node.output.shape
    _lower_product(lowering, node, 1, lambda w: operands.of_product(lowering, x, w, shape))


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
    count = node.output.size * sums_per_result(given.right, epilogue)
    taps = product(given.left.window.kernel) if given.left.window else 1
    _emit_product(lowering, node.op.name, given, epilogue, 2 * count * taps * w.shape[-2])


def _emit_product(lowering: GpuLowering, label: str, given: Operands, last: Epilogue, flops: Dim = 0) -> None:
    for tiling, is_on in _tilings(lowering, given, last):
        first = last if tiling.splits == 1 else _keeping_splits(tiling, last.target, is_on)
        emit = emit_persistent if tiling.teams else emit_product
        emit(k := Kernel(lowering.device), given.left, given.right, tiling, first)
        views = [given.left.view, given.right.view, *first.views]
        lowering.add_kernel(k, "product", label, flops, views, is_on)
        if tiling.splits > 1:
            _add_splits(lowering, first.target, last, is_on)


def _tilings(lowering: GpuLowering, given: Operands, epilogue: Epilogue) -> list[tuple[Tiling, Dim]]:
    """Each with a size that is 1 where it is the one to run, and otherwise 0."""
    sums, rows = sums_per_result(given.right, epilogue), given.left.rows
    operations = sum(bool(term.args) for term in spell_out(lowering.device, epilogue).walk()) // sums
    large = (x.varies_along(-1) and any(map(x.varies_along, range(x.rank - 1))) for x in epilogue.operands)
    problem = given.problem._replace(operations=operations, residuals=sum(large), may_split=sums == 1)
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


def attention_decomposes(lowering: GpuLowering, op: Attention, node: Node) -> bool:
    """Whether the node must be two matmuls and a softmax."""
    if op.softcap or op.has_sinks or op.scale <= 0:
        return True
    q, _, values = node.inputs[:3]
    return not (lowering.tensor_core_type(q.dtype) and attention.fits(q.shape[-1], values.shape[-1]))


def lower_attention(lowering: GpuLowering, op: Attention, node: Node) -> None:
    batch, (length, width) = node.output.shape[:-2], node.output.shape[-2:]
    dtype = lowering.tensor_core_type(node.output.dtype)
    assert dtype

    def operand(view: View) -> View:
        is_ready = view.is_memory and view.dtype == dtype and widest_access(view, -1) >= 4
        view = view if is_ready else lowering.padded_copy(_distinct(view), dtype, view.shape[-1])
        return view.broadcast((*batch, *view.shape[-2:]))

    q, keys, values = (operand(lowering.view(value)) for value in node.inputs[:3])
    masks, _, bounds = op.scoring([*map(lowering.view, node.inputs[3:])])
    scores, rows = (*batch, length, keys.shape[-2]), (*batch, length, 1)
    visibility = Visibility([x.broadcast(scores) for x in masks], [x.broadcast(rows) for x in bounds])
    heads = Heads(op, q, keys, values, visibility, lowering.destination(node.output))

    def add(emit: Callable[[Kernel, Heads], None], visibility: Visibility, is_on: Dim) -> None:
        emit(k := Kernel(lowering.device), replace(heads, visibility=visibility))
        flops, views = 2 * product(scores) * (heads.depth + width), [q, keys, values, heads.target]
        lowering.add_kernel(k, "attention", op.name, flops, [*views, *visibility.views], is_on)

    is_large = prefers_persistent(heads) if can_be_persistent(lowering.device, heads) else 0
    if is_large == 0:
        add(attention.emit_attention, surveyed(lowering, visibility, dtype, 1), 1)
        return
    add(emit_persistent_attention, surveyed(lowering, visibility, dtype, is_large), is_large)
    if is_large != 1:
        add(attention.emit_attention, visibility, 1 - is_large)


def _distinct(view: View) -> View:
    """Return matrices without the leading axes' repetitions, as of heads that share their keys."""
    leading = [n if view.varies_along(axis) else 1 for axis, n in enumerate(view.shape[:-2])]
    return view.slice([0] * view.rank, [1] * view.rank, (*leading, *view.shape[-2:]))


def _keeping_splits(tiling: Tiling, target: View, is_on: Dim) -> Epilogue:
    type = TensorType(summed_as(tiling.dtype), (tiling.splits, *target.shape))
    return Epilogue(
        input_term(0, type.dtype), (), View.dense(Storage("temporary", type.nbytes * is_on), type)
    )
