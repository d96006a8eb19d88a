"""Keeping data movement on the integers: `Dequantize` sinks, `Quantize` rises, and they cancel."""

from __future__ import annotations

import numpy as np

from nnjit.compiler.graph import Graph, Node, Op, Value
from nnjit.compiler.ops.indexing import Gather
from nnjit.compiler.ops.movement import Broadcast, Concat, Pad, Reshape, Slice, Transpose, reshape
from nnjit.compiler.ops.quantization import Dequantize, Quantize
from nnjit.compiler.ops.reduction import Reduce
from nnjit.compiler.ops.windows import Pool
from nnjit.compiler.optimize.driver import Declined, Outcome, rule
from nnjit.compiler.optimize.matching import aligned, is_private, producer, uniform, view_of

_SELECTING = (Reshape, Transpose, Slice, Broadcast, Concat, Pad, Gather, Pool, Reduce)


def grid(node: Node) -> tuple[Value, Value] | None:
    """The scale and the zero point as scalars, if they are constant, per tensor and keep the order."""
    _, scale, zero_point = node.inputs
    if scale.size != 1 or zero_point.size != 1 or not zero_point.is_constant:
        return None
    is_plain = scale.dtype == np.float32 and zero_point.dtype.kind in "iu" and zero_point.dtype.itemsize <= 2
    if not is_plain or not 1e-30 < (uniform(scale) or 0) < 1e30:
        return None
    return reshape(scale, ()), reshape(zero_point, ())


def _same_grid(a: Node, b: Node) -> bool:
    pairs = zip(a.inputs[1:], b.inputs[1:], strict=True)
    return all(x.dtype == y.dtype and uniform(x) is not None and uniform(x) == uniform(y) for x, y in pairs)


def _selected_inputs(node: Node) -> int:
    """The number of leading inputs from whose elements the node only picks; 0 if it computes."""
    op = node.op
    if isinstance(op, Pool):
        pads = zip(op.window.pads, op.window.kernel, op.window.dilations, strict=True)
        always_meets_data = all(
            n == 0 or (isinstance(n, int) and n < size and gap == 1) for pair, size, gap in pads for n in pair
        )
        return op.function == "maximum" and always_meets_data
    if isinstance(op, Reduce):
        return op.function in ("maximum", "minimum") and 0 not in node.inputs[0].shape
    return 1 if isinstance(op, Gather) else len(node.inputs)


@rule(*_SELECTING)
def sink_dequantize(graph: Graph, node: Node, op: Op) -> Outcome:
    count = _selected_inputs(node)
    first = next(filter(None, (producer(x, Dequantize) for x in node.inputs[:count])), None)
    if not first or not (found := grid(first)):
        return None
    stored = []
    for x in node.inputs[:count]:
        if (source := producer(x, Dequantize)) and _same_grid(source, first):
            stored.append(source.inputs[0])
        elif x.is_constant and (Dequantize.of(q := Quantize.of(x, *found), *found).array == x.array).all():
            stored.append(q)
        else:
            return Declined("its inputs are not quantised alike")
    return Dequantize.of(*op.apply(*stored, *node.inputs[count:]), *found)


@rule(Gather)
def gather_before_dequantize(graph: Graph, node: Node, op: Gather) -> Outcome:
    """A quantised table stays narrow; only the rows that are looked up widen."""
    table, indices = node.inputs
    if not table.is_constant or not table.producer or not isinstance(table.op, Dequantize):
        return None
    stored, scale, zero_point = table.producer.inputs

    def rows(x: Value) -> Value:
        shape = aligned(x.shape, table.rank)
        if shape[op.axis] == 1 and x is not stored:
            return reshape(x, (*shape[: op.axis], *[1] * indices.rank, *shape[op.axis + 1 :]))
        return Gather.of(reshape(x, shape), indices, axis=op.axis)

    return Dequantize.of(rows(stored), rows(scale), rows(zero_point))


@rule(Quantize)
def cancel_requantization(graph: Graph, node: Node, op: Quantize) -> Outcome:
    source = producer(node.inputs[0], Dequantize)
    return source.inputs[0] if source and grid(node) and _same_grid(source, node) else None


@rule(Quantize)
def raise_quantize(graph: Graph, node: Node, op: Quantize) -> Outcome:
    x = node.inputs[0]
    source = producer(x, *_SELECTING)
    if not source or not (count := _selected_inputs(source)) or not (found := grid(node)):
        return None
    if not is_private(graph, x):
        return Declined("the float tensor is needed too")
    if not _is_worth_passing(graph, source):
        return Declined("it would quantise more elements than before")
    stored = [Quantize.of(part, *found) for part in source.inputs[:count]]
    return source.op.apply(*stored, *source.inputs[count:])[0]


def _is_worth_passing(graph: Graph, node: Node) -> bool:
    x = node.inputs[0]
    if isinstance(node.op, Slice):
        return view_of(node.output) is not None
    if isinstance(node.op, Gather | Pool):
        return x.producer is not None and is_private(graph, x)
    return not isinstance(node.op, Reduce)


RULES = (cancel_requantization, sink_dequantize, gather_before_dequantize, raise_quantize)
