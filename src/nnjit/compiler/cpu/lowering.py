"""Turns a partition into steps, and generates the function of each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnjit.compiler.cpu import loops
from nnjit.compiler.cpu.attention import emit_attention
from nnjit.compiler.cpu.elementwise import LoopNest
from nnjit.compiler.cpu.fusion import FusedLayer, FusionGroup, Tiling
from nnjit.compiler.cpu.grouping import cut
from nnjit.compiler.cpu.kernel import KernelBuilder, Machine
from nnjit.compiler.cpu.layer import Layer
from nnjit.compiler.cpu.precision import stored_type
from nnjit.compiler.cpu.select import KernelSelector
from nnjit.compiler.cpu.trees import TOTAL, TreeKernel
from nnjit.compiler.graph import Dim, Graph, Node, TensorType, Value, dims, product
from nnjit.compiler.llvm.function import Module
from nnjit.compiler.llvm.vector import I64
from nnjit.compiler.lowering import Lowering
from nnjit.compiler.ops.elementwise import Map
from nnjit.compiler.ops.fused import core_of
from nnjit.compiler.ops.loop import While
from nnjit.compiler.ops.products import Attention, MatMul
from nnjit.compiler.ops.terms import Term, call, input_term
from nnjit.compiler.ops.trees import Forest, TreeEnsemble
from nnjit.compiler.ops.windows import Conv, Pool
from nnjit.compiler.program import Step
from nnjit.compiler.views import View


class CpuLowering(Lowering):
    def __init__(self, machine: Machine, module: Module | None = None) -> None:
        super().__init__()
        self.machine, self.module = machine, module or Module(machine.target)
        self.loops: list[tuple[int, int]] = []
        """The first and the last step of each loop that data ends."""
        self._waiting: dict[Value, tuple[View, list[FusedLayer]]] = {}
        """Sequences that the value's only reader continues, each with its source."""

    def emit_map(self, term: Term, axes: tuple[int, ...], sources: Sequence[View], target: View) -> None:
        label = Map(term).name
        if term.function == "input" and sources[term.value].storage.space != "counting":
            bits = np.dtype(f"u{term.dtype.itemsize}")  # A copy serves any type, as its bits.
            sources, target = [replace(sources[term.value], dtype=bits)], replace(target, dtype=bits)
            term = input_term(0, bits)
        k = KernelBuilder(self.machine)
        task, tasks = LoopNest.plan(term, axes, sources, target, k.target.lanes).split(k)
        task.emit(k)
        flops = product(sources[0].shape) * sum(bool(t.args) for t in term.walk())
        self._add(k, "nest", tasks, label, flops, sum(view.nbytes for view in (*sources, target)))

    def emit_node(self, node: Node, graph: Graph) -> None:
        match node.op:
            case Attention() as op:
                self._emit_attention(op, node)
            case TreeEnsemble() as op:
                self._emit_trees(op, node)
            case While(body):
                self._emit_loop(body, node)
            case _:
                self._emit_layer(Layer.of(node), graph)

    def _emit_layer(self, layer: Layer, graph: Graph) -> None:
        if layer.x in self._waiting:
            source, links = self._waiting.pop(layer.x)
        else:
            source, links = layer.picture(self.view(layer.x)).broadcast(layer.source_shape), []
        links += KernelSelector(self.machine, self, layer).links()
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
        for chain, tiling in cut(self.machine, source, links, layer.picture(target)):
            self._emit_chain(chain, tiling)

    def _emit_chain(self, chain: FusionGroup, tiling: Tiling) -> None:
        k, links = KernelBuilder(self.machine), chain.links
        tasks = chain.emit(k, tiling)
        self.origins = tuple(dict.fromkeys(origin for link in links for origin in link.origins))
        views = [chain.source, chain.target, *(view for link in links for view in link.operands)]
        traffic = sum(view.nbytes for view in views) + sum(link.stage.weight_bytes for link in links)
        label = " > ".join(link.label for link in links if link.label)
        self._add(k, "chain", tasks, label, sum(link.flops for link in links), traffic)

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
        mask = self.in_memory(masks[0]).broadcast((*batch, length, keys.shape[-2])) if masks else None
        target = self.destination(node.output, dense_rows=True)
        k = KernelBuilder(self.machine)
        tasks = emit_attention(k, op, q, keys, values, mask, target)
        flops = 2 * product(batch) * length * keys.shape[-2] * (keys.shape[-1] + width)
        traffic = sum(view.nbytes for view in (q, keys, values, target))
        self._add(k, "attention", tasks, op.name, flops, traffic)

    def _emit_trees(self, op: TreeEnsemble, node: Node) -> None:
        x, *tables = node.inputs
        rows = x.shape[0]
        kernel = TreeKernel(self.machine, op, Forest(*(table.array for table in tables)), rows)
        table, parts = kernel.table, kernel.parts
        keys = View.temporary(TensorType(table.word, (rows, len(table.keys.features))))
        for term, sources, columns in table.keys.maps(self.in_memory(self.view(x)), keys):
            self.emit_map(term, (), sources, columns)
        target = self.destination(node.output).broadcast((1, rows, op.targets))
        totals = target if parts == 1 else View.temporary(TensorType(TOTAL, (parts, rows, op.targets)))
        k = KernelBuilder(self.machine)
        tasks = kernel.emit(k, keys, totals)
        self._add(k, "trees", tasks, op.name, rows * kernel.steps, table.words.nbytes + keys.nbytes)
        if parts != 1:
            reduction = {"add": "sum", "min": "minimum", "max": "maximum"}[op.aggregate]
            self.emit_map(call(reduction, input_term(0, TOTAL)).cast(target.dtype), (0,), [totals], target)

    def _emit_loop(self, body: Graph, node: Node) -> None:
        given = [self.in_memory(self.view(value)) for value in node.inputs]
        states = [self.place(value, View.temporary(value.type)) for value in node.outputs]
        following = [View.temporary(state.type) for state in states]
        trips = View.temporary(TensorType(I64, ()))
        for source, target in [*zip(given, states, strict=False), (View.of_array(np.zeros((), I64)), trips)]:
            self.copy(source, target)
        head = self.step_count
        with self.repeated():
            k = KernelBuilder(self.machine)
            loops.emit_head(k, states[0], trips)
            self._add(k, "head", 1, "While", 0, 0)
            self.lower_graph(body, [*states, *given[len(states) :]], following)
            self.origins = node.origins
            for source, target in zip(following, states, strict=True):
                self.copy(source, target)
            k = KernelBuilder(self.machine)
            loops.emit_tail(k)
            self._add(k, "tail", 1, "While", 0, 0)
        self.loops.append((head, self.step_count - 1))

    def _add(self, k: KernelBuilder, stem: str, tasks: Dim, label: str, flops: Dim, traffic: Dim) -> None:
        addresses = tuple(self.address(storage, offset) for storage, offset in k.addresses)
        sizes = tuple(map(dims.symbol, k.sizes))
        name = self.module.add(k, stem)
        self.add_step(
            Step(name, addresses, sizes, tasks, label, self.origins, flops, traffic, k.scratch_bytes)
        )
