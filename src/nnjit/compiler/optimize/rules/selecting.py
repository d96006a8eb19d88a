"""Computing only what is read: slices and gathers move up, past the work on the items that they drop."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

from nnjit.compiler.graph import Graph, Node, Op, Value, dims
from nnjit.compiler.ops.blockwise import BlockMatMul
from nnjit.compiler.ops.elementwise import Map
from nnjit.compiler.ops.indexing import Gather
from nnjit.compiler.ops.matmuls import Attention, MatMul
from nnjit.compiler.ops.movement import Reshape, Slice, Transpose
from nnjit.compiler.ops.reduction import AlongAxes
from nnjit.compiler.optimize.driver import Declined, Outcome, rule
from nnjit.compiler.optimize.matching import is_private, producer, view_of
from nnjit.compiler.optimize.reshaping import axis_groups, reshaped

_FARTHEST_MATMUL = 24
_FEW_INDICES = 8

_Route = dict[int, int]
"""From axes of a result to those of an input that have the same indices."""


def _routes(node: Node, axes: Collection[int]) -> list[_Route] | None:
    """Return each input's route, if `node` treats each index of these axes apart."""
    result, last = node.output, node.output.rank - 1

    def broadcasting(x: Value, *unrelated: int) -> _Route:
        own = {axis: axis - result.rank + x.rank for axis in axes if axis not in unrelated}
        return {a: b for a, b in own.items() if b >= 0 and x.shape[b] == result.shape[a]}

    match node.op, node.inputs:
        case Map(axes=joined) | AlongAxes(axes=joined), inputs if not {*axes} & {*joined}:
            return [*map(broadcasting, inputs)]
        case MatMul(), (x, w):
            return [broadcasting(x, last), broadcasting(w, last - 1)]
        case BlockMatMul(), (x, *matrix) if last not in axes:
            return [broadcasting(x), *[_Route()] * len(matrix)]
        case Attention(), (q, k, v, *optional) if last not in axes:
            return [broadcasting(x, *[last - 1] * (n in (1, 2))) for n, x in enumerate((q, k, v, *optional))]
        case Transpose(order), _:
            return [{axis: order[axis] for axis in axes}]
        case Reshape(), (x,):
            groups = axis_groups(x.shape, result.shape) or []
            kept = {new[0]: old[0] for old, new in groups if len(old) == len(new) == 1}
            return [{axis: kept[axis] for axis in axes}] if {*axes} <= {*kept} else None
    return None


def _follows_matmul(graph: Graph, value: Value, axes: Collection[int]) -> bool:
    """Whether such work leads from a matmul to `value`. Without one, there is little to save."""
    frontier = [(value, axes)]
    for current, own in frontier:
        node = producer(current, Op)
        if (
            node
            and own
            and len(node.outputs) == 1
            and not graph.is_output(current)
            and (routes := _routes(node, own))
        ):
            if isinstance(node.op, MatMul | BlockMatMul | Attention):
                return True
            if len(frontier) < _FARTHEST_MATMUL:
                frontier += [(x, route.values()) for x, route in zip(node.inputs, routes, strict=True)]
    return False


def _moved_up(
    graph: Graph, node: Node, axes: Collection[int], select: Callable[[Value, _Route], Value]
) -> Outcome:
    """Return the selection's result, from the same selection of its producer's inputs."""
    whole = node.inputs[0]
    if not (source := whole.producer) or not _follows_matmul(graph, whole, axes):
        return None
    if not is_private(graph, whole):
        return Declined("the other items are needed too")
    routes = zip(source.inputs, _routes(source, axes) or (), strict=True)
    op = replace(source.op, shape=node.output.shape) if isinstance(source.op, Reshape) else source.op
    return reshaped(
        op.apply(*(select(x, route) if route else x for x, route in routes))[0], node.output.shape
    )


@rule(Slice)
def slice_first(graph: Graph, node: Node, op: Slice) -> Outcome:
    """The slices that reach a residual by two ways merge as duplicates, and then go on together."""
    cuts = [*zip(op.starts, op.steps, op.shape, strict=True)]
    axes = [axis for axis, size in enumerate(node.inputs[0].shape) if cuts[axis] != (0, 1, size)]

    def select(x: Value, route: _Route) -> Value:
        own = {inner: cuts[axis] for axis, inner in route.items()}
        starts, steps, shape = zip(*(own.get(n, (0, 1, size)) for n, size in enumerate(x.shape)), strict=True)
        return Slice.of(x, starts=starts, steps=steps, shape=shape)

    return None if 0 in op.shape or view_of(node.output) else _moved_up(graph, node, axes, select)


@rule(Gather)
def gather_first(graph: Graph, node: Node, op: Gather) -> Outcome:
    """Indices may repeat, so they must be known to be few."""
    whole, indices = node.inputs
    count, size = indices.size, whole.shape[op.axis]
    is_short = isinstance(count, int) and 0 < count <= _FEW_INDICES and not isinstance(size, int)
    if indices.rank > 1 or size == 1 or not (is_short or dims.is_sure(size - 2 * count)):
        return None
    if indices.rank == 0 and _follows_matmul(graph, whole, [op.axis]):
        return reshaped(op.apply(whole, reshaped(indices, [1]))[0], node.output.shape)
    return _moved_up(graph, node, [op.axis], lambda x, route: Gather.of(x, indices, axis=route[op.axis]))


RULES = (slice_first, gather_first)
