"""Channels last: transposes sink towards the outputs, and cancel against those that they meet."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from nnjit.compiler.graph import Graph, Node, Op, Value
from nnjit.compiler.ops.elementwise import Map
from nnjit.compiler.ops.indexing import Gather
from nnjit.compiler.ops.movement import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from nnjit.compiler.ops.quantization import Dequantize, Quantize
from nnjit.compiler.ops.reduction import AlongAxes, Normalize
from nnjit.compiler.ops.windows import Conv, Pool
from nnjit.compiler.optimize.driver import Declined, Outcome, rule
from nnjit.compiler.optimize.matching import (
    aligned,
    function_of,
    is_elementwise,
    is_private,
    producer,
    reaches,
    with_constant,
)
from nnjit.compiler.optimize.reshaping import axis_groups, inverse, permuted, reshaped

_ANY_LAYOUT = (Map, Quantize, Dequantize, AlongAxes, Concat, Slice, Pad, Broadcast)

T = TypeVar("T")


def _in_order(node: Node, order: Sequence[int]) -> Value:
    """The transpose of the node's result, computed from transposed inputs."""

    def pick(items: Sequence[T]) -> tuple[T, ...]:
        return tuple(items[axis] for axis in order)

    op, place = node.op, inverse(order)
    if isinstance(op, Map | AlongAxes):
        op = replace(op, axes=tuple(sorted(place[axis] for axis in op.axes)))
    elif isinstance(op, Concat):
        op = Concat(place[op.axis])
    elif isinstance(op, Slice):
        op = Slice(pick(op.starts), pick(op.steps), pick(op.shape))
    elif isinstance(op, Pad):
        op = Pad(pick(op.pads))
    elif isinstance(op, Broadcast):
        op = Broadcast(pick(op.shape))
    return op.apply(*(permuted(x, order) if x.rank else x for x in node.inputs))[0]


def _feeds_window(value: Value) -> bool:
    """Whether a convolution or a pool waits downstream, which will want the channels last again."""
    passed = (*_ANY_LAYOUT, Gather, Reshape, Transpose)
    return bool(reaches(value, lambda n: isinstance(n.op, Conv | Pool), lambda n: isinstance(n.op, passed)))


@rule(*_ANY_LAYOUT)
def sink_transpose(graph: Graph, node: Node, op: Op) -> Outcome:
    result = node.output
    main = [x for x in node.inputs if not x.is_constant and x.rank == result.rank]
    if is_elementwise(node):
        main = [x for x in main if x.shape == result.shape]
    order = next((x.op.order for x in main if isinstance(x.op, Transpose)), None)
    if order is None:
        return None
    back = inverse(order)
    against = any(producer(permuted(x, back), Transpose) for x in main if not producer(x, Broadcast))
    if against and not _feeds_window(result):
        return Declined("its inputs differ in layout")
    return permuted(_in_order(node, back), order)


@rule(Gather)
def sink_transpose_below_gather(graph: Graph, node: Node, op: Gather) -> Outcome:
    x, indices = node.inputs
    if not isinstance(x.op, Transpose) or not (inner := producer(x, Transpose)):
        return None
    axis, extra = x.op.order[op.axis], indices.rank - 1
    order: list[int] = []
    for source in x.op.order:
        order += range(axis, axis + indices.rank) if source == axis else [source + extra * (source > axis)]
    return permuted(Gather.of(inner.inputs[0], indices, axis=axis), order)


@rule(Reshape)
def sink_transpose_below_reshape(graph: Graph, node: Node, op: Reshape) -> Outcome:
    """Each group of axes stays where it lies in memory. A shuffle within the groups stays above."""
    (x,) = node.inputs
    if not isinstance(x.op, Transpose) or not (inner := producer(x, Transpose)):
        return None
    order, (source,) = x.op.order, inner.inputs
    groups = axis_groups(x.shape, op.shape) or []
    stored = sorted(groups, key=lambda group: min(order[axis] for axis in group.before))
    if stored == groups:
        return None
    gathered = [order[axis] for group in stored for axis in group.before]
    if gathered != sorted(gathered):
        if not _feeds_window(node.output):
            return Declined("it merges axes that lie apart in memory")
        source = permuted(source, _around_ones(source, gathered))
    after = _around_ones(node.output, [axis for group in stored for axis in group.after])
    return permuted(reshaped(source, [op.shape[axis] for axis in after]), inverse(after))


@rule(Reshape)
def normalize_in_place(graph: Graph, node: Node, op: Reshape) -> Outcome:
    """A group norm is exported on flattened groups, with a scale and a bias. They need the channels first."""
    (x,), norm = node.inputs, graph.only_user(node.output)
    if not producer(x, Transpose) or not norm or not isinstance(along := norm.op, Normalize):
        return None
    if along.axes != (2,) or len(op.shape) != 3 or x.rank < 4 or op.shape[0] != x.shape[0]:
        return None
    batch, groups, channels = x.shape[0], op.shape[1], x.shape[1]
    if not (isinstance(groups, int) and isinstance(channels, int) and groups and channels % groups == 0):
        return None
    grouped = reshaped(x, (batch, groups, channels // groups, *x.shape[2:]))
    (result,) = replace(along, axes=tuple(range(2, grouped.rank))).apply(grouped)
    end = norm.output
    while (user := graph.only_user(end)) and (
        found := with_constant(user.outputs[0], function_of(user) or "")
    ):
        if (shape := aligned(found[1].shape, 3))[2] != 1:
            break
        (result,), end = user.op.apply(result, reshaped(found[1], (*shape, *[1] * (x.rank - 2)))), user.output
    return {user.output: reshaped(result, x.shape)} if user and user.op == Reshape(x.shape) else None


def _around_ones(x: Value, order: Sequence[int]) -> list[int]:
    """Complete an order of the axes longer than 1.

    Each other axis follows its left neighbour, with which it may merge once it is broadcast. Only the
    innermost axis, the channels, gets no follower where the right neighbour can take it instead.
    """
    complete = list(order)
    for axis in (axis for axis, size in enumerate(x.shape) if size == 1):
        place = complete.index(axis - 1) + 1 if axis else 0
        right = min((other for other in order if other > axis), default=None)
        complete.insert(complete.index(right) if place == len(complete) and right else place, axis)
    return complete


@rule(Transpose)
def raise_transpose(graph: Graph, node: Node, op: Transpose) -> Outcome:
    """A node that copies anyway may as well write the layout that its reader wants."""
    (x,) = node.inputs
    inner = producer(x, Map, Concat, Pad)
    if not inner or not is_private(graph, x) or (isinstance(inner.op, Map) and inner.op.axes):
        return None
    if not isinstance(inner.op, Map) and not all(map(_needs_copy, inner.inputs)):
        return Declined("the parts are written in place")
    return _in_order(inner, op.order)


def _needs_copy(part: Value) -> bool:
    return part.is_constant or not part.producer or isinstance(part.op, Map | Slice | Transpose | Broadcast)


RULES = (sink_transpose, sink_transpose_below_gather, normalize_in_place, sink_transpose_below_reshape)
