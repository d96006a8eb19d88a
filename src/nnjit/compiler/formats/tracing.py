"""Import a model for given inputs, again and again until its assumptions stop changing."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeAlias

from nnjit import limits
from nnjit.compiler.formats.model import Emitted, Item
from nnjit.compiler.graph import Array, Assumptions, Dim, DType, Graph, NeedsInputs, TensorType, Value, equal
from nnjit.compiler.graph.assumptions import Restart
from nnjit.compiler.ops.sequences import Dynamic, Unpack, pack
from nnjit.errors import InputError, UnsupportedError

_LONGEST_LIST = 256


@dataclass(frozen=True)
class Example:
    """One input tensor of a build."""

    dtype: DType
    shape: tuple[int, ...]
    dynamic_axes: frozenset[int] = frozenset()
    """The axes that get a symbol, so that the build serves other sizes too."""
    guessed_axes: frozenset[int] = frozenset()
    """The dynamic dimensions whose size here is made up. A build that must fix one raises `NeedsInputs`."""
    content: Array | None = None
    state_labels: Mapping[int, str] | None = None
    """For a carried input, which may start empty: the names of its axes. Those of one name share a symbol."""


Examples: TypeAlias = "Example | list[Example] | None"


@dataclass(frozen=True)
class Trace:
    """An imported graph. Its inputs and outputs are flat: a sequence gives one for each item.

    Input `i` is named `str(i)`, and its dynamic dimension `a` has the symbol `input_symbol(i, a)`.
    The variables' new contents are the last outputs.
    """

    graph: Graph
    assumptions: Assumptions
    structure: tuple[int | bool, ...]
    """For each output: `True` for a tensor, `False` for an empty optional, or a sequence's length."""


INPUT_SYMBOL = re.compile(r"\bin(\d+)\.(\d+)")


def input_symbol(index: int, axis: int) -> str:
    return f"in{index}.{axis}"


def trace(
    emit: Callable[[Mapping[str, Item]], Emitted],
    inputs: Mapping[str, Examples],
    outputs: Sequence[str],
    assumptions: Assumptions | None = None,
) -> Trace:
    assumptions = assumptions or Assumptions()
    while True:
        assumptions.may_restart = True
        with assumptions.active(), suppress(Restart):
            flat, items = _make_inputs(inputs, assumptions)
            if assumptions.is_settled:
                emitted = emit(items)
                results = [_for_caller(emitted.tensors.get(name)) for name in outputs]
        if assumptions.is_settled:
            break
        assumptions = assumptions.refined()
    assumptions.may_restart = False
    if missing := [name for name in outputs if name not in emitted.tensors]:
        raise InputError(f"the model has no tensor named {', '.join(map(repr, missing))}")
    values = [value for item in results for value in (item if isinstance(item, list) else [item]) if value]
    structure = tuple(len(item) if isinstance(item, list) else item is not None for item in results)
    values += emitted.variables.values()
    with assumptions.active():
        graph = Graph(flat, values, assumptions.needed_checks(values))
    _check_dynamic_sizes(graph, assumptions)
    return Trace(graph, assumptions, structure)


def _for_caller(item: Item) -> Value | list[Value] | None:
    """Return a sequence as a list if its length is fixed, and else as an array of arrays."""
    if not isinstance(item, Dynamic):
        return item
    if isinstance(item.length, int) and (item.length <= _LONGEST_LIST or Assumptions.current().is_eager):
        return [*map(item.item, range(item.length))]
    packed = pack(item)
    return Unpack.of(*packed.tensors, shape=packed.layout.shape)


def _make_inputs(
    inputs: Mapping[str, Examples], assumptions: Assumptions
) -> tuple[list[Value], dict[str, Item]]:
    flat: list[Value] = []
    labelled: dict[tuple[str, int], Dim] = {}

    def dimension(example: Example, name: str, axis: int) -> Dim:
        count, labels = example.shape[axis], example.state_labels
        size = assumptions.size(
            name,
            count,
            guessed=axis in example.guessed_axes,
            is_often_empty=labels is not None and (axis > 0 or len(example.shape) < 3),
        )
        if labels and axis in labels:
            equal(size, labelled.setdefault((labels[axis], count), size))
        return size

    def tensor(example: Example) -> Value:
        index = len(flat)
        shape = tuple(
            dimension(example, input_symbol(index, axis), axis) if axis in example.dynamic_axes else size
            for axis, size in enumerate(example.shape)
        )
        value = Value(TensorType(example.dtype, shape), str(index))
        flat.append(value)
        if example.content is not None:
            assumptions.evaluated[value], assumptions.scope.has_data = example.content, True
        return value

    items: dict[str, Item] = {
        name: [*map(tensor, given)] if isinstance(given, list) else tensor(given) if given else None
        for name, given in inputs.items()
    }
    return flat, items


def _check_dynamic_sizes(graph: Graph, assumptions: Assumptions) -> None:
    """An operator checks only its fixed sizes against the limits. Made-up sizes prove nothing."""
    producers = {value.type: node for node in graph.nodes for value in node.outputs}
    for type, node in producers.items():
        shape = type.resolve(assumptions.examples)
        try:
            limits.check_tensor(shape, type.dtype.itemsize, f"node {node.name!r}")
        except UnsupportedError:
            if assumptions.rests_on_guess(type.shape):
                raise NeedsInputs from None
            raise
