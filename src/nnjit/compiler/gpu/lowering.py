"""Turns a partition into steps, and generates the kernel of each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnjit.compiler import builtins
from nnjit.compiler.epilogue import Epilogue
from nnjit.compiler.gpu import attention, operands
from nnjit.compiler.gpu.depthwise import emit_sliding
from nnjit.compiler.gpu.elementwise import emit_nest, emit_padded_copy
from nnjit.compiler.gpu.kernel import Kernel, Source
from nnjit.compiler.gpu.matmul import emit_product
from nnjit.compiler.gpu.operands import Operands
from nnjit.compiler.gpu.precision import is_activation
from nnjit.compiler.gpu.scalars import is_narrow, leaves_of, summed_as
from nnjit.compiler.gpu.tensors import widest_access
from nnjit.compiler.gpu.tiling import Tiling, choose_tiling
from nnjit.compiler.graph import Dim, DType, Graph, Node, Op, TensorType, Value, dims, product
from nnjit.compiler.lowering import Lowering
from nnjit.compiler.ops.cumulative import Accumulate
from nnjit.compiler.ops.elementwise import Map
from nnjit.compiler.ops.functions import extremes
from nnjit.compiler.ops.fused import Fused, core_of
from nnjit.compiler.ops.matmuls import Attention
from nnjit.compiler.ops.regions import RoiAlign
from nnjit.compiler.ops.sampling import Sample
from nnjit.compiler.ops.scatter import Scatter
from nnjit.compiler.ops.terms import Term, input_term
from nnjit.compiler.ops.windows import Conv, Pool, Window
from nnjit.compiler.optimize import fuse
from nnjit.compiler.optimize.driver import Outcome, rewrite, rule
from nnjit.compiler.optimize.rules import duplicates
from nnjit.compiler.program import Program, Step
from nnjit.compiler.views import Storage, View
from nnjit.devices.device import Device
from nnjit.runtime.memory import HOST

_SIZE_CLASS = 32
"""A dynamic number of rows gets a second kernel, tiled for this many times more, or fewer."""


class GpuLowering(Lowering):
    def __init__(
        self, program: Program, backend: str, memory: str, device: Device, narrow: DType | None
    ) -> None:
        super().__init__(program, backend, memory)
        self.device, self.narrow = device, narrow
        self.sources: dict[str, Source] = {}
        self.extents: set[Dim] = set()
        """The number of elements of each tensor that a kernel indexes."""
        self.storages: dict[Storage, None] = {}

    def lower(self, graph: Graph, inputs: Sequence[View], outputs: Sequence[View]) -> None:
        @rule(Attention)
        def spell_out_attention(graph: Graph, node: Node, op: Attention) -> Outcome:
            is_plain = not (op.softcap or op.has_sinks or op.is_bounded)
            return None if is_plain and self._has_attention_kernel(node) else op.decompose(*node.inputs)

        @rule(Accumulate, RoiAlign, Sample, Scatter)
        def spell_out(graph: Graph, node: Node, op: Op) -> Outcome:
            return op.decompose(*node.inputs)

        for body in _with_bodies(graph):
            rewrite(body, [spell_out_attention, spell_out, *duplicates.fresh_rules()])
        fuse(graph)
        self.extents.update(x.size for node in graph.nodes for x in (*node.inputs, *node.outputs))
        self.lower_graph(graph, inputs, outputs)

    def temporary(self, value: Value) -> View:
        dtype = self.narrow if self.narrow and is_activation(value) else value.dtype
        return View.temporary(TensorType(dtype, value.shape))

    def tensor_core_type(self, dtype: DType) -> DType | None:
        """The type in which tensor cores may multiply what is stored as `dtype`."""
        if not self.device.has_warps:
            return None
        return dtype if is_narrow(dtype) else self.narrow if dtype == np.float32 else None

    def padded_copy(self, view: View, dtype: DType, channels: Dim) -> View:
        """A dense copy, made once for all readers, whose last axis is filled up with zeros."""
        if (view, dtype, channels) not in self._copies:
            target = View.temporary(TensorType(dtype, (*view.shape[:-1], channels)))
            if channels == view.shape[-1]:
                self.copy(view, target)
            else:
                emit_padded_copy(k := Kernel(self.device), view, target)
                self._add(k, "pad", "copy", 0, [view, target])
            self._copies[view, dtype, channels] = target
        return self._copies[view, dtype, channels]

    def emit_map(self, term: Term, axes: tuple[int, ...], sources: Sequence[View], target: View) -> None:
        source = sources[term.value] if term.function == "input" else None
        if source and source.dtype == target.dtype and source.storage.space != "counting":
            bits = np.dtype(f"u{target.dtype.itemsize}")  # These can be copied, whatever they mean.
            term, sources = input_term(0, bits), [replace(source, dtype=bits)]
            target = replace(target, dtype=bits)
        self._emit_nest(term, axes, sources, target, Map(term).name)

    def emit_node(self, node: Node, graph: Graph) -> None:
        x, shape = node.inputs[0], node.output.shape
        match core := core_of(node):
            case Attention():
                self._emit_attention(core, node)
            case Pool(function="sum"):
                self._emit_sliding(node, core.window, None, "add", 0)
            case Pool():
                self._emit_sliding(node, core.window, None, "max", extremes(x.dtype)[0])
            case Conv() if core.groups > 1 and x.shape[-1] == shape[-1] == core.groups:
                w = self.in_memory(self.view(node.inputs[1]))
                weights = w.transpose([*range(w.rank - 2), w.rank - 1])
                self._emit_sliding(node, core.window, weights, "fma", core.fill)
            case Conv():
                self._emit_product(node, operands.of_convolution(self, core, x, node.inputs[1]))
            case _:
                self._emit_product(node, operands.of_product(self, x, node.inputs[1], shape))

    def _emit_nest(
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
        self._add(k, "nest", label, flops, [*sources, target], is_on)

    def _epilogue(self, node: Node) -> Epilogue:
        op, result = node.op, node.output
        if not isinstance(op, Fused):
            return Epilogue(input_term(0, result.dtype), (), self.destination(result))
        extras = tuple(self.view(value).broadcast(result.shape) for value in node.inputs[op.arity :])
        return Epilogue(op.epilogue, extras, self.destination(result))

    def _emit_sliding(self, node: Node, window: Window, w: View | None, function: str, fill: float) -> None:
        x, epilogue = self.in_memory(self.view(node.inputs[0])), self._epilogue(node)
        emit_sliding(k := Kernel(self.device), window, x, w, function, fill, epilogue)
        flops = node.output.size * product(window.kernel) * (2 if w else 1)
        self._add(k, "sliding", node.op.name, flops, [x, epilogue.target, *epilogue.operands])

    def _emit_product(self, node: Node, given: Operands) -> None:
        epilogue = self._epilogue(node)
        target, *extras = map(given.arrange, (epilogue.target, *epilogue.operands))
        taps = product(given.left.window.kernel) if given.left.window else 1
        flops = 2 * node.output.size * taps * node.inputs[1].shape[-2]
        last = Epilogue(epilogue.term, tuple(extras), target)
        for tiling, is_on in self._tilings(given):
            first = last if tiling.splits == 1 else _keeping_splits(tiling, target, is_on)
            emit_product(k := Kernel(self.device), given.left, given.right, tiling, first)
            views = [given.left.view, given.right.view, first.target, *first.operands]
            self._add(k, "product", node.op.name, flops, views, is_on)
            if tiling.splits > 1:
                self._add_splits(first.target, last, is_on)

    def _tilings(self, given: Operands) -> list[tuple[Tiling, Dim]]:
        """Each with a size that is 1 where it is the one to run, and otherwise 0."""
        problem, rows = given.problem, given.left.rows
        if isinstance(rows, int) or not self.device.has_warps:
            return [(choose_tiling(self.device, problem), 1)]
        is_large = problem.rows * problem.columns > self.device.units * 128 * 128
        few = max(1, problem.rows // _SIZE_CLASS if is_large else problem.rows)
        small, large = (
            choose_tiling(self.device, problem._replace(rows=n)) for n in (few, few * _SIZE_CLASS)
        )
        has_many = dims.minimum(rows // (few * 6), 1)
        return [(small, 1)] if small == large else [(small, 1 - has_many), (large, has_many)]

    def _add_splits(self, partial: View, epilogue: Epilogue, is_on: Dim) -> None:
        """Sum in a fixed order, which atomics would not, and finish."""
        parts, extras = [partial.item(i) for i in range(int(partial.shape[0]))], epilogue.operands
        first, *others = (input_term(len(extras) + i, partial.dtype) for i in range(len(parts)))
        inputs = {
            x.value: input_term(x.value - 1, x.dtype) if x.value else sum(others, first).cast(x.dtype)
            for x in leaves_of(epilogue.term)
        }
        term = epilogue.term.substitute(inputs)
        self._emit_nest(term, (), [*extras, *parts], epilogue.target, "sum of splits", is_on)

    def _has_attention_kernel(self, node: Node) -> bool:
        q, _, values = node.inputs[:3]
        return bool(self.tensor_core_type(q.dtype)) and attention.fits(q.shape[-1], values.shape[-1])

    def _emit_attention(self, op: Attention, node: Node) -> None:
        batch, (length, width) = node.output.shape[:-2], node.output.shape[-2:]
        dtype = self.tensor_core_type(node.output.dtype)
        assert dtype

        def operand(view: View) -> View:
            is_ready = view.is_memory and view.dtype == dtype and widest_access(view, -1) >= 4
            view = view if is_ready else self.padded_copy(view, dtype, view.shape[-1])
            return view.broadcast((*batch, *view.shape[-2:]))

        q, keys, values = (operand(self.view(value)) for value in node.inputs[:3])
        masks = [self.view(value).broadcast((*batch, length, keys.shape[-2])) for value in node.inputs[3:]]
        target = self.destination(node.output)
        attention.emit_attention(k := Kernel(self.device), op, q, keys, values, masks, target)
        flops = 2 * product(batch) * length * keys.shape[-2] * (keys.shape[-1] + width)
        self._add(k, "attention", op.name, flops, [q, keys, values, target, *masks])

    def _add(
        self, k: Kernel, stem: str, label: str, flops: Dim, views: Sequence[View], is_on: Dim = 1
    ) -> None:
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


def _keeping_splits(tiling: Tiling, target: View, is_on: Dim) -> Epilogue:
    type = TensorType(summed_as(tiling.dtype), (tiling.splits, *target.shape))
    return Epilogue(
        input_term(0, type.dtype), (), View.dense(Storage("temporary", type.nbytes * is_on), type)
    )


def _with_bodies(graph: Graph) -> list[Graph]:
    return [
        graph,
        *(x for node in graph.nodes for body in node.op.bodies for x in _with_bodies(body)),
    ]
