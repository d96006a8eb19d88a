"""Moves a loop's products with the items of a sequence ahead of it, where they are one large matmul.

Exporters spell a recurrent layer out as a loop, in which each trip reads all input weights for a few rows.
"""

from __future__ import annotations

from dataclasses import replace

from nnjit.compiler.graph import Dim, Expr, Node, Sizes, Value, dims, originating_from
from nnjit.compiler.graph.guards import isolate
from nnjit.compiler.ops.bodies import Body
from nnjit.compiler.ops.indexing import Gather
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.movement import Reshape, Slice

_MOST_GROWTH = 16  # of a sequence's memory


def project_ahead(body: Body, trip: str, limit: Dim | None) -> None:
    """Turn each `sequence[trip] @ weights` of a collected body into `(sequence @ weights)[trip]`."""
    for node in body.nodes:
        if not isinstance(node.op, MatMul) or not (item := _item_behind(node.inputs[0])):
            continue
        sequence, weights, (axis, index) = item.inputs[0], node.inputs[1], _position(item)
        if not (body.is_outer(sequence) and body.is_outer(weights) and weights.rank == 2):
            continue
        depth, width = weights.shape
        fits = weights.type.is_static and depth == sequence.shape[-1] == node.inputs[0].shape[-1]
        steps = isolate(index, trip) if isinstance(index, Expr) and axis < sequence.rank - 1 else None
        walks = steps and abs(steps[0]) == 1 and body.is_invariant(steps[1])
        reads_most = limit is None or 2 * dims.example(limit) >= dims.example(sequence.shape[axis])
        if fits and walks and reads_most and width <= _MOST_GROWTH * depth:
            op = (
                replace(item.op, shape=(*item.op.shape[:-1], width))
                if isinstance(item.op, Slice)
                else item.op
            )
            with body.entered(), originating_from(*node.origins):
                projected = body.leave_outside(MatMul.of(sequence, weights))
                node.op, node.inputs = Reshape(node.output.shape), op.apply(projected, *item.inputs[1:])


def _item_behind(x: Value) -> Node | None:
    while x.producer and isinstance(x.op, Reshape):
        x = x.producer.inputs[0]
    return x.producer if isinstance(x.op, Gather | Slice) and x.rank else None


def _position(item: Node) -> tuple[int, Dim | None]:
    """Return an axis, and the index on it if the node takes one whole item there."""
    op, whole = item.op, item.inputs[0].shape
    if isinstance(op, Gather):
        indices = item.inputs[1].op
        return op.axis, indices.items[0] if isinstance(indices, Sizes) and len(indices.items) == 1 else None
    assert isinstance(op, Slice)
    cut = [axis for axis, size in enumerate(whole) if (op.starts[axis], op.shape[axis]) != (0, size)]
    return (cut[0], op.starts[cut[0]]) if len(cut) == 1 and op.shape[cut[0]] == 1 else (0, None)
