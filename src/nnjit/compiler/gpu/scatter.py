"""Scatters: a copy of the operand, and then the updates.

The updates are sorted by their destinations, and one thread applies all that meet at an element, in their
order. So the result is that of the reference in every run, which atomic operations would not give.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from nnjit.compiler.gpu import scalars
from nnjit.compiler.gpu.index import Code, Index, common_width
from nnjit.compiler.gpu.kernel import Kernel
from nnjit.compiler.gpu.lowering import GpuLowering
from nnjit.compiler.gpu.sort import sort_indices
from nnjit.compiler.gpu.teams import accumulate
from nnjit.compiler.gpu.tensors import MOST_LANES, Tensor, lanes_for
from nnjit.compiler.graph import Node, TensorType, product
from nnjit.compiler.lowering import indexing_origin
from nnjit.compiler.ops.scatter import Combination, Scatter
from nnjit.compiler.views import View


def lower_scatter(lowering: GpuLowering, op: Scatter, node: Node) -> None:
    """The *listed* axes are those along which destinations may meet. All other axes make up a row."""
    operand, updates, *indices = map(lowering.view, node.inputs)
    lowering.copy(operand, result := lowering.destination(node.output, dense_rows=True))
    if 0 in updates.shape:
        return
    places = result.elements_at(op.axes, indices, updates.shape, indexing_origin(node))
    if op.combination == "none" and places.dtype == updates.dtype and updates.storage.space != "counting":
        places, updates = (replace(x, dtype=np.dtype(f"u{x.dtype.itemsize}")) for x in (places, updates))
    axes = range(result.rank)
    listed = [i for i in axes if i in op.axes or any(x.indices.varies_along(i) for x in places.lookups)]
    places, updates = (
        x.transpose([*listed, *(i for i in axes if i not in listed)]) for x in (places, updates)
    )

    rank, unit = len(listed), common_width(MOST_LANES, *(result.strides[axis] for axis in listed))
    keys, order = (
        lowering.memory_for(TensorType(scalars.I32, (1, product(places.shape[:rank])))) for _ in "ko"
    )
    _emit_destinations(k := Kernel(lowering.device), places, rank, unit, keys.item(0))
    lowering.add_kernel(k, "destinations", "destinations", 0, [places, keys])
    sort_indices(lowering, keys, order)
    shape, strides = (result.type.size, *places.shape[rank:]), (unit, *places.strides[rank:])
    rows = View(places.storage, places.dtype, shape, strides, places.offset)
    _emit_updates(k := Kernel(lowering.device), op.combination, keys.item(0), order.item(0), updates, rows)
    lowering.add_kernel(
        k, "scatter", op.name, updates.type.size * (op.combination != "none"), [updates, result]
    )


def _emit_destinations(k: Kernel, places: View, rank: int, unit: int, keys: View) -> None:
    """Compute where each row of updates goes, in units of `unit` elements, and check its indices."""
    (item,), ranks = k.spread(keys.shape), [rank, places.rank - rank]
    offset = Tensor(k, places, ranks).offset([item, 0])
    for lookup in places.lookups:
        found, _ = k.checked(Tensor(k, lookup.indices, ranks).load([item, 0])[0], lookup.bound)
        offset += found * k.size(lookup.stride)
    Tensor(k, keys).store([item], [str(offset // unit)])


def _emit_updates(
    k: Kernel, combination: Combination, keys: View, order: View, updates: View, rows: View
) -> None:
    """Of the updates with one key, the last serves if it replaces the others, and else the first."""
    count, width = keys.shape[0], rows.rank - 1
    lanes = common_width(lanes_for(rows.dtype), rows.shape[-1]) if width else 1
    place, piece = k.spread([count, product(rows.shape[1:]) // lanes])
    source, target = Tensor(k, updates, [updates.rank - width, width]), Tensor(k, rows, [1, width])

    def sorted_at(at: Index) -> tuple[Code, Code]:
        """Return an update's number and its key, which is -1 beyond the ends."""
        is_inside = f"(u32){at} < (u32){k.size(count)}"
        item = Code(Tensor(k, order).load([at], 1, is_inside)[0])
        return item, Code(Tensor(k, keys).load([item], 1, is_inside, -1)[0])

    item, key = sorted_at(place)
    k.line(f"if ({sorted_at(place + (1 if combination == 'none' else -1))[1]} == {key}) return;")
    if combination == "none":
        target.store([key, piece * lanes], source.load([item, piece * lanes], lanes))
        return
    dtype = rows.dtype
    function = {"add": "or", "mul": "and"}.get(combination, combination) if dtype == np.bool_ else combination
    totals = [k.variable(scalars.computed_type(dtype), x) for x in target.load([key, piece * lanes], lanes)]
    with k.loop(k.size(count), place, unroll=False) as at:
        item, other = sorted_at(at)
        k.line(f"if ({other} != {key}) break;")
        for total, value in zip(totals, source.load([item, piece * lanes], lanes), strict=True):
            accumulate(k, function, dtype, total, value)
    target.store([key, piece * lanes], totals)
