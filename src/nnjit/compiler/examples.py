"""The example inputs that steer a build, a run's own or likely ones, and the import of a model for them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from nnjit import progress
from nnjit.compiler.formats.model import Emitted, Item, Model
from nnjit.compiler.formats.probing import probing
from nnjit.compiler.formats.tracing import INPUT_SYMBOL, Example, Trace, trace
from nnjit.compiler.graph import Assumptions, Guard, NeedsInputs, Value
from nnjit.compiler.graph.assumptions import GUESSED_SIZE, GuessTooSmall
from nnjit.compiler.ops.elementwise import cast, widened
from nnjit.compiler.ops.movement import narrow
from nnjit.errors import InputError, ModelError, OversizeError, UnsupportedError
from nnjit.types import Description, Pattern, Request, TensorInfo, fits, flat_names, nest

_GUESSED_SIDE = 3 * GUESSED_SIZE
"""Kernels are tuned for the examples, and a network halves an image five times."""
_SIGNAL_LENGTH = 48_000


def real(description: Description, request: Request, arrays: Sequence[Any]) -> list[Example]:
    """Return a run's inputs.

    An axis that the model declares fixed stays fixed, at the size that it now has.
    """
    patterns = description.fixed_sizes(request, [array.shape for array in arrays])
    return [
        Example(
            x.dtype, x.shape, frozenset(i for i, n in enumerate(pattern) if n is None), content=np.asarray(x)
        )
        for x, pattern in zip(arrays, patterns, strict=True)
    ]


def guessed(description: Description, *, blind: bool = False) -> list[Example] | None:
    """Return likely inputs, with no content; `None` if not even their ranks are known.

    With `blind`, every dynamic dimension counts as made up, so that no result's shape comes to rest on one.
    """
    if any(info.shape is None or info.kind == "sequence" for info in description.inputs):
        return None
    labelled: dict[str, int] = {}
    examples = [_guess(info, labelled, blind) for info in description.inputs]
    return examples + [Example(content.dtype, content.shape) for content in description.variables.values()]


def import_graph(
    model: Model, request: Request, examples: Sequence[Example], assumptions: Assumptions | None = None
) -> Trace:
    """Return the model's graph for these inputs."""

    def emit(inputs: Mapping[str, Item]) -> Emitted:
        try:
            with nullcontext() if request.debugged is None else probing(model.nodes):
                is_narrow = request.carries_float16
                emitted = (
                    _emit_with_narrow_states(model, request, inputs) if is_narrow else model.emit(inputs)
                )
        except (ModelError, InputError) as error:
            is_made_up = all(example.content is None for example in examples)
            if is_made_up and not all(map(_is_certain, Assumptions.current().guards)):
                raise NeedsInputs from error  # Other sizes may do.
            raise
        if request.last_rows:
            rows = {name: _last_row(emitted.tensors[name]) for name in request.last_rows}
            emitted = Emitted({**emitted.tensors, **rows}, emitted.variables)
        return emitted

    progress.report("importing")
    try:
        return trace(
            emit,
            dict(zip(request.inputs, nest(request.structure, examples), strict=True)),
            request.outputs,
            assumptions,
        )
    except GuessTooSmall:
        if (longer := [*map(_lengthened, examples)]) == [*examples]:
            raise
        return import_graph(model, request, longer)
    except (ModelError, UnsupportedError) as error:
        is_from_data = assumptions and assumptions.observed
        if all(example.content is None for example in examples) or not (
            is_from_data or isinstance(error, ModelError)
        ):
            raise
        raise _refusal(examples, error) from error


def _lengthened(example: Example) -> Example:
    """Return the example as a signal, if it has just one made-up size."""
    if len(example.guessed_axes) != 1:
        return example
    shape = (_SIGNAL_LENGTH if axis in example.guessed_axes else n for axis, n in enumerate(example.shape))
    return replace(example, shape=tuple(shape))


def with_states(description: Description, request: Request, examples: Sequence[Example]) -> list[Example]:
    """Return the examples with the carried inputs marked."""
    carried = {name for _, name in request.carried}
    labels = {
        info.name: {axis: label for axis, label in enumerate(info.dim_names) if label}
        for info in description.inputs
        if info.name in carried
    }
    names = flat_names(request.inputs, request.structure)
    narrowed = {"dtype": np.dtype(np.float16)} if request.carries_float16 else {}
    return [
        replace(x, state_labels=labels[name], **narrowed) if name in labels else x  # type: ignore[arg-type]
        for name, x in zip(names, examples, strict=True)
    ]


def _emit_with_narrow_states(model: Model, request: Request, inputs: Mapping[str, Any]) -> Emitted:
    declared = {info.name: info.dtype for info in model.inputs}
    emitted = model.emit(
        {**inputs, **{name: cast(inputs[name], declared[name]) for _, name in request.carried}}
    )
    tensors: Mapping[str, Any] = emitted.tensors
    narrowed = {name: cast(tensors[name], np.float16) for name, _ in request.carried}
    return Emitted({**tensors, **narrowed}, emitted.variables)


def _last_row(item: Item) -> Value:
    assert isinstance(item, Value)
    return widened(narrow(item, -2, item.shape[-2] - 1, 1))


def _is_certain(guard: Guard) -> bool:
    """Whether it holds for all sizes from 1 up."""
    terms = guard.difference.terms
    rises = all(
        factor > 0 and all(a.kind == "symbol" for a in atoms) for atoms, factor in terms.items() if atoms
    )
    return rises and guard.relation == ">=" and sum(terms.values()) >= 0


def _refusal(examples: Sequence[Example], error: Exception) -> InputError:
    """Return the importer's complaint, with the inputs' sizes in place of their symbols."""
    given = ", ".join(f"{array.dtype.name}{list(array.shape)}" for array in examples)
    problem = INPUT_SYMBOL.sub(lambda match: str(examples[int(match[1])].shape[int(match[2])]), str(error))
    kind = OversizeError if isinstance(error, UnsupportedError) else InputError
    return kind(f"the model cannot take these inputs ({given}): {problem}")


def _is_image(pattern: Pattern) -> bool:
    """Return whether the shape has a few channels, first or last, and a dynamic height and width."""
    match pattern:
        case (_, 1 | 3 | 4, None, None) | (_, None, None, 1 | 3 | 4):
            return True
    return False


def _guess(info: TensorInfo, labelled: dict[str, int], blind: bool) -> Example:
    pattern: Pattern = info.shape or ()
    stored = info.default_shape if info.default_shape and fits(info.default_shape, pattern) else None
    labels = dict(enumerate(info.dim_names))
    shape, guessed = [], set()
    for axis, size in enumerate(pattern):
        if size is None:
            likely = None if blind else stored[axis] if stored else 1 if axis == 0 else None
            size = likely or (_GUESSED_SIDE if axis and _is_image(pattern) else GUESSED_SIZE)
            if (label := labels.get(axis)) and label.isidentifier():
                size = labelled.setdefault(label, size)
            if size != likely:
                guessed.add(axis)
        shape.append(size)
    dynamic_axes = frozenset(axis for axis, size in enumerate(pattern) if size is None)
    return Example(info.dtype, tuple(shape), dynamic_axes, frozenset(guessed))
