"""What a network says about itself: its outputs' shapes, its placement, its memory and its structure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from nnjit.compiler.formats.model import ModelNode, TensorInfo
from nnjit.compiler.graph import NeedsInputs, Shape
from nnjit.compiler.placement import Placement
from nnjit.errors import InputError, ModelError
from nnjit.plan.memory import HOST, address_of
from nnjit.plan.plan import Call, Plan
from nnjit.runtime.boundary.feeding import default_request
from nnjit.runtime.running.engine import Engine
from nnjit.runtime.variants import building
from nnjit.runtime.variants.examples import guessed_examples
from nnjit.runtime.variants.request import Pattern, nest
from nnjit.runtime.variants.variants import Variants
from nnjit.runtime.watching.debugging import in_dependency_order
from nnjit.runtime.watching.timeline import Message, message


@dataclass(frozen=True)
class GraphView:
    """A model's main graph, as its file has it."""

    nodes: tuple[ModelNode, ...]
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]


@dataclass(frozen=True)
class MemoryUse:
    weight_bytes: int
    """Constants, packed weights and machine code."""
    arena_bytes: int
    """What all of the network's arenas hold now."""


def main_plan(variants: Variants) -> Plan | None:
    """The first plan for the model's own outputs."""
    outputs = default_request(variants.description).outputs
    plain = (v.plan for v in variants.linked if v.request.outputs == outputs and v.request.debugged is None)
    return next(plain, None)


def declared_outputs(variants: Variants) -> tuple[TensorInfo, ...]:
    """Where no input is open, the plan knows better than the file."""
    outputs = variants.description.outputs
    if not variants.linked or any(None in pattern for pattern in variants.linked[0].build.family.patterns):
        return outputs
    build = variants.linked[0].build
    types = nest(build.structure, [build.plan.tensors[index].type for index in build.plan.outputs])
    return tuple(
        info
        if type is None or isinstance(type, list)
        else replace(info, shape=_pattern(type.shape), dtype=type.dtype)
        for info, type in zip(outputs, types, strict=True)
    )


def planned_shapes(
    variants: Variants, inputs: Mapping[str, Pattern | None]
) -> dict[str, Pattern | None] | None:
    """The outputs' shapes, if a linked plan serves all inputs of these shapes. Costs no import."""
    known = [shape for shape in inputs.values() if shape is not None and None not in shape]
    if len(known) < len(inputs):
        return None
    request = default_request(variants.description)
    shapes: list[Any] = [*known, *(content.shape for content in variants.description.variables.values())]
    for variant in variants.linked:
        plan = variant.plan
        is_plain = (
            variant.request == request and variant.is_flat and len(plan.stages) == 1 and not plan.pinned
        )
        if is_plain and (sizes := variant.build.admitted_sizes(shapes)) is not None:
            outputs = zip(request.outputs, plan.outputs, strict=False)
            return {name: plan.tensors[index].type.resolve(sizes) for name, index in outputs}
    return None


def output_shapes(variants: Variants, inputs: Sequence[TensorInfo]) -> dict[str, Pattern | None]:
    """What follows from the shapes of `inputs` alone. Imports the model, and compiles nothing."""
    description = variants.description._replace(inputs=tuple(inputs))
    request = default_request(description)
    shapes = {info.name: info.shape and (None,) * len(info.shape) for info in description.outputs}
    if (examples := guessed_examples(description, blind=True)) is None:
        return shapes
    try:
        traced = building.import_graph(variants.source.model(), request, examples)
    except NeedsInputs:
        return shapes
    except ModelError as error:
        raise InputError(
            f"the model cannot take the shapes {[list(e.shape) for e in examples]}: {error}"
        ) from error
    finally:
        variants.source.forget_model()
    for name, item in zip(request.outputs, nest(traced.structure, traced.graph.outputs), strict=True):
        shapes[name] = None if item is None or isinstance(item, list) else _pattern(item.shape)
    return shapes


def placement(variants: Variants) -> tuple[Placement, ...]:
    """A node that was folded away counts as part of a node that reads its result."""
    nodes, plan = variants.description.nodes, main_plan(variants)
    entries = plan.placement if plan else variants.foresee_placement()
    if entries is None:
        return tuple(Placement(n.name, n.op, None, "the build waits for the first run") for n in nodes)
    placed = {entry.node: entry for entry in entries}
    read_on: dict[str, str | None] = {}
    for node in reversed(in_dependency_order(nodes)):
        if node.name not in placed:
            readers = (read_on[name] for name in node.outputs if name in read_on)
            placed[node.name] = Placement(
                node.name, node.op, next(readers, variants.targets.backends[0].name)
            )
        read_on.update(dict.fromkeys(node.inputs, placed[node.name].backend))
    return tuple(replace(placed[node.name], op=node.op) for node in nodes)


def memory_use(engine: Engine) -> dict[str, MemoryUse]:
    targets = engine.variants.targets
    homes = targets.homes
    distinct: set[tuple[str, int, int]] = set()
    for plan in [variant.plan for variant in engine.variants.linked]:
        arrays = [(plan.tensors[index].memory, array) for index, array in plan.constants.items()]
        arrays += [(homes[call.backend], blob) for call in _calls(plan) for blob in call.program.blobs]
        distinct |= {(memory, address_of(array), array.nbytes) for memory, array in arrays}
    weights: Counter[str] = Counter()
    arenas: Counter[str] = Counter()
    for memory, _, nbytes in distinct:
        weights[memory] += nbytes
    for workspace in engine.workspaces():
        arenas.update({memory: arena.nbytes for memory, arena in workspace.arenas.copy().items()})
    return {name: MemoryUse(weights[name], arenas[name]) for name in dict.fromkeys([HOST, *targets.memories])}


def structure(engine: Engine) -> Message:
    variants = engine.variants
    nodes, plan = variants.description.nodes, main_plan(variants)
    return message(
        "structure",
        engine.guid,
        id=engine.number,
        backends=[backend.name for backend in variants.targets.backends],
        nodes=[
            {"name": n.name, "op": n.op, "inputs": [*n.inputs], "outputs": [*n.outputs], "backend": p.backend}
            for n, p in zip(nodes, placement(variants), strict=True)
        ],
        edges=[asdict(edge) for edge in plan.edges] if plan else [],
    )


def _calls(plan: Plan) -> Iterable[Call]:
    return (task for stage in plan.stages for task in stage.tasks if isinstance(task, Call))


def _pattern(shape: Shape) -> Pattern:
    return tuple(size if isinstance(size, int) else None for size in shape)
