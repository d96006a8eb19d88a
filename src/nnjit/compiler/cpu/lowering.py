"""Turns a partition into steps, and generates the function of each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nnjit.compiler.cpu.attention import emit_attention
from nnjit.compiler.cpu.elementwise import emit_loop_nest
from nnjit.compiler.cpu.fusion import FusedLayer, FusionGroup, Tiling, emit_group
from nnjit.compiler.cpu.grouping import cut
from nnjit.compiler.cpu.kernel import KernelBuilder, Machine
from nnjit.compiler.cpu.layer import Layer
from nnjit.compiler.cpu.precision import stored_type
from nnjit.compiler.cpu.select import KernelSelector
from nnjit.compiler.cpu.specification import Specification
from nnjit.compiler.cpu.trees import TOTAL, TreeKernel
from nnjit.compiler.graph import Dim, Graph, Node, Origin, TensorType, Value, dims, product
from nnjit.compiler.lowering import Lowering
from nnjit.compiler.ops.elementwise import Map
from nnjit.compiler.ops.fused import core_of
from nnjit.compiler.ops.products import Attention, MatMul
from nnjit.compiler.ops.terms import Term, call, input_term
from nnjit.compiler.ops.trees import Forest, TreeEnsemble
from nnjit.compiler.ops.windows import Conv, Pool
from nnjit.compiler.program import Program, Step
from nnjit.compiler.views import Storage, View
from nnjit.runtime.memory import HOST


class _Kernel(NamedTuple):
    """A generated function, and how a step with its specification calls it."""

    key: str
    addresses: Sequence[tuple[int | Storage, Dim]]
    """Each is in a numbered storage of the specification, or in a constant of the generator's own."""
    sizes: Sequence[Dim]
    tasks: Dim
    scratch: Dim
    gathers: Sequence[int]


class CpuLowering(Lowering):
    def __init__(self, program: Program, machine: Machine) -> None:
        super().__init__(program, "cpu", HOST)
        self.machine = machine
        self._waiting: dict[Value, tuple[View, list[FusedLayer]]] = {}
        """Sequences that the value's only reader continues, each with its source."""

    def add_kernel(
        self,
        label: str,
        flops: Dim,
        views: Sequence[View],
        generate: Callable[..., Dim],
        *arguments: Any,
        other_bytes: Dim = 0,
    ) -> None:
        """Add the step of `generate(k, *arguments)`, which emits one task and returns the number of tasks.

        `views` are what it reads and writes. The first is a result, and the step is skipped if that is empty.
        Steps with equal arguments share one function, which is generated once.
        """
        given = Specification(generate, self.machine, arguments, near_bytes=self.machine.near_bytes)
        if (kernel := self.program.memo.get(given.key)) is None:
            kernel = self.program.memo[given.key] = self._generate(generate, arguments, given)
        starts, origins = (
            [(storage, start) for storage, (_, start) in given.storages.items()],
            [*given.origins],
        )
        addresses = []
        for place, offset in kernel.addresses:
            storage, start = starts[place] if isinstance(place, int) else (place, 0)
            addresses.append(self.address(storage, start + offset))
        tasks = kernel.tasks * dims.minimum(views[0].type.size, 1)
        work = flops, sum(view.nbytes for view in views) + other_bytes, kernel.scratch
        gathers = [origins[number] for number in kernel.gathers]
        self.program.add(
            Step(
                kernel.key, addresses, kernel.sizes, tasks, label, self.origins, self.backend, *work, gathers
            )
        )

    def emit_map(self, term: Term, axes: tuple[int, ...], sources: Sequence[View], target: View) -> None:
        label = Map(term).name
        if term.function == "input" and sources[term.value].storage.space != "counting":
            bits = np.dtype(f"u{term.dtype.itemsize}")  # A copy serves any type, as its bits.
            sources, target = [replace(sources[term.value], dtype=bits)], replace(target, dtype=bits)
            term = input_term(0, bits)
        flops = product(sources[0].shape) * sum(bool(t.args) for t in term.walk())
        self.add_kernel(label, flops, [target, *sources], emit_loop_nest, term, axes, sources, target)

    def emit_node(self, node: Node, graph: Graph) -> None:
        match node.op:
            case Attention() as op:
                self._emit_attention(op, node)
            case TreeEnsemble() as op:
                self._emit_trees(op, node)
            case _:
                self._emit_layer(Layer.of(node), graph)

    def _emit_layer(self, layer: Layer, graph: Graph) -> None:
        if layer.x in self._waiting:
            source, links = self._waiting.pop(layer.x)
        else:
            source, links = layer.picture(self.view(layer.x)).broadcast(layer.source_shape), []
        self._store_weights(selected := KernelSelector(self.machine, self, layer).links(), layer)
        links += selected
        result = layer.node.output
        stored = stored_type(self.machine, graph, result)
        links[-1] = replace(links[-1], term=links[-1].term.cast(stored))
        if self._is_continued(result, layer, graph):
            self._waiting[result] = source, links
            return
        if stored == result.dtype:
            target = self.destination(result, dense_rows=True)
        else:
            target = self.place(result, View.temporary(TensorType(stored, result.shape)))
        for group, tiling in cut(self.machine, self.program, source, links, layer.picture(target)):
            self._emit_group(group, tiling)

    def _emit_group(self, group: FusionGroup, tiling: Tiling) -> None:
        links = group.links
        self.origins = tuple(dict.fromkeys(origin for link in links for origin in link.origins))
        views = [group.target, group.source, *(view for link in links for view in link.operands)]
        label, flops = (
            " > ".join(link.label for link in links if link.label),
            sum(link.flops for link in links),
        )
        weight_bytes = sum(link.stage.weight_bytes for link in links)
        self.add_kernel(label, flops, views, emit_group, group, tiling, other_bytes=weight_bytes)

    def _is_continued(self, value: Value, layer: Layer, graph: Graph) -> bool:
        reader = graph.only_user(value)
        if reader is None or len(value.uses) > 1 or not isinstance(core_of(reader), Conv | MatMul | Pool):
            return False
        reads_pixels = reader.inputs[0] is value and 0 not in reader.output.shape
        return reads_pixels and Layer.of(reader).source_shape == layer.shape

    def _emit_attention(self, op: Attention, node: Node) -> None:
        batch, (length, width) = node.output.shape[:-2], node.output.shape[-2:]
        q, keys, values, *masks = map(self.view, node.inputs)
        views = [q, self.in_memory(keys), self.with_dense_rows(values)]
        q, keys, values = (view.broadcast((*batch, *view.shape[-2:])) for view in views)
        masks = [self.in_memory(mask).broadcast((*batch, length, keys.shape[-2])) for mask in masks]
        target = self.destination(node.output, dense_rows=True)
        flops = 2 * product(batch) * length * keys.shape[-2] * (keys.shape[-1] + width)
        self.add_kernel(
            op.name, flops, [target, q, keys, values], emit_attention, op, q, keys, values, masks, target
        )

    def _emit_trees(self, op: TreeEnsemble, node: Node) -> None:
        x, *tables = node.inputs
        rows = x.shape[0]
        kernel = TreeKernel(self.machine, op, Forest(*(table.array for table in tables)), rows)
        table, parts = kernel.table, kernel.parts
        keys = View.temporary(TensorType(table.word, (rows, len(table.keys.features))))
        for term, sources, columns in table.keys.maps(
            self.in_memory(self.view(x)), keys, Origin(node.name, op.name)
        ):
            self.emit_map(term, (), sources, columns)
        target = self.destination(node.output).broadcast((1, rows, op.targets))
        totals = target if parts == 1 else View.temporary(TensorType(TOTAL, (parts, rows, op.targets)))
        self.add_kernel(op.name, rows * kernel.steps, [totals, keys, kernel.words], kernel.emit, keys, totals)
        if parts != 1:
            reduction = {"add": "sum", "min": "minimum", "max": "maximum"}[op.aggregate]
            self.emit_map(call(reduction, input_term(0, TOTAL)).cast(target.dtype), (0,), [totals], target)

    def _generate(
        self, generate: Callable[..., Dim], arguments: Sequence[Any], given: Specification
    ) -> _Kernel:
        k = KernelBuilder(self.machine)
        tasks, addresses = generate(k, *arguments), []
        for storage, offset in k.addresses:
            number, start = given.storages.get(storage, (storage, 0))
            addresses.append((number, offset - start))
        sizes, gathers = [*map(dims.symbol, k.sizes)], [given.origins[origin] for origin in k.gathers]
        return _Kernel(self.program.library.add(k), addresses, sizes, tasks, k.scratch_bytes, gathers)

    def _store_weights(self, links: Sequence[FusedLayer], layer: Layer) -> None:
        """Move packed weights to the image, and drop what they were made from.

        A model may be one long sequence.
        """
        for storage in Specification(links, near_bytes=0).storages:
            self.program.store(storage)
        for value in layer.node.inputs:
            value.forget_content()
