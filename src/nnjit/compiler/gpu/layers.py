"""Lowers matmuls, convolutions, pools and attention to their kernels."""

from __future__ import annotations

from nnjit.compiler.epilogue import Epilogue
from nnjit.compiler.gpu import attention, operands
from nnjit.compiler.gpu.depthwise import emit_sliding
from nnjit.compiler.gpu.kernel import Kernel
from nnjit.compiler.gpu.lowering import GpuLowering
from nnjit.compiler.gpu.matmul import emit_product
from nnjit.compiler.gpu.operands import Operands
from nnjit.compiler.gpu.scalars import leaves_of, summed_as
from nnjit.compiler.gpu.tensors import widest_access
from nnjit.compiler.gpu.tiling import Tiling, choose_tiling
from nnjit.compiler.graph import Dim, Node, TensorType, dims, product
from nnjit.compiler.ops.functions import extremes
from nnjit.compiler.ops.matmuls import Attention, MatMul
from nnjit.compiler.ops.terms import input_term
from nnjit.compiler.ops.windows import Conv, Pool, Window
from nnjit.compiler.views import Storage, View

_SIZE_CLASS = 32
"""A dynamic number of rows gets a second kernel, tiled for this many times more, or fewer."""


def lower_matmul(lowering: GpuLowering, op: MatMul, node: Node) -> None:
    x, w = node.inputs[:2]
    _emit_product(lowering, node, operands.of_product(lowering, x, w, node.output.shape))


def lower_convolution(lowering: GpuLowering, op: Conv, node: Node) -> None:
    x, w = node.inputs[:2]
    if op.groups > 1 and x.shape[-1] == node.output.shape[-1] == op.groups:
        weights = lowering.in_memory(lowering.view(w)).transpose([*range(w.rank - 2), w.rank - 1])
        _emit_sliding(lowering, node, op.window, weights, "fma", op.fill)
    else:
        _emit_product(lowering, node, operands.of_convolution(lowering, op, x, w))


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


def _emit_product(lowering: GpuLowering, node: Node, given: Operands) -> None:
    epilogue = lowering.epilogue(node)
    target, *extras = map(given.arrange, (epilogue.target, *epilogue.operands))
    taps = product(given.left.window.kernel) if given.left.window else 1
    flops = 2 * node.output.size * taps * node.inputs[1].shape[-2]
    last = Epilogue(epilogue.term, tuple(extras), target)
    for tiling, is_on in _tilings(lowering, given):
        first = last if tiling.splits == 1 else _keeping_splits(tiling, target, is_on)
        emit_product(k := Kernel(lowering.device), given.left, given.right, tiling, first)
        views = [given.left.view, given.right.view, first.target, *first.operands]
        lowering.add_kernel(k, "product", node.op.name, flops, views, is_on)
        if tiling.splits > 1:
            _add_splits(lowering, first.target, last, is_on)


def _tilings(lowering: GpuLowering, given: Operands) -> list[tuple[Tiling, Dim]]:
    """Each with a size that is 1 where it is the one to run, and otherwise 0."""
    problem, rows = given.problem, given.left.rows
    if isinstance(rows, int) or not lowering.device.has_warps:
        return [(choose_tiling(lowering.device, problem), 1)]
    is_large = problem.rows * problem.columns > lowering.device.units * 128 * 128
    few = max(1, problem.rows // _SIZE_CLASS if is_large else problem.rows)
    small, large = (
        choose_tiling(lowering.device, problem._replace(rows=n)) for n in (few, few * _SIZE_CLASS)
    )
    has_many = dims.minimum(rows // (few * 6), 1)
    return [(small, 1)] if small == large else [(small, 1 - has_many), (large, has_many)]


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
    if op.softcap or op.has_sinks or op.is_bounded:
        return True
    q, _, values = node.inputs[:3]
    return not (lowering.tensor_core_type(q.dtype) and attention.fits(q.shape[-1], values.shape[-1]))


def lower_attention(lowering: GpuLowering, op: Attention, node: Node) -> None:
    batch, (length, width) = node.output.shape[:-2], node.output.shape[-2:]
    dtype = lowering.tensor_core_type(node.output.dtype)
    assert dtype

    def operand(view: View) -> View:
        is_ready = view.is_memory and view.dtype == dtype and widest_access(view, -1) >= 4
        view = view if is_ready else lowering.padded_copy(view, dtype, view.shape[-1])
        return view.broadcast((*batch, *view.shape[-2:]))

    q, keys, values = (operand(lowering.view(value)) for value in node.inputs[:3])
    masks = [lowering.view(value).broadcast((*batch, length, keys.shape[-2])) for value in node.inputs[3:]]
    target = lowering.destination(node.output)
    attention.emit_attention(k := Kernel(lowering.device), op, q, keys, values, masks, target)
    flops = 2 * product(batch) * length * keys.shape[-2] * (keys.shape[-1] + width)
    lowering.add_kernel(k, "attention", op.name, flops, [q, keys, values, target, *masks])


def _keeping_splits(tiling: Tiling, target: View, is_on: Dim) -> Epilogue:
    type = TensorType(summed_as(tiling.dtype), (tiling.splits, *target.shape))
    return Epilogue(
        input_term(0, type.dtype), (), View.dense(Storage("temporary", type.nbytes * is_on), type)
    )
