"""Lowers attention for many queries to one of its two kernels on tensor cores."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from nnjit.compiler.gpu import attention
from nnjit.compiler.gpu.kernel import Kernel
from nnjit.compiler.gpu.lowering import GpuLowering
from nnjit.compiler.gpu.persistent_attention import (
    can_be_persistent,
    emit_persistent_attention,
    prefers_persistent,
)
from nnjit.compiler.gpu.softmax import Heads
from nnjit.compiler.gpu.survey import surveyed
from nnjit.compiler.gpu.tensors import widest_access
from nnjit.compiler.gpu.visibility import Visibility
from nnjit.compiler.graph import Dim, Node, dims, product
from nnjit.compiler.ops.matmuls import Attention
from nnjit.compiler.views import View

_FRAGMENT = 8
"""Heads are padded with zeros to a multiple of so many channels."""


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
        channels = dims.round_up(view.shape[-1], _FRAGMENT)
        is_ready = view.is_memory and view.dtype == dtype and widest_access(view, -1) >= 4
        if not is_ready or channels != view.shape[-1]:
            view = lowering.padded_copy(_distinct(view), dtype, channels)
        return view.broadcast((*batch, *view.shape[-2:]))

    q, keys, values = (operand(lowering.view(value)) for value in node.inputs[:3])
    masks, _, bounds = op.scoring([*map(lowering.view, node.inputs[3:])])
    scores, rows = (*batch, length, keys.shape[-2]), (*batch, length, 1)
    visibility = Visibility([x.broadcast(scores) for x in masks], [x.broadcast(rows) for x in bounds])
    target = lowering.destination(node.output)
    padded = target.type.with_shape((*batch, length, values.shape[-1]))
    heads = Heads(
        op, q, keys, values, visibility, target if width % _FRAGMENT == 0 else lowering.memory_for(padded)
    )

    operands = [*map(_distinct, (q, keys, values))]

    def add(emit: Callable[[Kernel, Heads], None], visibility: Visibility, is_on: Dim) -> None:
        emit(k := Kernel(lowering.device), replace(heads, visibility=visibility))
        flops, views = 2 * product(scores) * (heads.depth + width), [q, keys, values, heads.target]
        lowering.add_kernel(k, "attention", op.name, flops, [*views, *visibility.views], is_on)

    is_large = prefers_persistent(heads) if can_be_persistent(lowering.device, heads) else 0
    if is_large == 0:
        add(attention.emit_attention, surveyed(lowering, visibility, operands, op.scale, 1), 1)
    else:
        add(emit_persistent_attention, surveyed(lowering, visibility, operands, op.scale, is_large), is_large)
    if is_large not in (0, 1):
        add(attention.emit_attention, visibility, 1 - is_large)
    lowering.copy(heads.target.narrow(-1, 0, width), target)


def _distinct(view: View) -> View:
    """Return matrices without the leading axes' repetitions, as of heads that share their keys."""
    leading = [n if view.varies_along(axis) else 1 for axis, n in enumerate(view.shape[:-2])]
    return view.slice([0] * view.rank, [1] * view.rank, (*leading, *view.shape[-2:]))
