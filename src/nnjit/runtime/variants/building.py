"""The one way from a model to a plan, and the example inputs that steer it."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnjit import deadline
from nnjit.errors import Error, InputError, ModelError
from nnjit.formats.model import Emitted, Item, Model, TensorInfo
from nnjit.formats.tracing import Example, Trace, trace
from nnjit.graph import Array, Assumptions, Graph, Guard, NeedsInputs
from nnjit.graph.op import example_contents
from nnjit.plan import progress
from nnjit.plan.backend import Targets
from nnjit.plan.placement import Placement, place, summarize
from nnjit.plan.plan import Plan
from nnjit.runtime.loading.source import Description
from nnjit.runtime.variants.request import Family, Pattern, Request, Structure, fits, flat_names, nest

_GUESSED_SIZE = 96
_TRIAL_SECONDS = 5.0
"""Made-up inputs may keep a loop from ending."""


class Build(NamedTuple):
    family: Family
    plan: Plan
    structure: Structure
    """Of the requested outputs. The variables follow them."""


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
    filled = [Example(e.dtype, e.shape, e.open_axes, content=np.ones(e.shape, e.dtype)) for e in examples]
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
        return [
            np.array(result, order="C") for result in example_contents(traced.graph.outputs)
        ], traced.structure


def family_of(request: Request, examples: Sequence[Example]) -> Family:
    patterns = [tuple(None if i in e.open_axes else n for i, n in enumerate(e.shape)) for e in examples]
    return Family(request, tuple(patterns))


def real_examples(description: Description, request: Request, arrays: Sequence[Any]) -> list[Example]:
    """An axis that the model declares fixed stays fixed, at the size that it now has."""
    declared = {info.name: info.shape for info in (*description.inputs, *description.overridable)}
    examples = []
    for name, array in zip(flat_names(request.inputs, request.structure), arrays, strict=True):
        pattern = declared.get(name, ())
        pattern = (None,) * len(array.shape) if pattern is None else pattern
        axes = [i for i, size in enumerate(pattern) if size is None and len(pattern) == len(array.shape)]
        examples.append(Example(array.dtype, array.shape, frozenset(axes), content=array))
    return examples


def guessed_examples(description: Description, *, blind: bool = False) -> list[Example] | None:
    """Likely inputs, with no content; `None` if not even their ranks are known.

    With `blind`, every open size counts as made up, so that no result's shape comes to rest on one.
    """
    if any(info.shape is None or info.kind != "tensor" for info in description.inputs):
        return None
    labelled: dict[str, int] = {}
    examples = [_guess(info, labelled, blind) for info in description.inputs]
    return examples + [Example(content.dtype, content.shape) for content in description.variables.values()]


def _optimize(graph: Graph, targets: Targets) -> None:
    if any(backend.name != "reference" for backend in targets.backends):
        from nnjit.optimize import optimize

        progress.report("optimising")
        optimize(graph)


def _is_certain(guard: Guard) -> bool:
    """Whether it holds for all sizes from 1 up."""
    terms = guard.difference.terms
    rises = all(
        factor > 0 and all(a.kind == "symbol" for a in atoms) for atoms, factor in terms.items() if atoms
    )
    return rises and guard.relation == ">=" and sum(terms.values()) >= 0


def _guess(info: TensorInfo, labelled: dict[str, int], blind: bool) -> Example:
    pattern: Pattern = info.shape or ()
    stored = info.default_shape if info.default_shape and fits(info.default_shape, pattern) else None
    labels = dict(enumerate(info.dim_names))
    shape, guessed = [], set()
    for axis, size in enumerate(pattern):
        if size is None:
            likely = None if blind else stored[axis] if stored else 1 if axis == 0 else None
            size = likely or _GUESSED_SIZE
            if (label := labels.get(axis)) and label.isidentifier():
                size = labelled.setdefault(label, size)
            if size != likely:
                guessed.add(axis)
        shape.append(size)
    open_axes = frozenset(axis for axis, size in enumerate(pattern) if size is None)
    return Example(info.dtype, tuple(shape), open_axes, frozenset(guessed))
