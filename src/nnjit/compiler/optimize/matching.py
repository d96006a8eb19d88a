"""The questions that rules ask about values."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from functools import lru_cache

import numpy as np

from nnjit.compiler.graph import Graph, Node, Op, Shape, Value, is_float
from nnjit.compiler.graph.dims import example
from nnjit.compiler.graph.values import dependency_order
from nnjit.compiler.ops.elementwise import Map
from nnjit.compiler.ops.movement import Broadcast, Reshape, Slice, Transpose
from nnjit.compiler.ops.quantization import Dequantize, Quantize
from nnjit.compiler.ops.terms import Term

_LARGEST_INSPECTED = 1 << 16
_FARTHEST_LOOK = 64
_MOST_FOLLOWERS = 48

_CHEAP = {"add", "sub", "mul", "fma", "neg", "abs", "max", "min", "cast", "bitcast", "round", "floor", "ceil"}
_CHEAP |= {"eq", "ne", "lt", "le", "and", "or", "xor", "not", "shl", "shr", "where", "sign"}


def producer(value: Value, *kinds: type[Op]) -> Node | None:
    """The node that computes `value` at run time, if its operator is one of `kinds`."""
    node = value.producer
    return node if node and not value.is_constant and isinstance(node.op, kinds) else None


def function_of(node: Node | None) -> str | None:
    return node.op.function if node and isinstance(node.op, Map) else None


def operands(value: Value, function: str) -> tuple[Value, ...]:
    """The inputs of the element-wise `function` that computes `value` at run time, or else nothing."""
    node = producer(value, Map)
    return node.inputs if node and function_of(node) == function else ()


def either_way(value: Value, function: str) -> Iterator[tuple[Value, Value]]:
    """The operands of a commutative function, in both orders."""
    if pair := operands(value, function):
        yield pair[0], pair[1]
        yield pair[1], pair[0]


def with_constant(value: Value, function: str) -> tuple[Value, Value] | None:
    """`x` and `c`, if `value` is `function(x, c)` with a constant `c` that does not widen `x`."""
    match operands(value, function):
        case (x, c) if c.is_constant and x.shape == value.shape:
            return x, c
    return None


def unbroadcast(value: Value) -> Value:
    """What `value` repeats. Constants count too, since they keep their producers."""
    return value.producer.inputs[0] if value.producer and isinstance(value.op, Broadcast) else value


def view_of(value: Value) -> Node | None:
    """The reshape, the transpose or the slight crop that gives `value`."""
    view = producer(value, Reshape, Transpose, Slice)
    if view and isinstance(view.op, Slice):
        (whole,) = view.inputs
        fixes_an_axis = any(
            isinstance(after, int) > isinstance(before, int)
            for before, after in zip(whole.shape, value.shape, strict=True)
        )
        if fixes_an_axis or 2 * example(value.size) <= example(whole.size):
            return None
    return view


def uniform(value: Value) -> float | None:
    """The number that fills a constant."""
    if not value.is_constant or value.dtype.kind in "OcUS" or not 0 < value.size <= _LARGEST_INSPECTED:
        return None
    array = value.array
    first: float = array.item(0)
    bits = array.tobytes()
    return first if bits == bits[: array.itemsize] * array.size else None


def scalar_multiple(value: Value) -> tuple[Value, float] | None:
    """`x` and the factor, if `value` is a float `x` times or over one finite number."""
    for function in ("mul", "div") if is_float(value.dtype) else ():
        if (found := with_constant(value, function)) and (c := uniform(found[1])) and np.isfinite(c):
            return found[0], c if function == "mul" else 1 / c
    return None


def unrounded(graph: Graph, value: Value) -> Value | None:
    """`x`, if `value` is a float32 `x` that has passed through 16 bits, and nothing else needs it so."""
    for rounded in operands(value, "cast"):
        is_half = is_float(rounded.dtype) and rounded.dtype.itemsize == 2 and is_private(graph, rounded)
        for x in operands(rounded, "cast") if is_half else ():
            return x if x.dtype == value.dtype == np.float32 and is_private(graph, x) else None
    return None


def is_literal(value: Value) -> bool:
    return value.is_constant and value.size == 1 and value.dtype.kind not in "OcUS"


@lru_cache(1024)
def operations(term: Term) -> tuple[str, ...]:
    return tuple(part.function for part in term.walk() if part.args)


def is_cheap(term: Term) -> bool:
    return _CHEAP.issuperset(operations(term))


def is_elementwise(node: Node | None) -> bool:
    return node is not None and (is_plain_map(node) or isinstance(node.op, Quantize | Dequantize))


def is_plain_map(node: Node | None) -> bool:
    """Whether `node` is a `Map` without reductions."""
    return node is not None and isinstance(node.op, Map) and not node.op.axes


def is_private(graph: Graph, value: Value) -> bool:
    """Whether one node alone needs `value`."""
    return bool(value.uses) and is_enclosed(graph, value, value.uses[:1])


def is_enclosed(graph: Graph, value: Value, readers: Collection[Node]) -> bool:
    """Whether nothing but `readers` needs `value`."""
    return all(use in readers for use in value.uses) and not graph.is_output(value)


def is_8_bit(value: Value) -> bool:
    return value.dtype in (np.int8, np.uint8)


def aligned(shape: Shape, rank: int) -> Shape:
    """`shape` as broadcasting sees it."""
    return (1,) * (rank - len(shape)) + shape


def is_per_channel(value: Value) -> bool:
    return all(size == 1 for size in value.shape[:-1])


def stretches(graph: Graph, start: Value) -> Iterator[list[Node]]:
    """The element-wise nodes after `start`, cut wherever one result is all that the rest needs."""
    found: dict[Node, None] = {}
    frontier = [start]
    for value in frontier:
        for use in value.uses[:_MOST_FOLLOWERS]:
            fits = is_elementwise(use) and use.output.shape == start.shape
            if fits and use not in found and len(found) < _MOST_FOLLOWERS:
                found[use] = None
                frontier.append(use.output)

    def demand(value: Value) -> int:
        return len(value.uses) + graph.is_output(value)

    stretch: list[Node] = []
    unread = demand(start)
    for node in dependency_order(found, lambda x: x.producer not in found):
        stretch.append(node)
        unread -= sum(x is start or x.producer in found for x in node.inputs)
        if not unread:
            yield stretch
            stretch = []
        unread += demand(node.output)


def reaches(value: Value, is_goal: Callable[[Node], bool], passes: Callable[[Node], bool]) -> bool | None:
    """Whether `value` flows into a goal through nodes that it `passes`; `None` if the search grows long."""
    seen: set[Node] = set()
    frontier = [value]
    for current in frontier:
        for node in current.uses:
            if is_goal(node):
                return True
            if len(seen) > _FARTHEST_LOOK:
                return None
            if node not in seen:
                seen.add(node)
                frontier += node.outputs if passes(node) else ()
    return False
