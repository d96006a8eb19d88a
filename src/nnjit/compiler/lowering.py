"""From a fused graph to steps over views: the part of compiling that is the same on every device."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate

from nnjit.compiler import control
from nnjit.compiler.graph import Dim, Graph, Node, Origin, Read, Sizes, Value, dims
from nnjit.compiler.ops.elementwise import Map
from nnjit.compiler.ops.indexing import Gather
from nnjit.compiler.ops.movement import Broadcast, Concat, Frames, Iota, Pad, Reshape, Slice, Transpose
from nnjit.compiler.ops.scatter import GatherElements, Scatter
from nnjit.compiler.ops.terms import Term, input_term
from nnjit.compiler.parallel_loops import in_groups
from nnjit.compiler.program import Address, Program
from nnjit.compiler.views import Storage, View

_COUNTING = Storage("counting")


class Lowering(ABC):
    """Gives each value a view, and has a backend emit the steps that compute.

    Reshapes, transposes, slices, broadcasts and gathers only change views. A value that is headed for an
    output, a concatenation, a pad or a scatter gets its *home* there in advance, and is written in place.
    """

    forks_loops = False
    """Whether threads can run independent loops at the same time."""

    def __init__(self, program: Program, backend: str, memory: str) -> None:
        self.program, self.backend, self.memory = program, backend, memory
        self.origins: tuple[Origin, ...] = ()
        """Those of the steps that are being emitted."""
        self.trip: Dim = 0
        """The counter of the innermost loop that is being lowered."""
        self._views: dict[Value, View] = {}
        self._homes: dict[Value, View] = {}
        self._copies: dict[Hashable, View] = {}

    @abstractmethod
    def emit_map(self, term: Term, axes: tuple[int, ...], sources: Sequence[View], target: View) -> None:
        """The sources have one shape. So has the target, but for 1 on `axes` if the term is reduced."""

    @abstractmethod
    def emit_node(self, node: Node, graph: Graph) -> None:
        """Any other node, such as a matmul or a window, whose result is not empty."""

    def view(self, value: Value) -> View:
        if value not in self._views:
            self._views[value] = self.program.constant(value.array)
        return self._views[value]

    def in_memory(self, view: View) -> View:
        return view if view.is_memory else self.dense_copy(view)

    def with_dense_rows(self, view: View) -> View:
        return view if view.has_dense_rows else self.dense_copy(view)

    def dense_copy(self, view: View) -> View:
        """Made once for all readers. Leading axes along which `view` only repeats stay broadcast."""
        shape = tuple(
            n if axis == view.rank - 1 or view.varies_along(axis) else 1 for axis, n in enumerate(view.shape)
        )
        compact = view.slice([0] * view.rank, [1] * view.rank, shape)

        def make() -> View:
            self.copy(compact, copy := View.temporary(compact.type))
            return copy

        return self.shared_copy(compact, make).broadcast(view.shape)

    def shared_copy(self, key: Hashable, make: Callable[[], View]) -> View:
        """Return another form of a tensor. `make` emits its steps, unless they have surely run already."""
        if key not in self._copies:
            self._copies[key] = make()
        return self._copies[key]

    def temporary(self, value: Value) -> View:
        """New working memory for `value`. A backend may store it in a narrower type."""
        return View.temporary(value.type)

    def destination(self, value: Value, *, dense_rows: bool = False) -> View:
        """Where the producer of `value` must write."""
        home = self._homes.get(value)
        usable = home is not None and (home.has_dense_rows or not dense_rows) and self.program.knows(home)
        self._views[value] = home if home and usable else self.temporary(value)
        return self._views[value]

    def place(self, value: Value, view: View) -> View:
        """For a producer that cannot write to the value's home."""
        self._views[value] = view
        return view

    def copy(self, source: View, target: View) -> None:
        if source != target and 0 not in target.shape:
            self.emit_map(input_term(0, source.dtype), (), [source.broadcast(target.shape)], target)

    def address(self, storage: Storage, offset: Dim) -> Address:
        return self.program.address(storage, offset, self.memory, self.origins)

    @contextmanager
    def conditional(self) -> Iterator[None]:
        """Lower what may not run, so that nothing later relies on its copies."""
        copies = dict(self._copies)
        with self.program.conditional():
            yield
        self._copies = copies

    def lower_graph(self, graph: Graph, inputs: Sequence[View], outputs: Sequence[View]) -> None:
        self._views.update(zip(graph.inputs, inputs, strict=True))
        for value, home in zip(graph.outputs, outputs, strict=True):
            self._homes.setdefault(value, home)
        nodes = graph.nodes
        for node in reversed(nodes):
            self._choose_homes(node, graph)
        for node, *others in in_groups(nodes) if self.forks_loops else ([x] for x in nodes):
            self.origins = node.origins
            if others:
                control.lower_loops(self, [node, *others])
            elif all(0 in value.shape for value in node.outputs) and not node.learns:
                self._views.update({value: View.temporary(value.type) for value in node.outputs})
            else:
                self.lower_node(node, graph)
        for value, home in zip(graph.outputs, outputs, strict=True):
            self.origins = value.producer.origins if value.producer else ()
            self.copy(self.view(value), home)

    def _choose_homes(self, node: Node, graph: Graph) -> None:
        home = self._homes.get(node.outputs[0]) if node.outputs else None
        wanted: Sequence[View | None] = ()
        match node.op:
            case Concat() | Pad():
                if home is None or not home.has_dense_rows:
                    home = self._homes[node.output] = self.temporary(node.output)
                places = _places(node, home)
                wanted = places[:1] if isinstance(node.op, Pad) else places  # The fill is only a scalar.
            case Reshape() if home:
                wanted = [home.reshape(node.inputs[0].shape)]
            case Reshape() if _is_transposed_in_rows(node.inputs[0], graph):
                home = self._homes[node.output] = self.temporary(node.output)
                wanted = [home.reshape(node.inputs[0].shape)]
            case Scatter() if _may_be_overwritten(node, graph):
                if home is None or not home.has_dense_rows:
                    home = self._homes[node.output] = self.temporary(node.output)
                wanted = [home]
            case Transpose(order) if home:
                wanted = [home.transpose([order.index(axis) for axis in range(len(order))])]
        for value, place in zip(node.inputs, wanted, strict=False):
            if place and not value.is_constant and (place.has_dense_rows or graph.only_user(value)):
                self._homes.setdefault(value, place)

    def lower_node(self, node: Node, graph: Graph) -> None:
        if node.op.bodies or isinstance(node.op, Read):
            control.lower(self, node)
            return
        result = node.outputs[0]
        match node.op:
            case Reshape(shape):
                self._views[result] = self._reshape(self.view(node.inputs[0]), result)
            case Transpose(order):
                self._views[result] = self.view(node.inputs[0]).transpose(order)
            case Slice(starts, steps, shape):
                self._views[result] = self.view(node.inputs[0]).slice(starts, steps, shape)
            case Broadcast(shape):
                self._views[result] = self.view(node.inputs[0]).broadcast(shape)
            case Frames(axis, count, hop, width):
                self._views[result] = self.view(node.inputs[0]).frames(axis, count, hop, width)
            case Gather(axis):
                table, indices = map(self.view, node.inputs)
                self._views[result] = self._gather(
                    table, axis, self.in_memory(indices), indexing_origin(node)
                )
            case GatherElements(axes, shape):
                table, *coordinates = (self.in_memory(self.view(x)) for x in node.inputs)
                self._views[result] = table.elements_at(axes, coordinates, shape, indexing_origin(node))
            case Iota():
                self._views[result] = View.dense(_COUNTING, result.type)
            case Sizes((size,)):
                self._views[result] = View.dense(_COUNTING, result.type, size)
            case Sizes(items):
                flat = View.temporary(result.type.with_shape([len(items)]))
                for index, size in enumerate(items):
                    self.copy(View(_COUNTING, result.dtype, (), (), size), flat.item(index))
                self._views[result] = View.dense(flat.storage, result.type)
            case Concat() | Pad():
                places = _places(node, self.destination(result))
                fills = [node.inputs[-1]] * (len(places) - len(node.inputs))
                for value, place in zip([*node.inputs, *fills], places, strict=True):
                    self.copy(self.view(value), place)
            case Map(term, axes):
                whole = Map(input_term(0, result.dtype)).infer(*(x.type for x in node.inputs)).shape
                sources = [self.view(x).broadcast(whole) for x in node.inputs]
                self.emit_map(term, axes, sources, self.destination(result))
            case _:
                self.emit_node(node, graph)

    def _gather(self, table: View, axis: int, indices: View, origin: Origin) -> View:
        """To take a few items of another gather, it gathers that one's indices, and not all its items."""
        inner = [x for x in table.lookups if x.indices.varies_along(axis)]
        is_few = dims.example(indices.type.size) <= dims.example(table.shape[axis])
        if table.storage is _COUNTING or (inner and not is_few):
            return self.dense_copy(table).gather(axis, indices, origin)
        others = tuple(x for x in table.lookups if x not in inner)
        result = replace(table, lookups=others).gather(axis, indices, origin)
        for lookup in inner:
            chosen = lookup.indices.gather(axis, indices, origin)
            shape = tuple(n if chosen.varies_along(i) else 1 for i, n in enumerate(chosen.shape))
            stored = self.dense_copy(chosen.slice([0] * chosen.rank, [1] * chosen.rank, shape))
            result = replace(
                result, lookups=(*result.lookups, replace(lookup, indices=stored.broadcast(result.shape)))
            )
        return result

    def _reshape(self, source: View, result: Value) -> View:
        if reshaped := source.reshape(result.shape):
            return reshaped
        home = self._homes.get(result)
        if (
            home is None
            or not home.has_dense_rows
            or not home.reshape(source.shape)
            or not self.program.knows(home)
        ):
            home = self.temporary(result)
        target = home.reshape(source.shape)
        assert target
        self.copy(source, target)
        return home


def indexing_origin(node: Node) -> Origin:
    """Return the model's node to name for a bad index. Rewrites may have added its neighbours' origins."""
    origins = [origin for origin in node.origins if re.search("gather|scatter", origin.op.lower())]
    return next(iter(origins or node.origins), Origin(node.name, node.op.name))


def _may_be_overwritten(node: Node, graph: Graph) -> bool:
    """Whether only `node` reads its first input. Data movement would share the memory with its own inputs."""
    x = node.inputs[0]
    # Nothing is written to the home of the graph's own inputs.
    is_own = x.producer and (
        not isinstance(x.op, Concat | Pad | Reshape | Transpose)
        or not any(y.producer and not y.is_constant for y in x.producer.inputs)
    )
    return bool(is_own) and graph.only_user(x) is node and x not in node.inputs[1:]


def _is_transposed_in_rows(value: Value, graph: Graph) -> bool:
    """As attention's heads are before they merge. Its producer can then spare the reshape a copy."""
    op = value.op
    return isinstance(op, Transpose) and op.order[-1] == value.rank - 1 and bool(graph.only_user(value))


def _places(node: Node, whole: View) -> list[View]:
    """The part of `whole` that each input of a Concat fills; for a Pad, the inside and then the borders."""
    if isinstance(node.op, Concat):
        sizes = [value.shape[node.op.axis] for value in node.inputs]
        starts = accumulate(sizes, initial=0)
        return [whole.narrow(node.op.axis, *part) for part in zip(starts, sizes, strict=False)]
    assert isinstance(node.op, Pad)
    borders = []
    for axis, (size, (before, after)) in enumerate(zip(node.inputs[0].shape, node.op.pads, strict=True)):
        borders += [whole.narrow(axis, 0, before), whole.narrow(axis, before + size, after)]
        whole = whole.narrow(axis, before, size)
    return [whole, *borders]
