"""Spares a GPU the wait for the number of a model's last results, such as the boxes that NMS has kept.

The work after `NonZero` is done for as many rows as there can be. The host then reads the count, and takes
the first rows of each result. That holds only for work that treats each row apart.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from functools import partial

from nnjit.compiler.graph import (
    Assumptions,
    Dim,
    Graph,
    Node,
    Read,
    Sizes,
    Value,
    dims,
    originating_from,
    product,
)
from nnjit.compiler.ops.elementwise import Map, apply, cast, where
from nnjit.compiler.ops.indexing import Gather, positions
from nnjit.compiler.ops.movement import Broadcast, Concat, Iota, Reshape, Slice, Transpose, narrow, reshape
from nnjit.compiler.ops.quantization import Dequantize, Quantize
from nnjit.compiler.ops.reduction import AlongAxes
from nnjit.compiler.ops.scatter import GatherElements
from nnjit.compiler.ops.selection import NonZero

_MOST_BYTES = 1 << 18
"""More would take longer to download than a second launch takes."""


def defer_count(graph: Graph, on_device: Container[Node]) -> list[Node]:
    """Rewrite the graph if that is possible, and return the slices that the host must then take."""
    nodes = graph.nodes
    read = next((x for x in reversed(graph.checks) if x.inputs), None)
    if not read or not isinstance(read.op, Read) or len(read.learns[0]) != 1:
        return []
    place = graph.checks.index(read)
    if not (bounds := _bounds(graph.checks[place:], nodes)):
        return []
    tail = [x for x in nodes if not x.learns and _symbols(x) & bounds.keys()]
    results = [x for x in graph.outputs if dims.symbols_in(x.shape) & bounds.keys()]
    if not all(x in on_device and _treats_rows_apart(x, bounds) for x in tail) or not _guards_hold(bounds):
        return []
    nbytes = dims.example(_at_bounds(bounds, sum(x.type.nbytes for x in results)))
    if nbytes > _MOST_BYTES or any(product(x.shape[: _axis(x, bounds)]) != 1 for x in results):
        return []

    padded: dict[Value, Value] = {}
    count = reshape(read.inputs[0], ())
    for node in tail:
        with originating_from(*node.origins):
            padded[node.output] = _padded(node, [padded.get(x, x) for x in node.inputs], count, bounds)
    counts = [x.output for x in tail if isinstance(x.op, Sizes)]
    slices = {}
    for x in results:
        axis = _axis(x, bounds)
        assert x.producer and axis is not None
        with originating_from(*x.producer.origins):
            slices[x] = narrow(padded[x], axis, 0, x.shape[axis])
    for old, new in [*((x, padded[x]) for x in counts), *slices.items()]:
        graph.rewire(old, new)
    cuts = [x.producer for x in slices.values() if x.producer]
    before = [*(x.inputs[0] for x in cuts), *(x for x in graph.outputs if x.producer not in cuts)]
    graph.checks[place:place] = [x.producer for x in before if x.producer and not x.is_constant]
    return cuts


def _bounds(reads: Sequence[Node], nodes: Sequence[Node]) -> dict[str, int]:
    """Return the bound of the count that the first read learns, and of its minima that the others name."""
    count = dims.symbol(name := reads[0].learns[0][0])
    listing = next((x.op for x in nodes if isinstance(x.op, NonZero) and x.op.count == count), None)
    if not listing or not isinstance(most := product(listing.shape), int) or not most:
        return {}
    bounds = {name: most}
    for read in reads[1:]:
        if not isinstance(read.op, Read) or dims.symbols_in(read.op.sizes) != {name}:
            return {}
        for own, size in zip(read.learns[0], read.op.sizes, strict=True):
            bounds[own] = dims.evaluate(size, {name: most})
            if bounds[own] < 1 or size != dims.minimum(count, bounds[own]):
                return {}
    return bounds


def _symbols(node: Node) -> frozenset[str]:
    return node.op.symbols() | dims.symbols_in(n for x in (*node.inputs, *node.outputs) for n in x.shape)


def _at_bounds(bounds: Mapping[str, int], size: Dim) -> Dim:
    values = {name: bounds.get(name) or dims.symbol(name) for name in dims.symbols_in([size])}
    return dims.evaluate(size, values)  # type: ignore[no-any-return]


def _guards_hold(bounds: Mapping[str, int]) -> bool:
    """The graph is valid only for sizes that meet its guards."""
    guards = (x for x in Assumptions.current().guards if x.symbols & bounds.keys())
    return all(x.symbols <= bounds.keys() and x.holds(bounds) for x in guards)


def _axis(x: Value, bounds: Mapping[str, int]) -> int | None:
    """Return the axis of the rows, if there is one, and its size is no more than a count."""
    axes = [i for i, size in enumerate(x.shape) if dims.symbols_in([size]) & bounds.keys()]
    return axes[0] if len(axes) == 1 and str(x.shape[axes[0]]) in bounds else None


def _treats_rows_apart(node: Node, bounds: Mapping[str, int]) -> bool:
    """Return whether each row of the result comes from the same row of the inputs that have rows."""
    if isinstance(node.op, Sizes):
        return [*map(str, node.op.items)] == [next(iter(bounds))]
    if len(node.outputs) != 1 or (axis := _axis(node.output, bounds)) is None:
        return False
    own = _axis(first := node.inputs[0], bounds) if node.inputs else None
    match node.op:
        case NonZero() | Iota() | Transpose() | Broadcast() | Quantize() | Dequantize():
            return True
        case Map(axes=joined) | AlongAxes(axes=joined):
            return axis not in joined
        case Concat(joined):
            return axis != joined
        case Reshape(shape):
            return own is not None and product(first.shape[:own]) == product(shape[:axis])
        case Slice(starts, steps):
            return own == axis and (starts[axis], steps[axis]) == (0, 1) and not dims.symbols_in(starts)
        case Gather(along):
            return own != along and dims.is_sure(first.shape[along] - 1)
        case GatherElements(axes):
            is_own = own == axis and axis not in axes
            is_shared = own is None and axis in axes
            return (is_own or is_shared) and all(dims.is_sure(first.shape[i] - 1) for i in axes)
    return False


def _padded(node: Node, inputs: list[Value], count: Value, bounds: Mapping[str, int]) -> Value:
    """Return the node's result at the bounds. The rows beyond the count hold anything, so they index 0."""
    if isinstance(node.op, Sizes):
        return reshape(cast(count, node.output.dtype), node.output.shape)
    if isinstance(node.op, Gather | GatherElements):
        for i, indices in enumerate(node.inputs[1:], 1):
            if (axis := _axis(indices, bounds)) is not None:
                inputs[i] = where(apply("lt", positions(inputs[i].shape, axis), count), inputs[i], 0)
    return node.op.with_sizes(partial(_at_bounds, bounds)).apply(*inputs)[0]
