"""The write to a language model's cache. It reads the cache's length from the device, as decoding does."""

from __future__ import annotations

from nnjit.compiler.gpu.decoding import load_size, stored_size
from nnjit.compiler.gpu.index import Code, common_width
from nnjit.compiler.gpu.kernel import Kernel
from nnjit.compiler.gpu.lowering import GpuLowering
from nnjit.compiler.gpu.tensors import Tensor, lanes_for
from nnjit.compiler.graph import Node
from nnjit.compiler.ops.appending import AppendRows


def lower_append(lowering: GpuLowering, op: AppendRows, node: Node) -> None:
    """A thread writes a piece of a new row of each cache, or of a row of zeros that no new one covers."""
    views, targets = [*map(lowering.view, node.inputs)], [*map(lowering.destination, node.outputs)]
    pasts, news, starts = views[:-1:2], views[1::2], views[-1].broadcast(views[1].shape)
    (batch, heads, count, width), before = news[0].shape, pasts[0].shape[2]
    for past, target in zip(pasts, targets, strict=True):
        lowering.copy(past, target.narrow(2, 0, before))
    old_size, k, added = stored_size(lowering, before), Kernel(lowering.device), op.length - before
    lanes = common_width(lanes_for(targets[0].dtype), width)
    *head, row, piece = k.spread([batch, heads, count + added, width // lanes])
    (start,), old = Tensor(k, starts).load([head[0], 0, 0, 0]), load_size(k, old_size)
    length, is_new = k.index(old + k.size(added)), k.variable("const bool", f"{row} < {k.size(count)}")
    rows = [Tensor(k, new).load([*head, row, piece * lanes], lanes, is_new) for new in news]
    place, is_inside = k.checked(f"({start} + {row})", length, is_new)
    blank = k.index(old + row - k.size(count))
    with k.when(f"{is_new} ? {is_inside} : (u64)({blank} - {start}) >= (u64){k.size(count)}"):
        for target, values in zip(targets, rows, strict=True):
            Tensor(k, target).store([*head, Code(f"({is_new} ? {place} : {blank})"), piece * lanes], values)
    lowering.add_kernel(k, "append", op.name, 0, news * 2)
