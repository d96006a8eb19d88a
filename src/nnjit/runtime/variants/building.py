"""The one way from a model to a plan."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnjit import deadline
from nnjit.compiler.formats.model import Emitted, Item, Model
from nnjit.compiler.formats.tracing import Example, Trace, input_symbol, trace
from nnjit.compiler.graph import Array, Assumptions, Graph, Guard, NeedsInputs, example_contents
from nnjit.compiler.placement import Placement, place, summarize
from nnjit.errors import Error, InputError, ModelError
from nnjit.plan import progress
from nnjit.plan.backend import Targets
from nnjit.plan.plan import Plan
from nnjit.runtime.loading.source import Description
from nnjit.runtime.variants.examples import family_of, guessed_examples
from nnjit.runtime.variants.request import Family, Request, Structure, fits, flat_names, nest

_TRIAL_SECONDS = 5.0
"""Made-up inputs may keep a loop from ending."""


class Build(NamedTuple):
    family: Family
    plan: Plan
    structure: Structure
    """Of the requested outputs. The variables follow them."""

    def admitted_sizes(self, shapes: Sequence[Sequence[int]]) -> dict[str, int] | None:
        """The inputs' symbols, if these shapes belong to the family and the guards hold for them."""
        if not all(map(fits, shapes, self.family.patterns)):
            return None
        sizes = {
            input_symbol(index, axis): shapes[index][axis]
            for index, pattern in enumerate(self.family.patterns)
            for axis, size in enumerate(pattern)
            if size is None
        }
        return sizes if all(guard.holds(sizes) for guard in self.plan.guards) else None

    def has_pinned_content(self, arrays: Sequence[Any]) -> bool:
        return all(_is_same(np.asarray(arrays[i]), content) for i, content in self.plan.pinned.items())


def build(model: Model, request: Request, examples: Sequence[Example], targets: Targets) -> Build:
    from nnjit.plan.planner import make_plan

    traced = import_graph(model, request, examples)
    graph = traced.graph
    with traced.assumptions.active():
        if request.debugged is None:
            _optimize(graph, targets)
        residents = {graph.inputs[index]: memory for index, memory in request.resident_inputs}
        wanted = dict(request.resident_outputs)
        for name, value in zip(flat_names(request.outputs, traced.structure), graph.outputs, strict=False):
            if name in wanted and value.producer and not value.is_constant:
                residents[value] = wanted[name]
        plan = make_plan(graph, targets, residents)
    return Build(family_of(request, examples), plan, traced.structure)


def foresee_placement(
    model: Model, description: Description, request: Request, targets: Targets
) -> tuple[Placement, ...] | None:
    """For a build that waits for real inputs: where inputs of ones would take the nodes. Compiles nothing."""
    examples = guessed_examples(description)
    if examples is None:
        return None
    filled = [
        Example(
            e.dtype, e.shape, e.open_axes, content=np.full(e.shape, "1" if e.dtype.hasobject else 1, e.dtype)
        )
        for e in examples
    ]
    try:
        with deadline.imposed(time.monotonic() + _TRIAL_SECONDS):
            traced = import_graph(model, request, filled)
        with traced.assumptions.active():
            _optimize(traced.graph, targets)
    except (Error, NeedsInputs, TimeoutError):
        return None  # Ones need not be valid inputs.
    with traced.assumptions.active():
        return summarize(place(traced.graph.nodes, targets.backends, targets.hints, {}))


def import_graph(model: Model, request: Request, examples: Sequence[Example]) -> Trace:
    def emit(inputs: Mapping[str, Item]) -> Emitted:
        try:
            emitted = model.emit(inputs)
        except (ModelError, InputError) as error:
            is_made_up = all(example.content is None for example in examples)
            if is_made_up and not all(map(_is_certain, Assumptions.current().guards)):
                raise NeedsInputs from error  # Other sizes may do.
            raise
        if not request.debugged:
            return emitted
        found = {name: emitted.tensors[name] for name in request.outputs if name in emitted.tensors}
        return Emitted(dict.fromkeys(request.outputs[-request.debugged :]) | found, emitted.variables)

    progress.report("importing")
    return trace(
        emit, dict(zip(request.inputs, nest(request.structure, examples), strict=True)), request.outputs
    )


def evaluate(model: Model, request: Request, examples: Sequence[Example]) -> tuple[list[Array], Structure]:
    """The results for the examples themselves, which agree with every decision that the import took."""
    traced = import_graph(model, request, examples)
    with traced.assumptions.active():
        results = example_contents(traced.graph.outputs)
        return [np.array(result, order="C") for result in results], traced.structure


def _optimize(graph: Graph, targets: Targets) -> None:
    if any(backend.name != "reference" for backend in targets.backends):
        from nnjit.compiler.optimize import optimize

        progress.report("optimising")
        optimize(graph)


def _is_same(a: Array, b: Array) -> bool:
    """Floats compare by their bits, so that NaN equals itself."""
    return bool(a.tolist() == b.tolist()) if b.dtype.hasobject else a.tobytes() == b.tobytes()


def _is_certain(guard: Guard) -> bool:
    """Whether it holds for all sizes from 1 up."""
    terms = guard.difference.terms
    rises = all(
        factor > 0 and all(a.kind == "symbol" for a in atoms) for atoms, factor in terms.items() if atoms
    )
    return rises and guard.relation == ">=" and sum(terms.values()) >= 0
