"""From a fused graph to steps over views: the part of compiling that is the same on every device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from nnjit.compiler.graph import Array, Dim, Graph, Node, Origin, Sizes, TensorType, Value
from nnjit.compiler.graph.dims import symbol
from nnjit.compiler.ops.elementwise import Map
from nnjit.compiler.ops.indexing import Gather
from nnjit.compiler.ops.movement import Broadcast, Concat, Iota, Pad, Reshape, Slice, Transpose
from nnjit.compiler.ops.scan import Scan
from nnjit.compiler.ops.terms import Term, input_term
from nnjit.compiler.program import Address, Program, Repeat, Step, Temporary
from nnjit.compiler.views import Storage, View

_COUNTING = Storage("counting")


class Lowering(ABC):
    """Gives each value a view, and has a backend emit the steps that compute.

    Reshapes, transposes, slices, broadcasts and gathers only change views. A value that is headed for an
    output, a concatenation or a pad gets its *home* there in advance, so that its producer writes in place.
    """

    def __init__(self) -> None:
        self.origins: tuple[Origin, ...] = ()
        """Those of the steps that are being emitted."""
        self._views: dict[Value, View] = {}
        self._homes: dict[Value, View] = {}
        self._copies: dict[View, View] = {}
        self._steps: list[Step] = []
        self._repeats: list[Repeat] = []
        self._temporaries: dict[Storage, Temporary] = {}
        self._numbers: dict[Storage, int] = {}
        self._blobs: list[Array] = []
        self._scans = 0

    @abstractmethod
    def emit_map(self, term: Term, axes: tuple[int, ...], sources: Sequence[View], target: View) -> None:
        """The sources have one shape. So has the target, but for 1 on `axes` if the term is reduced."""

    @abstractmethod
    def emit_node(self, node: Node, graph: Graph) -> None:
        """Any other node, such as a product or a window, whose result is not empty."""

    def lower(self, graph: Graph) -> None:
        inputs = [View.dense(Storage("input", x.type.nbytes, i), x.type) for i, x in enumerate(graph.inputs)]
        outputs = [
            View.dense(Storage("output", x.type.nbytes, i), x.type) for i, x in enumerate(graph.outputs)
        ]
        self.lower_graph(graph, inputs, outputs)

    def program(self, details: Mapping[str, Any], *last_blobs: Array) -> Program:
        blobs = (*self._blobs, *last_blobs)
        return Program(
            tuple(self._steps), tuple(self._temporaries.values()), blobs, details, tuple(self._repeats)
        )

    def view(self, value: Value) -> View:
        if value not in self._views:
            self._views[value] = View.of_array(value.array)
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
        if compact not in self._copies:
            self._copies[compact] = View.temporary(compact.type)
            self.copy(compact, self._copies[compact])
        return self._copies[compact].broadcast(view.shape)

    def temporary(self, value: Value) -> View:
        """New working memory for `value`. A backend may store it in a narrower type."""
        return View.temporary(value.type)

    def destination(self, value: Value, *, dense_rows: bool = False) -> View:
        """Where the producer of `value` must write."""
        home = self._homes.get(value)
        usable = home is not None and (home.has_dense_rows or not dense_rows)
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
        """For the step that is added next, which the storage then lives through."""
        now = len(self._steps)
        if storage.space == "input" or storage.space == "output":
            return Address(storage.space, storage.index, offset)
        if storage.content is not None:
            if storage not in self._numbers:
                self._numbers[storage] = len(self._blobs)
                self._blobs.append(storage.content.reshape(-1).view(np.uint8))
            return Address("blob", self._numbers[storage], offset)
        number = self._numbers.setdefault(storage, len(self._temporaries))
        first = self._temporaries[storage].first if storage in self._temporaries else now
        self._temporaries[storage] = Temporary(storage.nbytes, first, now)
        return Address("temporary", number, offset)

    def add_step(self, step: Step) -> None:
        self._steps.append(step)

    @property
    def step_count(self) -> int:
        return len(self._steps)

    @contextmanager
    def repeated(self, *kept: View) -> Iterator[None]:
        """For steps that run more than once: `kept`, and all that they use from before, outlives them."""
        first, older, copies = self.step_count, set(self._temporaries), dict(self._copies)
        yield
        self._copies = copies
        for storage in older | {view.storage for view in kept}:
            if (life := self._temporaries.get(storage)) and life.last >= first:
                self._temporaries[storage] = replace(
                    life, first=min(life.first, first), last=self.step_count - 1
                )

    def lower_graph(self, graph: Graph, inputs: Sequence[View], outputs: Sequence[View]) -> None:
        self._views.update(zip(graph.inputs, inputs, strict=True))
        for value, home in zip(graph.outputs, outputs, strict=True):
            self._homes.setdefault(value, home)
        nodes = graph.nodes
        for node in reversed(nodes):
            self._choose_homes(node, graph)
        for node in nodes:
            self.origins = node.origins
            if all(0 in value.shape for value in node.outputs):
                self._views.update({value: View.temporary(value.type) for value in node.outputs})
            else:
                self._lower_node(node, graph)
        for value, home in zip(graph.outputs, outputs, strict=True):
            self.origins = value.producer.origins if value.producer else ()
            self.copy(self.view(value), home)

    def _choose_homes(self, node: Node, graph: Graph) -> None:
        home = self._homes.get(node.outputs[0])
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
            case Transpose(order) if home:
                wanted = [home.transpose([order.index(axis) for axis in range(len(order))])]
        for value, place in zip(node.inputs, wanted, strict=False):
            if place and not value.is_constant and (place.has_dense_rows or graph.only_user(value)):
                self._homes.setdefault(value, place)

    def _lower_node(self, node: Node, graph: Graph) -> None:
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
            case Gather(axis):
                table, indices = map(self.view, node.inputs)
                if table.storage is _COUNTING or any(x.indices.varies_along(axis) for x in table.lookups):
                    table = self.dense_copy(table)
                self._views[result] = table.gather(axis, self.in_memory(indices))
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
            case Scan() as scan:
                self._lower_scan(scan, node)
            case _:
                self.emit_node(node, graph)

    def _reshape(self, source: View, result: Value) -> View:
        if reshaped := source.reshape(result.shape):
            return reshaped
        home = self._homes.get(result)
        if home is None or not home.has_dense_rows or not home.reshape(source.shape):
            home = self.temporary(result)
        target = home.reshape(source.shape)
        assert target
        self.copy(source, target)
        return home

    def _lower_scan(self, scan: Scan, node: Node) -> None:
        """The body's steps repeat, with the states in the two halves of a buffer by turns."""
        self._scans += 1
        counter = f"@{self._scans}"
        step, end = symbol(counter), scan.states + scan.sequences
        given = [self.in_memory(self.view(value)) for value in node.inputs]
        length = given[scan.states].shape[0]
        states = [View.temporary(TensorType(x.dtype, (2, *x.shape))) for x in given[: scan.states]]
        for initial, state in zip(given, states, strict=False):
            self.copy(initial, state.item(0))
        results = [self.destination(value) for value in node.outputs[scan.states :]]
        inputs = [*(x.item(step % 2) for x in states), *(x.item(step) for x in given[scan.states : end])]
        outputs = [*(x.item((step + 1) % 2) for x in states), *(x.item(step) for x in results)]

        first = self.step_count
        with self.repeated(*results):
            self.lower_graph(scan.body, [*inputs, *given[end:]], outputs)
        if self.step_count > first:
            # Before the inner ones, which may span the very same steps.
            self._repeats.insert(0, Repeat(first, self.step_count - 1, counter, length))
        self._views.update(
            {value: x.item(length % 2) for value, x in zip(node.outputs, states, strict=False)}
        )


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
