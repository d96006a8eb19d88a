"""Turns a partition into steps, and generates the kernel of each."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nnjit.compiler import builtins
from nnjit.compiler.epilogue import Epilogue
from nnjit.compiler.gpu.elementwise import choose_parts, emit_nest, emit_padded_copy, emit_parts, thin_axis
from nnjit.compiler.gpu.gating import pair_with_gate
from nnjit.compiler.gpu.kernel import Kernel, Source
from nnjit.compiler.gpu.norms import folding_into
from nnjit.compiler.gpu.precision import is_activation, is_idle_cast, with_remainder
from nnjit.compiler.gpu.rotary import fuse_rotations
from nnjit.compiler.gpu.rows import has_many_rows, is_prologue
from nnjit.compiler.gpu.scalars import F32, is_narrow, summed_as
from nnjit.compiler.graph import (
    Dim,
    DType,
    Graph,
    Node,
    Op,
    TensorType,
    Value,
    dims,
    originating_from,
    product,
)
from nnjit.compiler.lowering import Lowering
from nnjit.compiler.ops.elementwise import Map
from nnjit.compiler.ops.functions import REDUCTIONS
from nnjit.compiler.ops.fused import Fused, core_of
from nnjit.compiler.ops.terms import Term, call, input_term
from nnjit.compiler.optimize import fuse
from nnjit.compiler.optimize.driver import Outcome, rewrite, rule
from nnjit.compiler.optimize.rules import duplicates
from nnjit.compiler.optimize.rules.attention import append_together, read_float16_cache
from nnjit.compiler.program import Program, Step
from nnjit.compiler.views import Storage, View
from nnjit.devices.device import Device
from nnjit.runtime.memory import HOST

_COUNTING = Storage("counting")


class Operator(NamedTuple):
    """How a GPU computes one operator."""

    lower: Callable[[GpuLowering, Any, Node], None] = lambda lowering, op, node: None
    """Takes the operator, without any epilogue, and adds its kernels."""
    decomposes: Callable[[GpuLowering, Any, Node], bool] = lambda lowering, op, node: False
    """Whether the node is replaced by simpler ones instead."""


class GpuLowering(Lowering):
    def __init__(
        self,
        program: Program,
        backend: str,
        memory: str,
        device: Device,
        narrow: DType | None,
        operators: Mapping[type[Op], Operator],
    ) -> None:
        super().__init__(program, backend, memory)
        self.device, self.narrow, self._operators = device, narrow, operators
        self.sources: dict[str, Source] = {}
        self.extents: set[Dim] = set()
        """The number of elements of each tensor that a kernel indexes."""
        self.storages: dict[Storage, None] = {}
        self.waiting: dict[Value, Any] = {}
        """For each value that has not been computed yet, what its readers need to do so."""
        self.row_sums: dict[Value, list[tuple[View | None, Dim]]] = {}
        """What each of a matmul's kernels sums of its result, with the size that is 1 where that one runs."""
        self.remainders: dict[Value, View] = {}
        """What rounding has taken from each residual stream. Epilogues add it again."""
        self._is_on: Dim = 1

    def lower(self, graph: Graph, inputs: Sequence[View], outputs: Sequence[View]) -> None:
        @rule(*self._operators)
        def spell_out(graph: Graph, node: Node, op: Op) -> Outcome:
            is_spelled_out = self._operators[type(op)].decomposes(self, op, node)
            return op.decompose(*node.inputs) if is_spelled_out else None

        for body in _with_bodies(graph):
            rewrite(body, [read_float16_cache, spell_out, *duplicates.fresh_rules()])
        rewrite(graph, [append_together])
        if narrow := self.tensor_core_type(F32):
            rewrite(graph, [folding_into(narrow)])
        fuse(graph)
        if narrow:
            rewrite(graph, [pair_with_gate, fuse_rotations])
        self.extents.update(x.size for node in graph.nodes for x in (*node.inputs, *node.outputs))
        self.lower_graph(graph, inputs, outputs)

    def lower_aside(
        self, op: Op, inputs: Sequence[Value], target: View, operators: Mapping[type[Op], Operator] = {}
    ) -> None:
        """Compute an operator that is no node of the graph. `operators` replace those of the table for it."""
        own, origins = self._operators, self.origins
        copies = [x if x.is_constant else Value(x.type) for x in inputs]
        with originating_from(*origins):
            graph = Graph([x for x in copies if not x.is_constant], op.apply(*copies))
        self._operators = {**own, **operators}
        self.lower(graph, [self.view(x) for x in inputs if not x.is_constant], [target])
        self._operators, self.origins = own, origins

    def lower_node(self, node: Node, graph: Graph) -> None:
        if is_idle_cast(node, self.narrow) and self.view(node.inputs[0]).dtype == self.narrow:
            self.place(node.output, self.view(node.inputs[0]))
        elif is_prologue(node, graph):
            self.waiting[node.output] = node
            with self.only_if(has_many_rows(node.output)):
                super().lower_node(node, graph)
        else:
            super().lower_node(node, graph)

    def temporary(self, value: Value) -> View:
        dtype = self.narrow if self.narrow and is_activation(value) else value.dtype
        return self.memory_for(TensorType(dtype, value.shape))

    def memory_for(self, type: TensorType) -> View:
        """New working memory. Within `only_if`, it takes no room in the runs that skip its kernels."""
        return View.dense(Storage("temporary", type.nbytes * self._is_on), type)

    @contextmanager
    def only_if(self, is_on: Dim) -> Iterator[None]:
        """Add kernels that are launched only in the runs in which this size is 1, and not 0."""
        outer, copies = self._is_on, dict(self._copies)
        self._is_on = outer * is_on
        yield
        self._is_on = outer
        if is_on != 1:
            self._copies = copies

    def tensor_core_type(self, dtype: DType) -> DType | None:
        """The type in which tensor cores may multiply what is stored as `dtype`."""
        if not self.device.has_warps:
            return None
        return dtype if is_narrow(dtype) else self.narrow if dtype == np.float32 else None

    def padded_copy(self, view: View, dtype: DType, channels: Dim) -> View:
        """A dense copy, made once for all readers, whose last axis is filled up with zeros."""
        if (view, dtype, channels) not in self._copies:
            target = self.memory_for(TensorType(dtype, (*view.shape[:-1], channels)))
            if channels == view.shape[-1]:
                self.copy(view, target)
            else:
                emit_padded_copy(k := Kernel(self.device), view, target)
                self.add_kernel(k, "pad", "copy", 0, [view, target])
            self._copies[view, dtype, channels] = target
        return self._copies[view, dtype, channels]

    def emit_map(self, term: Term, axes: tuple[int, ...], sources: Sequence[View], target: View) -> None:
        source = sources[term.value] if term.function == "input" else None
        if source and source.dtype == target.dtype and source.storage.space != "counting":
            bits = np.dtype(f"u{target.dtype.itemsize}")  # These can be copied, whatever they mean.
            term, sources = input_term(0, bits), [replace(source, dtype=bits)]
            target = replace(target, dtype=bits)
        reduces = any(t.function in REDUCTIONS for t in term.walk())
        thin = thin_axis(axes, sources) if reduces else None
        wide = tuple(axis for axis in axes if axis != thin)
        parts, is_split = choose_parts(self.device, wide, sources, target) if reduces else (1, 0)
        is_split = is_split if thin is None else 1
        if is_split != 1:
            self.add_nest(term, axes, sources, target, Map(term).name, 1 - is_split)
        if is_split != 0:
            with self.only_if(is_split):
                self._reduce_in_parts(term, axes, [*sources], target, max(parts, 1), thin)

    def emit_node(self, node: Node, graph: Graph) -> None:
        core = core_of(node)
        self._operators[type(core)].lower(self, core, node)

    def add_nest(
        self,
        term: Term,
        axes: Sequence[int],
        sources: Sequence[View],
        target: View,
        label: str,
        is_on: Dim = 1,
    ) -> None:
        emit_nest(k := Kernel(self.device), term, axes, sources, target)
        flops = product(sources[0].shape) * sum(bool(t.args) for t in term.walk())
        self.add_kernel(k, "nest", label, flops, [*sources, target], is_on)

    def epilogue(self, node: Node) -> Epilogue:
        op, result = node.op, node.output
        if not isinstance(op, Fused):
            return Epilogue(input_term(0, result.dtype), (), self.destination(result))
        term, values = op.epilogue, node.inputs[op.arity :]
        views = [*map(self.view, values)]
        for number, value in enumerate(values, 1):
            if remainder := self.remainders.get(value):
                views.append(remainder)
                parts = input_term(number, F32), input_term(len(views), remainder.dtype)
                term = term.substitute({number: with_remainder(*parts)})
        return Epilogue(term, tuple(view.broadcast(result.shape) for view in views), self.destination(result))

    def add_kernel(
        self, k: Kernel, stem: str, label: str, flops: Dim, views: Sequence[View], is_on: Dim = 1
    ) -> None:
        if (is_on := is_on * self._is_on) == 0:
            return
        source = k.finish(stem)
        self.sources[source.name] = source
        self.extents.update(view.type.size * is_on for view in views)
        program, traffic = self.program, sum(view.nbytes for view in views)
        records = program.address(program.records, 0, HOST)
        addresses = [self.address(storage, offset) for storage, offset, _ in k.pointers]
        self.storages |= dict.fromkeys(address.storage for address in addresses)
        head = [program.step_count, [*self.sources].index(source.name), k.groups * is_on, flops]
        sizes = [2 + len(head) + len(k.sizes), len(addresses), *head, *k.sizes]
        gathers = [*dict.fromkeys(lookup.origin for view in views for lookup in view.lookups)]
        tasks, about = dims.minimum(k.groups * is_on, 1), (label, self.origins, self.backend, flops, traffic)
        program.add(
            Step(program.builtin(builtins.record), [records, *addresses], sizes, tasks, *about, 0, gathers)
        )

    def _reduce_in_parts(
        self, term: Term, axes: Sequence[int], sources: list[View], target: View, parts: int, thin: int | None
    ) -> None:
        """Give each reduction a kernel over parts of its rows and one over their results, then finish."""
        label, shape, is_reduced = Map(term).name, sources[0].shape, term.is_reduced
        wide = [axis for axis in axes if axis != thin]
        kept, partly = (tuple(1 if i in own else n for i, n in enumerate(shape)) for own in (axes, wide))
        count = size_view(product(shape[axis] for axis in axes))
        while reduction := next((t for t in term.walk() if t.function in REDUCTIONS), None):
            dtype, function = summed_as(reduction.dtype), reduction.function.replace("mean", "sum")
            partials, k = self.memory_for(TensorType(dtype, (parts, *partly))), Kernel(self.device)
            emit_parts(k, call(function, reduction.args[0].cast(dtype)), wide, sources, partials)
            self.add_kernel(k, "parts", label, product(shape), [*sources, partials])
            total = call(function, input_term(0, dtype))
            if reduction.function == "mean":
                total /= call("maximum", input_term(1, count.dtype)).cast(dtype)
            result = target if term is reduction else self.memory_for(TensorType(reduction.dtype, partly))
            across, places = [0], result.broadcast((1, *result.shape))
            if thin is not None:  # It gets an axis of its own, and each place along it the same result.
                places = places.broadcast((1, *places.shape))
                order = [thin + 2, *(0 if i == thin + 2 else i for i in range(1, places.rank))]
                partials = partials.broadcast((result.shape[thin], *partials.shape)).transpose(order)
                across = [0, 1]
            operands = [partials, count.broadcast(partials.shape)]
            self.add_nest(total.cast(reduction.dtype), across, operands, places, label)
            if term is reduction:
                return
            term = _replaced(term, reduction, input_term(len(sources), reduction.dtype))
            sources.append(result.broadcast(shape))
        firsts = [view.slice([0] * len(kept), [1] * len(kept), kept) for view in sources]
        self.add_nest(term, (), firsts if is_reduced else sources, target, label)


def size_view(size: Dim) -> View:
    """Return a size as an int64 scalar."""
    return View(_COUNTING, np.dtype(np.int64), (), (), size)


def _replaced(term: Term, old: Term, new: Term) -> Term:
    return term.rewrite(lambda t: new if t is old else t)


def _with_bodies(graph: Graph) -> list[Graph]:
    return [
        graph,
        *(x for node in graph.nodes for body in node.op.bodies for x in _with_bodies(body)),
    ]
