"""Turns nodes that were built in a scope of their own into the graph of a branch's arm or a loop's body."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager

from nnjit.compiler.graph import Assumptions, Dim, Graph, Node, Sizes, Value, dims, known_sizes, size_tensor
from nnjit.compiler.graph.values import dependency_order, node_numbers
from nnjit.compiler.ops.elementwise import Map
from nnjit.compiler.ops.matmuls import MatMul


class Body:
    """Build its nodes in `entered()`, from `inputs` and any outer values. Then `collect` and `close` it."""

    def __init__(self, *, is_loop: bool, has_data: bool = False) -> None:
        self._assumptions, self._first_node = Assumptions.current(), next(node_numbers)
        self.scope = self._assumptions.new_scope(is_loop=is_loop, has_data=has_data)
        self._hoisted: set[Node] = set()

    def entered(self) -> AbstractContextManager[None]:
        return self._assumptions.inside(self.scope)

    def is_invariant(self, size: Dim) -> bool:
        """Whether `size` has its value outside too."""
        assert self.scope.parent
        return self._assumptions.is_visible(size, self.scope.parent)

    def collect(self, inputs: Sequence[Value], outputs: Sequence[Value], sizes: Iterable[Dim]) -> list[Value]:
        """Find the nodes that `outputs` and `sizes` need, and return the outer values that they read."""
        self._inputs, self._outputs = inputs, outputs
        with self.entered():
            self._checks = self._assumptions.needed_checks(outputs, sizes)
        roots = [*self._checks, *(x.producer for x in outputs if x.producer and self._is_inner(x))]
        self.nodes = dependency_order(roots, lambda value: not self._is_inner(value))
        if self.scope.is_loop:
            self._hoist()
        read = dict.fromkeys([*(x for node in self.nodes for x in node.inputs), *outputs])
        self._outer = [x for x in read if not (x.is_constant or self._is_inner(x) or x in inputs)]
        return [x for x in self._outer if not isinstance(x.op, Sizes)]

    def close(self, shared: Sequence[Value]) -> Graph:
        """Return the graph. It takes the inputs and then `shared`, which includes what `collect` returned."""
        inner = {x: Value(x.type, x.name) for x in shared}
        own = {x: size_tensor(known_sizes(x), x.dtype) for x in self._outer if x not in inner} | inner
        for node in self.nodes:
            node.inputs = tuple(own.get(x, x) for x in node.inputs)
        outputs = [own.get(x, x) for x in self._outputs]
        return Graph([*self._inputs, *inner.values()], outputs, self._checks, self.scope)

    def is_outer(self, value: Value) -> bool:
        """Whether `value` is there before the body runs. Call `collect` first."""
        return not self._is_inner(value) and value not in self._inputs

    def leave_outside(self, value: Value) -> Value:
        """Have a new value of outer ones computed before the body runs."""
        assert value.producer
        self._hoisted.add(value.producer)
        return value

    def _is_inner(self, value: Value) -> bool:
        node = None if value.is_constant else value.producer
        return node is not None and node.number > self._first_node and node not in self._hoisted

    def _hoist(self) -> None:
        """Leave outside what is the same in every trip, unless it could fail in a loop without trips."""
        own = (guard for guard in self._assumptions.guards if guard.scope == self.scope.name)
        if any(self.is_invariant(guard.difference) for guard in own):
            return
        for node in self.nodes:
            is_safe = (
                node.op.is_deterministic
                and not node.learns
                and (node.op.moves_data or isinstance(node.op, Map | MatMul))
            )
            is_fixed = is_safe and all(map(self.is_outer, node.inputs))
            if is_fixed and all(self.is_invariant(dims.symbol(name)) for name in node.op.symbols()):
                self._hoisted.add(node)
        self.nodes = [node for node in self.nodes if node not in self._hoisted]
