"""Scatters: a copy of the operand, and then the updates in their order.

Tasks share the axes that no index addresses, so no two meet at an element.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnjit.compiler.cpu import scalars
from nnjit.compiler.cpu.kernel import LINE, KernelBuilder, Tensor
from nnjit.compiler.cpu.lowering import CpuLowering
from nnjit.compiler.graph import Dim, Graph, Node, dims, product
from nnjit.compiler.llvm.index import Size, smaller
from nnjit.compiler.llvm.memory import Pointer
from nnjit.compiler.llvm.vector import BOOL, Vector
from nnjit.compiler.lowering import indexing_origin
from nnjit.compiler.ops.scatter import Combination, Scatter
from nnjit.compiler.program import THREADS
from nnjit.compiler.views import View, coalesce

_LEAST_PER_TASK = 1 << 14
_MOST_PER_TASK = 1 << 23


def lower_scatter(lowering: CpuLowering, op: Scatter, node: Node, graph: Graph) -> None:
    operand, updates, *indices = map(lowering.view, node.inputs)
    result = lowering.destination(node.output, dense_rows=True)
    lowering.copy(operand, result)
    places = result.elements_at(op.axes, indices, updates.shape, indexing_origin(node))
    if op.combination == "none":
        places, updates = (replace(x, dtype=np.dtype(f"u{x.dtype.itemsize}")) for x in (places, updates))
    views, is_indexed = coalesce([places, updates], [axis in op.axes for axis in range(result.rank)])
    if not is_indexed:
        views, is_indexed = [view.broadcast((1,)) for view in views], [True]
    flops = updates.type.size * (op.combination != "none")
    lowering.add_kernel(op.name, flops, [*views, *indices], emit_updates, op.combination, *views, is_indexed)


def scatter_reason(op: Scatter, node: Node) -> str | None:
    dtype = node.output.dtype
    is_known = op.combination == "none" or scalars.is_plain(dtype)
    return None if is_known else f"there is no kernel that can {op.combination} {dtype.name}"


def emit_updates(
    k: KernelBuilder, combination: Combination, places: View, updates: View, is_indexed: Sequence[bool]
) -> Dim:
    target, source, width = Tensor(k, places), Tensor(k, updates), places.shape[-1]
    starts, counts, tasks = _share(k, places, is_indexed)

    def update(place: Pointer, new: Vector, stride: Size | None = None) -> None:
        if combination != "none":
            function = {"add": "or", "mul": "and"}.get(combination) if new.dtype == BOOL else None
            new = scalars.apply(function or combination, place.load(new.dtype, new.lanes, stride), new)
        place.store(new, stride)

    has_rows = not is_indexed[-1] and not any(x.indices.varies_along(-1) for x in places.lookups)
    with (
        k.keeping_subnormals(places.dtype.kind == "f"),
        k.loops(counts[:-1] if has_rows else counts) as steps,
    ):
        at = [start + step for start, step in zip(starts, [*steps, 0], strict=False)]
        place, stride = target.looked_up(*at), target.strides[-1]
        if has_rows:
            lanes = k.target.vector_bytes // places.dtype.itemsize
            leftover = width % lanes if isinstance(width, int) else None
            for column, count in k.pieces(counts[-1], sorted({lanes, lanes // 4 or 1, 1})[::-1], leftover):
                update(place + column * stride, source.load([*at[:-1], at[-1] + column], count), stride)
        else:
            update(place, source.load(at, 1))
    return tasks


def _share(k: KernelBuilder, places: View, is_indexed: Sequence[bool]) -> tuple[list[Size], list[Size], Dim]:
    """Return the task's start and count on each axis, and the number of tasks.

    There are few, because each reads all indices that its axes share.
    """
    size, lengths, parts = places.type.size, [*places.shape], list[Dim]([1] * places.rank)
    wanted = dims.minimum(size // _LEAST_PER_TASK + 1, THREADS) + size // _MOST_PER_TASK
    if isinstance(size, int) and size < _LEAST_PER_TASK:
        return [0] * places.rank, [*map(k.size, lengths)], 1
    for axis in (axis for axis in range(places.rank) if not is_indexed[axis]):
        granule = 2 * LINE // places.dtype.itemsize if axis == places.rank - 1 else 1
        lengths[axis] = dims.round_up(dims.maximum(dims.ceil_div(places.shape[axis], wanted), 1), granule)
        parts[axis] = dims.ceil_div(places.shape[axis], lengths[axis])
        wanted = dims.ceil_div(wanted, dims.maximum(parts[axis], 1))
    starts = [index * k.size(length) for index, length in zip(k.task_indices(parts), lengths, strict=True)]
    spans = zip(starts, map(k.size, lengths), map(k.size, places.shape), strict=True)
    return starts, [smaller(length, end - start) for start, length, end in spans], product(parts)
