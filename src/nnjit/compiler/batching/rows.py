"""Follows the rows of a batch through a graph, and finds the first node that lets them affect each other.

A tensor is either **shared**, and the same for every batch, or it has one axis with a part for each row. That
part is then what the tensor would be if the row were alone.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nnjit.compiler.batching.axes import axis_maps
from nnjit.compiler.batching.numbering import span_of
from nnjit.compiler.graph import Dim, Expr, Graph, Node, Shape, Sizes, Value, dims, product
from nnjit.compiler.ops.control import If, Loop
from nnjit.compiler.ops.indexing import Gather
from nnjit.compiler.ops.movement import Broadcast, Iota, Reshape, Slice
from nnjit.compiler.ops.scatter import GatherElements, Scatter
from nnjit.errors import UnsupportedError

_MIXES = "lets the rows of a batch affect each other"
_COUNTS = "depends on the size of the batch, or on a row's place in it"


class Rows(NamedTuple):
    """On `axis`, the rows take turns, with `length` indices each."""

    axis: int
    length: Dim


class Dependence(UnsupportedError):
    """A row's results may depend on the rest of its batch."""

    def __init__(self, node: Node, problem: str) -> None:
        culprit = f"{node.origins[0].name!r} ({node.origins[0].op})" if node.origins else node.op.name
        super().__init__(f"node {culprit} {problem}")


class RowTracker:
    """For one graph and the bodies in it. Use it under the graph's assumptions."""

    def __init__(self, batch: Expr) -> None:
        self._batch = batch
        self._rows: dict[Value, Rows | None] = {}
        self._numbered: dict[Value, Node] = {}
        """The tensors that hold rows' numbers or their count, with the node that brought those in."""

    def follow(self, graph: Graph, inputs: Sequence[Rows | None]) -> list[Rows | None]:
        """Return where the rows are in each output, or raise `Dependence`. `None` stands for shared."""
        self._rows.update(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            for value, rows in zip(node.outputs, self._visit(node), strict=True):
                if self._has_batch(n for axis, n in enumerate(value.shape) if not rows or axis != rows.axis):
                    raise Dependence(node, _COUNTS)
                self._rows[value] = rows
        self._refuse_numbers(graph.outputs)
        return [*map(self._rows.get, graph.outputs)]

    def _visit(self, node: Node) -> Sequence[Rows | None]:
        """Return where the rows are in a node's results."""
        op, given = node.op, [*map(self._rows.get, node.inputs)]
        if isinstance(op, If | Loop):
            self._refuse_numbers(node.inputs)
            return self._branch(node, op, given) if isinstance(op, If) else self._loop(node, op, given)
        if not op.is_deterministic:
            raise Dependence(node, "is random or custom, so nothing is known of how it treats a batch")
        if node.learns:
            self._refuse_numbers(node.inputs)
            if any(given):
                raise Dependence(node, "takes a size or a decision from the data of the whole batch")
        has_batch = not op.symbols().isdisjoint(self._batch.symbols)
        is_source = has_batch and isinstance(op, Iota | Sizes)
        # These have their result's shape as an attribute, and `follow` checks that.
        is_shaped = isinstance(op, Reshape | Broadcast | GatherElements)
        is_shaped = is_shaped or (isinstance(op, Slice) and not self._has_batch(op.starts))
        if has_batch and not is_source and not is_shaped:
            raise Dependence(node, _COUNTS)
        addressing = self._own_row_indices(node)
        if addressing:
            given[0] = None
        sources = (self._numbered.get(x) for x in node.inputs if x is not addressing and self._is_numbered(x))
        if source := node if is_source else next(sources, None):
            self._numbered.update(dict.fromkeys(node.outputs, source))
        if isinstance(op, Reshape) and given[0]:
            rows: Rows | None = self._reshaped(node, given[0])
        elif any(given):
            rows = self._mapped(node, given)
        else:
            rows = self._spread(node.output.shape) if isinstance(op, Broadcast | Iota) else None
        return [rows] * len(node.outputs)

    def _mapped(self, node: Node, given: Sequence[Rows | None]) -> Rows:
        """Return the one axis of the results to which the rows of all inputs lead."""
        maps = axis_maps(node)
        found = {(to.get(rows.axis), rows.length) for to, rows in zip(maps, given, strict=True) if rows}
        axis, length = found.pop()
        # Updates do not broadcast: shared ones would reach only the first row.
        if found or axis is None or (isinstance(node.op, Scatter) and not given[1]):
            raise Dependence(node, _MIXES)
        sizes = {y.shape[axis] for y in node.outputs}
        for x, to, rows in zip(node.inputs, maps, given, strict=True):
            own = {x.shape[source] for source, target in to.items() if target == axis}
            if not own <= (sizes if rows else {1}) or len(sizes) > 1:
                raise Dependence(node, _MIXES)
        return Rows(axis, length)

    def _reshaped(self, node: Node, rows: Rows) -> Rows:
        """Return the axis in which the distance from one row to the next stays the same."""
        shape, distance = node.output.shape, rows.length * product(node.inputs[0].shape[rows.axis + 1 :])
        for axis, size in enumerate(shape):
            if self._has_batch([size]) and (stride := product(shape[axis + 1 :])) != 0:
                length = self._quotient(distance, stride)
                if length is not None and self._quotient(size, length * self._batch) is not None:
                    return Rows(axis, length)
        raise Dependence(node, _MIXES)

    def _spread(self, shape: Shape) -> Rows | None:
        """Return the rows of a new axis, along which a shared tensor is repeated or the rows are counted."""
        lengths = (self._quotient(size, self._batch) if self._has_batch([size]) else None for size in shape)
        return next((Rows(axis, n) for axis, n in enumerate(lengths) if n is not None), None)

    def _own_row_indices(self, node: Node) -> Value | None:
        """Return the indices of a gather across rows, if each row surely reads only itself."""
        op = node.op
        if not isinstance(op, Gather | GatherElements) or not (rows := self._rows.get(x := node.inputs[0])):
            return None
        axes = (op.axis,) if isinstance(op, Gather) else op.axes
        if rows.axis not in axes or x.shape[rows.axis] != rows.length * self._batch:
            return None
        indices = node.inputs[1 + axes.index(rows.axis)]
        span = span_of(indices, self._batch, self._numbered)
        is_own = span and span.stays_within(rows.length) and self._rows.get(indices)
        return indices if is_own and node.inputs.count(indices) == 1 else None

    def _branch(self, node: Node, op: If, given: Sequence[Rows | None]) -> Sequence[Rows | None]:
        if self._has_batch([op.condition, *op.sizes[0], *op.sizes[1]]):
            raise Dependence(node, _COUNTS)
        first, second = (self.follow(arm, given) for arm in op.arms)
        if first != second:
            raise Dependence(node, _MIXES)
        return first

    def _loop(self, node: Node, op: Loop, given: Sequence[Rows | None]) -> Sequence[Rows | None]:
        carried = [size for x in op.carried for size in (x.first, x.following)]
        if self._has_batch([op.condition, *op.sizes, *carried]):
            raise Dependence(node, _COUNTS)
        results = self.follow(op.body, given)
        is_stacked = all(rows is None or rows.axis for rows in results[op.states :])
        if results[: op.states] != given[: op.states] or not is_stacked:
            raise Dependence(node, _MIXES)
        return results

    def _is_numbered(self, value: Value) -> bool:
        """A slice of a concatenation may have left the numbers behind."""
        if value not in self._numbered:
            return False
        span = span_of(value, self._batch, self._numbered)
        return span is None or span.step != 0

    def _refuse_numbers(self, values: Iterable[Value]) -> None:
        for value in filter(self._is_numbered, values):
            raise Dependence(self._numbered[value], _COUNTS)

    def _has_batch(self, sizes: Iterable[Dim]) -> bool:
        return not dims.symbols_in(sizes).isdisjoint(self._batch.symbols)

    def _quotient(self, dividend: Dim, divisor: Dim) -> Dim | None:
        """Return a quotient that is exact, and the same for every batch."""
        quotient = dividend // divisor if divisor != 0 else None
        return (
            None
            if quotient is None or quotient * divisor != dividend or self._has_batch([quotient])
            else quotient
        )
