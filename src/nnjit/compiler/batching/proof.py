"""Imports a model with one symbol for the batch, and says for which shapes its rows are independent."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from nnjit.compiler import examples
from nnjit.compiler.batching.rows import Dependence, Rows, RowTracker
from nnjit.compiler.formats.model import Model
from nnjit.compiler.formats.tracing import INPUT_SYMBOL, Example, Trace, input_symbol
from nnjit.compiler.graph import Expr, Guard, NeedsInputs, dims
from nnjit.errors import InputError, ModelError, UnsupportedError
from nnjit.types import Description, Pattern, Request, fits

_EXAMPLE_BATCH, _SHORT = 2, 8


@dataclass(frozen=True)
class Proof:
    """Rows are independent wherever the guards hold. Each input has its rows on its axis in `input_axes`."""

    input_axes: Sequence[int | None]
    output_axes: Sequence[int | None]
    """An output with none is the same for every row."""
    patterns: Sequence[Pattern]
    guards: Mapping[Guard, str]
    example_shapes: Sequence[tuple[int, ...]]
    opens_batch: bool
    """Whether the model fixes those axes at 1."""

    def doubt(self, shapes: Sequence[Sequence[int]], most: int) -> str | None:
        """Return why the proof does not cover all batches of up to `most` rows of these shapes, if so."""
        if not all(map(fits, shapes, self.patterns)):
            return "it is for other sizes"
        sizes = {input_symbol(i, axis): n for i, shape in enumerate(shapes) for axis, n in enumerate(shape)}
        counts = [input_symbol(i, axis) for i, axis in enumerate(self.input_axes) if axis is not None]
        for guard, node in self.guards.items():
            for rows in range(1, 2 if guard.symbols.isdisjoint(counts) else most + 1):
                if not guard.holds(sizes | dict.fromkeys(counts, rows)):
                    return f"node {node!r} works differently for a batch of {rows} than for {_EXAMPLE_BATCH}"
        return None


def prove(
    model: Model, description: Description, shapes: Sequence[tuple[int, ...]] | None, most: int
) -> Proof:
    """Return a proof for batches of up to `most` rows, of these shapes or else of likely ones.

    Raises `UnsupportedError` with the reason if there is none.
    """
    given = examples.guessed(description)
    if given is None or description.variables or any(x.kind != "tensor" for x in description.inputs):
        raise UnsupportedError("the model must have no variables, and inputs that are tensors of known ranks")
    axes = _batch_axes(description)
    if opens_batch := all(axis is None for axis in axes):
        axes = [0 if x.shape[:1] == (1,) else None for x in given]
    if all(axis is None for axis in axes):
        raise UnsupportedError("no input has a first axis that is dynamic or of size 1")
    if shapes:
        given = [replace(x, shape=n, guessed_axes=frozenset()) for x, n in zip(given, shapes, strict=True)]
    labels = [{axis: x for axis, x in enumerate(info.dim_names) if x} for info in description.inputs]
    given = [*map(_as_batch, given, axes, labels)]
    traced = _import(model, description, given, axes)
    used = [value.type.resolve(traced.assumptions.examples) for value in traced.graph.inputs]
    names = [info.name for info in description.outputs]
    try:
        output_axes = _output_axes(traced, axes, names)
    except Dependence as dependence:
        # Sizes that only a guard makes equal are plainly so once they are numbers.
        fixed = [
            Example(x.dtype, shape, frozenset(() if axis is None else [axis]), state_labels=x.state_labels)
            for x, shape, axis in zip(given, used, axes, strict=True)
        ]
        if [x.dynamic_axes for x in fixed] == [x.dynamic_axes for x in given]:
            raise
        try:
            traced = _import(model, description, given := fixed, axes)
        except UnsupportedError:
            raise dependence from None
        output_axes = _output_axes(traced, axes, names)
    for guard, node in traced.assumptions.guards.items():
        if not all(map(INPUT_SYMBOL.fullmatch, guard.difference.symbols)):
            raise UnsupportedError(f"node {node!r} may work differently for different data")
    patterns = [tuple(None if a in x.dynamic_axes else n for a, n in enumerate(x.shape)) for x in given]
    proof = Proof(axes, output_axes, patterns, traced.assumptions.guards, used, opens_batch)
    if doubt := proof.doubt(used, most):
        raise UnsupportedError(doubt)
    return proof


def _as_batch(x: Example, axis: int | None, labels: Mapping[int, str]) -> Example:
    """Return the example with a few rows. Axes of one label and size get one symbol, under a guard."""
    if axis is None:
        return x
    return Example(
        x.dtype,
        (*x.shape[:axis], _EXAMPLE_BATCH, *x.shape[axis + 1 :]),
        x.dynamic_axes | {axis},
        x.guessed_axes - {axis},
        state_labels={**labels, axis: "the batch"},
    )


def _import(
    model: Model, description: Description, given: Sequence[Example], axes: Sequence[int | None]
) -> Trace:
    """Return the graph. Made-up sizes get a second try, since a table of positions may be shorter."""
    request = Request.default(description)
    with suppress(NeedsInputs, ModelError, InputError):
        return examples.import_graph(model, request, given)
    shapes = [tuple(_SHORT if a in x.guessed_axes else n for a, n in enumerate(x.shape)) for x in given]
    shorter = [replace(x, shape=n, guessed_axes=frozenset()) for x, n in zip(given, shapes, strict=True)]
    try:
        return examples.import_graph(model, request, shorter)
    except (NeedsInputs, ModelError, InputError) as error:
        cause = error.__cause__ if isinstance(error, NeedsInputs) else error
        if cause is None:
            raise UnsupportedError("the graph depends on the contents of the inputs") from None
        problem = INPUT_SYMBOL.sub(lambda x: "batch" if axes[int(x[1])] == int(x[2]) else "?", str(cause))
        raise UnsupportedError(f"the model cannot take two rows: {problem}") from error


def _output_axes(traced: Trace, axes: Sequence[int | None], names: Sequence[str]) -> list[int | None]:
    """Return the axis of each output that has the rows, one after another."""
    graph = traced.graph
    sizes = [
        (n, axis == own) for x, own in zip(graph.inputs, axes, strict=True) for axis, n in enumerate(x.shape)
    ]
    batch, *others = {n for n, is_batch in sizes if is_batch}
    rest = dims.symbols_in(n for n, is_batch in sizes if not is_batch)
    if others or not isinstance(batch, Expr) or not batch.is_symbol or batch.symbols & rest:
        tied = (node for guard, node in traced.assumptions.guards.items() if node and guard.relation == "==")
        raise UnsupportedError(f"node {next(tied, '')!r} ties the size of the batch to another")
    with traced.assumptions.active():
        results = RowTracker(batch).follow(graph, [None if axis is None else Rows(axis, 1) for axis in axes])
    if not all(form is True for form in traced.structure):
        raise UnsupportedError("the model's outputs must be tensors")
    for name, value, rows in zip(names, graph.outputs, results, strict=True):
        if rows and value.shape[rows.axis] != rows.length * batch:
            raise UnsupportedError(f"the rows are interleaved in output {name!r}")
    return [rows.axis if rows else None for rows in results]


def _batch_axes(description: Description) -> list[int | None]:
    """Return each input's axis with the name of the first dynamic first axis, or else its own such axis."""
    inputs = [(info.shape or (), dict(enumerate(info.dim_names))) for info in description.inputs]
    label = next((labels.get(0) for shape, labels in inputs if shape[:1] == (None,)), None)
    others = {name for _, labels in inputs for axis, name in labels.items() if axis and name}
    axes: list[int | None] = []
    for shape, labels in inputs:
        named = [
            axis for axis, size in enumerate(shape) if size is None and label and labels.get(axis) == label
        ]
        axes.append(
            named[0] if named else 0 if shape[:1] == (None,) and labels.get(0) not in others else None
        )
    return axes
