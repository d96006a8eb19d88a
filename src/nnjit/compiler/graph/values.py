"""Values and the nodes that compute them.

A new node floats free: it joins a `Graph`, and shows in its inputs' `uses`, only when an output comes to
depend on it. So a rewrite can build its replacement aside and drop it without a trace.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from nnjit.compiler.graph.dims import Dim, Shape
from nnjit.compiler.graph.infix import Infix
from nnjit.compiler.graph.types import TensorType
from nnjit.types import Array, DType

if TYPE_CHECKING:
    from nnjit.compiler.graph.op import Op

Operand: TypeAlias = "Value | Dim | float | Array"


class Origin(NamedTuple):
    """A node of the user's model."""

    name: str
    op: str


_origins: ContextVar[tuple[Origin, ...]] = ContextVar("origins", default=())


@contextmanager
def originating_from(*origins: Origin) -> Iterator[None]:
    """Nodes made in this block remember `origins`."""
    token = _origins.set(origins)
    try:
        yield
    finally:
        _origins.reset(token)


def current_origins() -> tuple[Origin, ...]:
    return _origins.get()


class Value(Infix):
    """A tensor: a graph input, a constant, or a node's result.

    A result of constants is itself a constant, computed when `array` is first read. Graphs treat it as a
    leaf, which is all there is to constant folding. It keeps its producer, so that a backend can still
    find the narrow weights behind a `Dequantize`.
    """

    __slots__ = ("_array", "is_constant", "name", "producer", "type", "uses")

    def __init__(self, type: TensorType, name: str = "", producer: Node | None = None) -> None:
        self.type, self.name, self.producer = type, name, producer
        self.uses: list[Node] = []
        """The graph's nodes that read this value, once for each reading. Not kept for constants."""
        self.is_constant = False
        self._array: Array | None = None

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return self.type.rank

    @property
    def size(self) -> Dim:
        return self.type.size

    @property
    def op(self) -> Op | None:
        return self.producer.op if self.producer else None

    @property
    def array(self) -> Array:
        """A constant's content. Do not write to it."""
        assert self.is_constant, f"{self} is not a constant"
        if self._array is None:
            self._array = compute([self], {}, {})[0]
        return self._array

    def forget_content(self) -> None:
        """Free a constant's content if it can be computed again."""
        if self.producer and self.producer.op.is_deterministic:
            self._array = None

    def __repr__(self) -> str:
        return f"{self.name!r} {self.type}" if self.name else str(self.type)

    def __str__(self) -> str:
        """The form for an error, which leaves out the name of a graph input: that is only its number."""
        return repr(self) if self.producer or self.is_constant else str(self.type)


def constant(content: Any, dtype: Any = None, name: str = "") -> Value:
    array = np.asarray(content, dtype)
    value = Value(TensorType(array.dtype, array.shape), name)
    value.is_constant, value._array = True, array
    return value


node_numbers = itertools.count()
"""Nodes are numbered as they are made, which tells those of a body from those outside it."""


class Node:
    """One use of an operator. Make nodes with `Op.of`; only `Graph` changes them afterwards."""

    __slots__ = ("inputs", "learns", "number", "op", "origins", "outputs")

    def __init__(self, op: Op, inputs: Sequence[Value], types: Iterable[TensorType]) -> None:
        self.op, self.inputs, self.origins = op, tuple(inputs), _origins.get()
        self.outputs = tuple(Value(type, producer=self) for type in types)
        self.number = next(node_numbers)
        self.learns: tuple[tuple[str, ...], ...] = ()
        """The symbols that take their values from `op.observe` when this node has run."""

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only

    @property
    def name(self) -> str:
        return self.origins[0].name if self.origins else self.op.name

    def __repr__(self) -> str:
        return f"{list(self.outputs)} = {self.op}{list(self.inputs)}"


def dependency_order(roots: Iterable[Node], is_leaf: Callable[[Value], bool]) -> list[Node]:
    """`roots` in turn, each after the nodes that it needs. Iterative, as graphs can be very deep."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(roots))]
    while stack:
        node, needs = stack[-1]
        needed = next((n for n in needs if n not in seen), None)
        if needed is not None:
            seen.add(needed)
            stack.append((needed, (v.producer for v in needed.inputs if v.producer and not is_leaf(v))))
        else:
            stack.pop()
            if node is not None:
                order.append(node)
    return order


def inputs_behind(values: Sequence[Value], known: Container[Value] = ()) -> list[Value]:
    """The graph inputs that it takes to compute `values`, given those that are `known`."""

    def is_known(value: Value) -> bool:
        return value.is_constant or value in known

    roots = [value.producer for value in values if value.producer and not is_known(value)]
    read = [value for node in dependency_order(roots, is_known) for value in node.inputs]
    return list(dict.fromkeys(v for v in [*values, *read] if not v.producer and not is_known(v)))


def compute(
    values: Sequence[Value], known: dict[Value, Array], sizes: dict[str, int], checks: Iterable[Node] = ()
) -> list[Array]:
    """Evaluate `checks` and then `values` with the operators' references, adding to `known` and `sizes`."""

    def is_known(value: Value) -> bool:
        return value._array is not None or value in known

    def content(value: Value) -> Array:
        return known[value] if value._array is None else value._array

    roots = [*checks, *(v.producer for v in values if v.producer and not is_known(v))]
    for node in dependency_order(roots, is_known):
        inputs = [content(v) for v in node.inputs]
        results = node.op.run(inputs, [v.dtype for v in node.outputs], sizes)
        if node.learns:
            for names, integers in zip(node.learns, node.op.observe(inputs, results, sizes), strict=True):
                sizes.update(zip(names, integers, strict=True))
        known.update(zip(node.outputs, results, strict=True))
    return [content(value) for value in values]
