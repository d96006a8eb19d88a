"""From a parsed model to a program in an image: import, optimise, place, lower and assemble."""

from __future__ import annotations

import time
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from nnjit import deadline, progress
from nnjit.compiler import carrying, examples, placement
from nnjit.compiler.assembly import Assembler, add_support
from nnjit.compiler.backends import Replan, compiler_for
from nnjit.compiler.bounding import defer_count
from nnjit.compiler.formats.model import Model
from nnjit.compiler.formats.tracing import INPUT_SYMBOL, Example, Trace, input_symbol
from nnjit.compiler.graph import (
    Array,
    Assumptions,
    Graph,
    NeedsInputs,
    Node,
    Shape,
    TensorType,
    dims,
    example_contents,
)
from nnjit.compiler.llvm.library import Library
from nnjit.compiler.ops.custom import Custom
from nnjit.compiler.ops.maps import MakeMaps
from nnjit.compiler.ops.sequences import Unpack
from nnjit.compiler.planner import COPIED, Planner
from nnjit.compiler.program import Program, Step
from nnjit.compiler.views import Storage, View
from nnjit.errors import Error, InputError, ModelError, UnsupportedError
from nnjit.host import TARGETS, convention_of
from nnjit.lazy import importing
from nnjit.runtime.backends import Targets
from nnjit.runtime.cache import Cache, key_of
from nnjit.runtime.image import ImageWriter
from nnjit.runtime.memory import HOST
from nnjit.types import IN_FLOAT32, Description, Pattern, Request, Structure, TensorInfo, flat_names, nest

if TYPE_CHECKING:
    from nnjit.runtime.trials import CopyTime, Proposals, StepTime

_TRIAL_SECONDS = 5.0
"""Made-up inputs may keep a loop from ending."""
_HEAVY = 250_000
"""A node that reads and writes this many elements takes about a millisecond in NumPy."""


class Compilation:
    """All that the runtime asks of the compiler about one model. `release` pages the model's files out."""

    def __init__(
        self, model: Model, description: Description, targets: Targets, release: Callable[[], None]
    ) -> None:
        self._model, self._description, self._targets, self._release = model, description, targets, release

    def compile(
        self,
        request: Request,
        arrays: Sequence[Any] | None,
        known: Container[str],
        observed: Mapping[str, int],
        writer: ImageWriter,
        functions: list[Any],
        cache: Cache,
    ) -> dict[str, Any] | None:
        """Return the manifest of a program for these inputs, or for likely ones. It adds to `functions`.

        There is none if it needs real inputs, or if its signature is `known` already. `observed` are the
        sizes that data gave to a program whose guards then failed.
        """
        if (given := self._examples(request, arrays)) is None:
            return None
        given = examples.with_states(self._description, request, given)
        # Made-up contents lead to fewer special cases than real ones, and need no run in NumPy.
        attempts = [] if observed and arrays is not None else [[replace(x, content=None) for x in given]]
        with Library(cache) as library:
            support = add_support(library, TARGETS[self._targets.target], self._targets.system)
            for tried in attempts + [given] * (arrays is not None):
                is_last = arrays is None or tried is given
                try:
                    traced = examples.import_graph(self._model, request, tried, Assumptions(observed))
                    if (signature := _signature(traced)) in known:
                        continue
                    with traced.assumptions.active():
                        carrying.simplify_updates(traced, request, self._targets.backends[0])
                        in_float = self._optimize(traced.graph, keeps_nodes=request.debugged is not None)
                        writer.after_blob = self._release
                        manifest = compile_graph(
                            traced, given, request, self._targets, library, support, writer, functions
                        )
                except NeedsInputs:
                    continue
                except (ModelError, InputError, UnsupportedError):
                    if is_last:
                        raise
                    continue
                report = manifest["report"] | {
                    "guards": _describe_guards(traced, request),
                    "in_float": in_float,
                }
                return manifest | {"signature": signature, "report": writer.add_document(report)}
        return None

    def evaluate(self, request: Request, arrays: Sequence[Any]) -> tuple[list[Array], Structure]:
        """Return the results in NumPy, by an import that takes every decision for these very inputs."""
        given = [
            replace(x, dynamic_axes=frozenset()) for x in examples.real(self._description, request, arrays)
        ]
        traced = examples.import_graph(self._model, request, given, Assumptions(is_eager=True))
        with traced.assumptions.active():
            results = example_contents(traced.graph.outputs)
            return [np.array(result, order="C") for result in results], traced.structure

    def output_shapes(self, inputs: Sequence[TensorInfo]) -> dict[str, Pattern | None]:
        """Return what follows for the outputs from the shapes of `inputs` alone."""
        description = self._description.with_inputs(inputs)
        request = Request.default(description)
        shapes = {info.name: info.shape and (None,) * len(info.shape) for info in description.outputs}
        if (given := examples.guessed(description, blind=True)) is None:
            return shapes
        try:
            traced = examples.import_graph(self._model, request, given)
        except NeedsInputs:
            return shapes
        except ModelError as error:
            raise InputError(
                f"the model cannot take the shapes {[list(e.shape) for e in given]}: {error}"
            ) from error
        for name, item in zip(request.outputs, nest(traced.structure, traced.graph.outputs), strict=True):
            shapes[name] = None if item is None or isinstance(item, list) else _pattern(item.shape)
        return shapes

    def foresee_placement(self) -> list[tuple[str, str, str]] | None:
        """Return where inputs of ones would take the nodes, if they are valid inputs."""
        if (filled := self._ones()) is None:
            return None
        try:
            traced = self._optimized(filled)
        except (Error, NeedsInputs, TimeoutError):
            return None
        with traced.assumptions.active():
            compilers = [*map(compiler_for, self._targets.backends)]
            return placement.summarize(placement.place(traced.graph, compilers, self._targets.hints))

    def made_up_inputs(self) -> dict[str, Any] | None:
        """Return inputs of ones with likely shapes, unless not even their ranks are known."""
        if (filled := self._ones()) is None:
            return None
        return {info.name: x.content for info, x in zip(self._description.inputs, filled, strict=False)}

    def propose_placements(
        self, steps: Mapping[str, Sequence[StepTime]], copies: Mapping[str, CopyTime]
    ) -> Proposals:
        """Return the plans that times on `made_up_inputs` suggest."""
        with importing:
            from nnjit.compiler import cheapest

        traced = self._optimized(self._ones() or ())
        with traced.assumptions.active():
            return cheapest.propose(traced.graph, self._targets, steps, copies)

    def optimized_for(self, request: Request, arrays: Sequence[Any]) -> Trace:
        """Return the graph that serves these inputs, before it is placed."""
        return self._optimized(examples.real(self._description, request, arrays))

    def _ones(self) -> list[Example] | None:
        if (given := examples.guessed(self._description)) is None:
            return None
        contents = (np.full(x.shape, "1" if x.dtype.hasobject else 1, x.dtype) for x in given)
        return [
            Example(x.dtype, x.shape, x.dynamic_axes, content=y) for x, y in zip(given, contents, strict=True)
        ]

    def _optimized(self, filled: Sequence[Example]) -> Trace:
        with deadline.imposed(time.monotonic() + _TRIAL_SECONDS):
            traced = examples.import_graph(self._model, Request.default(self._description), filled)
        with traced.assumptions.active():
            self._optimize(traced.graph)
        return traced

    def _examples(self, request: Request, arrays: Sequence[Any] | None) -> list[Example] | None:
        if arrays is None:
            return examples.guessed(self._description)
        return examples.real(self._description, request, arrays)

    def _optimize(self, graph: Graph, *, keeps_nodes: bool = False) -> dict[str, str]:
        """Optimise, and return why each matmul of quantised tensors that computes in float does so."""
        if all(backend.name == "reference" for backend in self._targets.backends):
            return {}
        with importing:
            from nnjit.compiler.optimize import choose_block_operators, float_leftovers, optimize

        progress.report("optimising")
        targets = self._targets
        built_in = {
            backend.name for backend in targets.backends if backend._kind in ("cpu", "gpu", "reference")
        }
        has_kernels = {targets.backends[0].name, *targets.hints.values()} <= {*built_in, IN_FLOAT32}
        choose_block_operators(graph, targets.precision, has_kernels=has_kernels)
        if keeps_nodes:
            return {}
        optimize(graph)
        return dict(float_leftovers(graph))


def compile_graph(
    traced: Trace,
    given: Sequence[Example],
    request: Request,
    targets: Targets,
    library: Library,
    support: Mapping[str, str],
    writer: ImageWriter,
    functions: list[Any],
) -> dict[str, Any]:
    """Return the manifest of a graph's program. Call it under the graph's assumptions."""
    graph, compilers = traced.graph, [*map(compiler_for, targets.backends)]
    lists = _take_lists(graph, flat_names(request.outputs, traced.structure))
    shapes = [
        tuple(
            dims.symbol(input_symbol(i, axis)) if axis in e.dynamic_axes else n
            for axis, n in enumerate(e.shape)
        )
        for i, e in enumerate(given)
    ]
    on_host: list[Node] = []
    if graph.checks and targets.backends[0]._kind == "gpu":
        choices = placement.place(graph, compilers, targets.hints)
        on_host = defer_count(graph, {node for node, x in choices.items() if x.compiler is compilers[0]})
    while True:
        choices = placement.place(graph, compilers, targets.hints)
        choices |= dict.fromkeys(on_host, choices[graph.checks[-1]]) if on_host else {}
        early = dims.symbols_in(size for shape in shapes for size in shape)
        program = Program(
            TARGETS[targets.target], [*targets.memories], library, writer, early, targets.system
        )
        inputs, outputs = _ports(traced, request, program)
        carried = carrying.share_memory(traced, request, choices, program, inputs, outputs)
        with suppress(Replan):
            (planner := Planner(program, targets, choices)).lower_model(graph, inputs, outputs)
            break
    functions += program.functions
    fed = [
        program.operand(view)._replace(type=view.type.with_shape(n))
        for view, n in zip(inputs, shapes, strict=True)
    ]
    ends = {"inputs": fed, "outputs": [*map(program.operand, outputs)], "carried": carried}
    transfers = [
        ("copy", COPIED) if program.is_late(view.storage) else planner.transfers.get(view, ("direct", ""))
        for view in (*inputs, *outputs)
    ]
    assembler = Assembler(program, targets.memories)
    manifest: dict[str, Any] = assembler.encode(ends) | assembler.finish(traced.assumptions.guards, support)
    steps = [
        {"label": x.label, "backend": x.backend, "nodes": x.origins, "gathers": x.gathers}
        for x in assembler.steps
    ]
    report = {
        "steps": steps,
        "placement": placement.summarize(choices),
        "edges": planner.edges,
        "transfers": transfers,
        "checks": assembler.checks,
        "example_shapes": [[*map(dims.example, shape)] for shape in shapes],
    }
    used = {step.backend for step in assembler.steps}
    needed = [x for x in targets.backends if x.name in used or x._kind == "gpu"] or targets.backends[:1]
    return manifest | {
        "convention": convention_of(targets.system, program.target.architecture),
        "backends": {backend.name: backend._hardware for backend in needed},
        "precision": targets.precision,
        "request": request,
        "structure": traced.structure,
        "patterns": [*map(_pattern, shapes)],
        "output_patterns": [_pattern(value.shape) for value in graph.outputs],
        "lists": lists,
        "reads_data": bool(graph.checks),
        **_describe_fallbacks(choices, assembler.steps),
        "report": report,
    }


def _take_lists(graph: Graph, names: Iterable[str]) -> dict[str, list[Any] | None]:
    """Return the outputs that the caller gets as lists, with the keys of those that are lists of maps.

    The graph then gives only those maps' values. No run has to stop for a step in Python to make them.
    """
    lists: dict[str, list[Any] | None] = {}
    for index, (name, value) in enumerate(zip(names, graph.outputs, strict=False)):
        if isinstance(value.op, Unpack):
            lists[name] = None
        elif value.producer and isinstance(value.op, MakeMaps):
            keys, values = value.producer.inputs
            lists[name] = keys.array.tolist()
            graph.set_output(index, values)
    return lists


def _ports(traced: Trace, request: Request, program: Program) -> tuple[list[View], list[View]]:
    """Return the views of the inputs and the outputs.

    One of a late size stays in a buffer until the run ends.
    """

    def view(space: Any, type: TensorType, memory: str) -> View:
        is_late = not dims.symbols_in(type.shape) <= program.early
        space, memory = ("temporary", HOST) if is_late else (space, memory)
        return View.dense(Storage(space, type.nbytes, memory=memory, grows=is_late), type)

    graph, resident, wanted = traced.graph, dict(request.resident_inputs), dict(request.resident_outputs)
    names = dict(enumerate(flat_names(request.outputs, traced.structure)))
    return (
        [view("input", value.type, resident.get(i, HOST)) for i, value in enumerate(graph.inputs)],
        [
            view("output", value.type, wanted.get(names.get(i, ""), HOST))
            for i, value in enumerate(graph.outputs)
        ],
    )


def _signature(traced: Trace) -> str:
    """Return what is equal for two builds of a request exactly if they serve the same inputs."""
    inputs = [str(value.type) for value in traced.graph.inputs]
    return key_of(
        inputs, [*map(repr, traced.assumptions.guards)], [node.learns for node in traced.graph.checks]
    )


def _describe_guards(traced: Trace, request: Request) -> dict[str, str]:
    names = [*flat_names(request.inputs, request.structure)]
    return {
        INPUT_SYMBOL.sub(lambda match: f"{names[int(match[1])]}.shape[{match[2]}]", str(guard)): node
        for guard, node in traced.assumptions.guards.items()
    }


def _pattern(shape: Shape) -> Pattern:
    return tuple(size if isinstance(size, int) else None for size in shape)


def _describe_fallbacks(choices: Mapping[Node, placement.Choice], steps: Sequence[Step]) -> dict[str, Any]:
    """Return a warning about large nodes that fell back to NumPy, and the others' steps, for runs to time."""
    fallen = {
        node: f"{node.name!r} ({choice.reason})"
        for node, choice in choices.items()
        if choice.compiler and choice.compiler.name == "reference" and choice.refusals
        if not isinstance(node.op, Custom)
    }
    large = [text for node, text in fallen.items() if not node.learns and _elements(node) >= _HEAVY]
    others = f" and {len(large) - 1} more" if len(large) > 1 else ""
    by_origins = {node.origins: text for node, text in fallen.items() if text not in large}
    return {
        "warnings": [f"the slow 'reference' backend runs the large node {large[0]}{others}"] if large else [],
        "fallbacks": [
            (number, by_origins[step.origins])
            for number, step in enumerate(steps)
            if step.backend == "reference" and step.origins in by_origins
        ],
    }


def _elements(node: Node) -> int:
    return sum(dims.example(value.size) for value in (*node.inputs, *node.outputs))
