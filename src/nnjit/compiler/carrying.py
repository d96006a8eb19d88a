"""Outputs that the next run gets as inputs. If a run changes only a part, both share their memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnjit.compiler.formats.tracing import Trace
from nnjit.compiler.graph import Assumptions, Dim, Graph, Node, Value, dims, originating_from
from nnjit.compiler.ops.appending import AppendRows
from nnjit.compiler.ops.caches import UpdateSlice, WriteCache
from nnjit.compiler.ops.elementwise import Map, cast
from nnjit.compiler.ops.movement import Concat, Pad, Reshape
from nnjit.compiler.ops.scatter import Scatter
from nnjit.compiler.placement import Choice
from nnjit.compiler.program import Program, Word
from nnjit.compiler.views import Storage, View
from nnjit.runtime.backends import Backend
from nnjit.types import Request, flat_names


class _Pair(NamedTuple):
    """The flat positions of a carried input, and of its output."""

    input: int
    output: int


def simplify_updates(traced: Trace, request: Request, backend: Backend) -> None:
    """Turn the updates of carried caches into writes that `backend` can do in place."""
    graph = traced.graph
    if not _updates_in_place(backend, request):
        return
    for pair in _pairs(traced, request):
        if graph.inputs[pair.input].dtype == np.float16:
            _update_narrow_cache(graph, graph.inputs[pair.input], graph.outputs[pair.output])
        result = graph.outputs[pair.output]
        if (
            (node := result.producer)
            and isinstance(node.op, UpdateSlice | WriteCache)
            and node.inputs[0] is graph.inputs[pair.input]
        ):
            with originating_from(*node.origins):
                if isinstance(node.op, WriteCache) and backend._kind == "gpu":
                    graph.rewire(result, _append_rows(node.op, *node.inputs))
                else:
                    graph.rewire(result, node.op.in_place(*node.inputs))


def share_memory(
    traced: Trace,
    request: Request,
    choices: Mapping[Node, Choice],
    program: Program,
    inputs: list[View],
    outputs: list[View],
) -> list[dict[str, Any]]:
    """Give the pairs that can stay in place one view of the same memory, and return each pair's manifest.

    A tensor that grows along an axis lies in an array with a larger *capacity* there.
    """
    graph, pairs, manifests = traced.graph, _pairs(traced, request), []
    capacities: dict[tuple[Dim, Dim], Dim] = {}
    fed = [index for index in range(len(graph.inputs)) if index not in {pair.input for pair in pairs}]
    for pair in pairs:
        old, new = graph.inputs[pair.input], graph.outputs[pair.output]
        changed = [
            axis for axis, sizes in enumerate(zip(old.shape, new.shape, strict=False)) if sizes[0] != sizes[1]
        ]
        compiler, *others = {
            choices[node].compiler for node in (*old.uses, *new.uses, new.producer) if node
        } or {None}
        is_shared = (
            not program.is_late(outputs[pair.output].storage)
            and graph.outputs.count(new) == 1
            and old not in graph.outputs
            and _updates_a_part(graph, old, new)
            and not others
            and compiler is not None
            and _updates_in_place(compiler.backend, request)
        )
        capacity = None
        if compiler and is_shared:
            whole = [*old.shape]
            for axis in changed:  # Tensors that grow alike share the symbol, and so their kernels.
                if (key := (old.shape[axis], new.shape[axis])) not in capacities:
                    capacities[key] = _new_capacity(program, new.shape[axis])
                capacity = whole[axis] = capacities[key]
            type = old.type.with_shape(whole)
            memory = View.dense(Storage("output", type.nbytes, memory=compiler.memories[0].name), type)
            inputs[pair.input], outputs[pair.output] = (
                memory.slice([0] * old.rank, [1] * old.rank, x.shape) for x in (old, new)
            )
        manifests.append(
            pair._asdict()
            | {
                "axis": next(iter(changed), None),
                "is_shared": is_shared,
                "capacity": None if capacity is None else Word(capacity),
                "start": [_start(graph, fed, size, axis in changed) for axis, size in enumerate(old.shape)],
            }
        )
    return manifests


def _append_rows(op: WriteCache, past: Value, new: Value, starts: Value) -> Value:
    """The kernel rounds the new rows itself."""
    wide = new.producer.inputs[0] if new.producer else new
    is_rounded = wide.dtype == np.float32 != new.dtype and new.op == cast(wide, new.dtype).op
    return AppendRows.of(past, wide if is_rounded else new, starts, length=op.length)


def _update_narrow_cache(graph: Graph, old: Value, new: Value) -> None:
    """Round only what is added to a cache, where the graph would widen all of it and then round it again."""
    node = new.producer.inputs[0].producer if new.producer and isinstance(new.op, Map) else None
    if not node or not isinstance(node.op, Concat | UpdateSlice | WriteCache):
        return
    wide, widening = node.output, node.inputs[0].producer
    if (
        widening
        and widening.inputs == (old,)
        and widening.op == cast(old, wide.dtype).op
        and new.op == cast(wide, old.dtype).op
    ):
        with originating_from(*node.origins):
            others = (cast(x, old.dtype) if x.dtype == wide.dtype else x for x in node.inputs[1:])
            (stored,) = node.op.apply(old, *others)
            graph.rewire(new, stored)
            graph.rewire(wide, cast(stored, wide.dtype))


def _pairs(traced: Trace, request: Request) -> list[_Pair]:
    inputs = [*flat_names(request.inputs, request.structure)]
    outputs = [*flat_names(request.outputs, traced.structure)]
    return [_Pair(inputs.index(given), outputs.index(result)) for result, given in request.carried]


def _updates_a_part(graph: Graph, old: Value, new: Value) -> bool:
    """Whether `new` can be computed in the memory of `old`, without any reader of that seeing a change."""
    if new.producer and isinstance(new.op, Concat):
        return new.producer.inputs[0] is old
    if new.producer and isinstance(new.op, AppendRows):
        return new.producer.inputs[0] is old and len(old.uses) == 1
    kinds, value = [], new
    while value is not old:
        node = value.producer
        if not node or not isinstance(node.op, Scatter | Reshape | Pad) or len(node.inputs[0].uses) != 1:
            return False
        if graph.is_output(node.inputs[0]) or (isinstance(node.op, Pad) and not _only_appends(node.op)):
            return False
        kinds.append(type(node.op))
        value = node.inputs[0]
    is_dense = Pad not in kinds and new.shape == old.shape
    return kinds == [Scatter, Pad] or (is_dense and kinds.count(Scatter) == 1)


def _only_appends(op: Pad) -> bool:
    return all(before == 0 for before, _ in op.pads) and sum(after != 0 for _, after in op.pads) == 1


def _updates_in_place(backend: Backend, request: Request) -> bool:
    """Other backends take dense tensors."""
    return backend._kind == "cpu" or (backend._kind == "gpu" and request.hides_carried)


def _new_capacity(program: Program, length: Dim) -> Dim:
    name = program.fresh_name("capacity")
    Assumptions.current().examples[name] = dims.example(length)
    return program.declare_early(name)


def _start(graph: Graph, fed: Sequence[int], size: Dim, grows: bool) -> int | list[int] | None:
    """Return an axis's size before the first run, or the input and axis that have it, if anything tells."""
    if isinstance(size, int) or grows:
        return size if isinstance(size, int) else 0
    same = ([i, axis] for i in fed for axis, other in enumerate(graph.inputs[i].shape) if other == size)
    return next(same, None)
