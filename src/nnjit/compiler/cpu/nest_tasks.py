"""Cuts a loop nest into tasks. The cuts follow from the sizes at run time, never from the thread count."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from nnjit.compiler.cpu import scalars, subnormals
from nnjit.compiler.cpu.elementwise import LoopNest, typical
from nnjit.compiler.cpu.kernel import LONGEST_TASK, KernelBuilder, Machine
from nnjit.compiler.graph import Dim, TensorType, dims, product
from nnjit.compiler.llvm.vector import I64
from nnjit.compiler.ops.functions import REDUCTIONS
from nnjit.compiler.ops.terms import Term, call, input_term
from nnjit.compiler.views import Storage, View

_SHORTEST_TASK = 6000  # cycles
_MANY_TASKS, _FEW_TASKS = 64, 8
_SHORTEST_PART = 64  # of a reduced axis
_LONGEST_RUN = 32


class Work(NamedTuple):
    """The arguments of `Lowering.emit_map`."""

    term: Term
    axes: tuple[int, ...]
    sources: tuple[View, ...]
    target: View
    parts: Parts | None = None


class Parts(NamedTuple):
    """A reduction in parts of one axis. The target has a first axis for their results."""

    axis: int
    length: Dim
    along: int


def emit_loop_nest(k: KernelBuilder, work: Work) -> Dim:
    """Emit one task of a whole nest, and return the number of tasks."""
    term, axes, sources, target, parts = work
    if parts:
        nest = LoopNest(term, sources, target.item(0).broadcast(sources[0].shape), axes, parts.along)
        lengths = {parts.axis: parts.length}
    else:
        nest, lengths = LoopNest.plan(term, axes, sources, target, k.target.lanes), {}
    counts = [target.shape[0]] if parts else []
    wanted = dims.ceil_div(_wanted_tasks(k.machine, nest), product(counts))
    for axis, granule in _divisible_axes(k.machine, nest).items():
        if wanted != 1:
            size = nest.shape[axis]
            lengths[axis] = dims.maximum(dims.ceil_div(size, wanted * granule), 1) * granule
            counts.append(dims.ceil_div(size, lengths[axis]))
            wanted = dims.ceil_div(wanted, dims.maximum(dims.ceil_div(size, granule), 1))
    views, indices = [nest.target, *nest.sources], [*map(k.dim, k.task_indices(counts))]
    if parts:
        views[0] = target.item(indices[0]).broadcast(nest.shape)
    for (axis, length), index in zip(lengths.items(), indices, strict=True):
        size, lanes = nest.shape[axis], nest.lanes(k.target)
        unit = lanes if size % lanes == 0 == length % lanes else 1  # Its form then shows whole vectors.
        rest = dims.minimum(length // unit, size // unit - index * (length // unit)) * unit
        views = [view.narrow(axis, index * length, length if size % length == 0 else rest) for view in views]
    with k.keeping_subnormals(subnormals.has_float_arithmetic(term)):
        replace(nest, target=views[0], sources=tuple(views[1:])).emit(k)
    return product(counts)


def with_parallel_reductions(machine: Machine, work: Work) -> Iterator[Work]:
    """Yield `work` itself, unless its results are too few to share out, or their columns very long.

    Each reduction then takes two steps, one over parts of an axis and one over their results.
    """
    axes = [axis for axis in work.axes if work.sources[0].shape[axis] != 1]
    nest = axes and LoopNest.plan(work.term, axes, work.sources, work.target, machine.target.lanes)
    if nest and _has_thin_groups(machine, nest):
        yield from _channel_by_channel(machine, nest)
        return
    if not nest or not (_starves_threads(machine, nest) or _has_long_columns(machine, nest)):
        yield work
        return
    term, sources, axis = nest.term, nest.sources, max(nest.reduced, key=lambda a: typical(nest.shape[a]))
    units = dims.ceil_div(nest.shape[axis], _wanted_tasks(machine, nest) * _SHORTEST_PART)
    parts = Parts(axis, dims.maximum(units, 1) * _SHORTEST_PART, nest.along)
    kept = tuple(1 if n in nest.reduced else size for n, size in enumerate(nest.shape))
    shape = (dims.maximum(dims.ceil_div(nest.shape[axis], parts.length), 1), *kept)
    while stages := _first_reduction(term):
        inner, outer, finished = stages
        partials = View.temporary(TensorType(inner.dtype, shape))
        yield Work(inner, nest.reduced, sources, partials, parts)
        is_last = finished == term and nest.term.is_reduced
        result = _first(nest.target, kept) if is_last else View.temporary(TensorType(finished.dtype, kept))
        yield Work(outer, (0,), (partials, _count(nest).broadcast(shape)), result.broadcast((1, *kept)))
        if is_last:
            return
        term = _replaced(term, finished, input_term(len(sources), finished.dtype))
        sources += (result.broadcast(nest.shape),)
    views = [_first(view, kept) if nest.term.is_reduced else view for view in (nest.target, *sources)]
    yield Work(term, (), tuple(views[1:]), views[0])


def _first_reduction(term: Term) -> tuple[Term, Term, Term] | None:
    """Return a reduction's term for partial results, one that joins those, and the subterm that it replaces.

    The second takes the partial results and the `_count`.
    """
    if not (reduction := next((t for t in term.walk() if t.function in REDUCTIONS), None)):
        return None
    dtype, function = reduction.dtype, reduction.function.replace("mean", "sum")
    total, finished = call(function, input_term(0, dtype)), _largest_function_of(term, reduction)
    if reduction.function == "mean":
        total = total / call("maximum", input_term(1, I64)).cast(dtype)
    return call(function, *reduction.args), _replaced(finished, reduction, total), finished


def _count(nest: LoopNest) -> View:
    """Return a scalar that holds how many elements each result reduces."""
    return View(Storage("counting"), I64, (), (), product(nest.shape[axis] for axis in nest.reduced))


def _has_thin_groups(machine: Machine, nest: LoopNest) -> bool:
    """Return whether each result sums short runs that lie far apart, as a group norm's does."""
    last, run = len(nest.shape) - 1, nest.shape[-1]
    if nest.reduced[-2:] != (last - 2, last) or not isinstance(run, int) or nest.term.is_reduced:
        return False
    is_large = dims.example(product(nest.shape[-3:])) * 4 > machine.near_bytes
    return run < _LONGEST_RUN and (is_large or run % machine.target.lanes != 0)


def _channel_by_channel(machine: Machine, nest: LoopNest) -> Iterator[Work]:
    """Reduce all but the runs first, which reads whole rows. Each place in a run then gets its result."""
    term, sources, (*wide, thin) = nest.term, nest.sources, nest.reduced
    shape = tuple(1 if axis in wide else size for axis, size in enumerate(nest.shape))
    while stages := _first_reduction(term):
        inner, outer, finished = stages
        partials, result = (View.temporary(TensorType(x.dtype, shape)) for x in (inner, finished))
        yield from with_parallel_reductions(machine, Work(inner, (*wide,), sources, partials))
        runs = partials.broadcast((shape[-1], *shape)).transpose([*range(1, thin + 1), 0, thin + 1])
        places = result.broadcast((1, *shape)).transpose([*range(1, thin + 2), 0])
        yield Work(outer, (thin + 1,), (runs, _count(nest).broadcast(runs.shape)), places)
        term = _replaced(term, finished, input_term(len(sources), finished.dtype))
        sources += (result.broadcast(nest.shape),)
    yield Work(term, (), sources, nest.target)


def _starves_threads(machine: Machine, nest: LoopNest) -> bool:
    """Return whether the reduced axes are known to be long, and the others may give only a few tasks."""
    granules = _divisible_axes(machine, nest)
    sizes = {axis: size for axis, size in enumerate(nest.shape) if axis not in nest.reduced}
    tasks = product(-(-n // granules.get(axis, n or 1)) for axis, n in sizes.items() if isinstance(n, int))
    reduced = product(nest.shape[axis] for axis in nest.reduced)
    if not isinstance(reduced, int) and not dims.symbols_in(sizes.values()):
        return tasks < _FEW_TASKS
    elements = typical(reduced) * typical(product(n for n in sizes.values() if isinstance(n, int)))
    is_long = isinstance(reduced, int) or any(len(factors) > 1 for factors in reduced.terms)  # as an image is
    return is_long and 0 < tasks < _FEW_TASKS and elements * 4 >= tasks * machine.caches.l2


def _has_long_columns(machine: Machine, nest: LoopNest) -> bool:
    """Return whether it reduces across rows so many that each few columns would fetch them all again."""
    reduced = product(nest.shape[axis] for axis in nest.reduced)
    row = nest.shape[nest.along]
    is_wide = nest.along not in nest.reduced and isinstance(row, int) and row > 4 * machine.target.lanes
    return is_wide and dims.example(reduced * row) > machine.caches.l2


def _cycles(machine: Machine, nest: LoopNest, elements: Dim) -> Dim:
    return elements * (scalars.cost(nest.term) + 2 * len(nest.sources) + 2) // (2 * machine.target.lanes)


def _wanted_tasks(machine: Machine, nest: LoopNest) -> Dim:
    cycles = _cycles(machine, nest, product(nest.shape))
    return dims.maximum(dims.minimum(cycles // _SHORTEST_TASK, _MANY_TASKS), cycles // LONGEST_TASK + 1)


def _divisible_axes(machine: Machine, nest: LoopNest) -> dict[int, int]:
    """Return the granule of each axis that tasks may split. Short inner ones keep their static sizes."""
    lanes, granules = nest.lanes(machine.target), {}
    for axis, size in enumerate(nest.shape):
        inner = product(n for a, n in enumerate(nest.shape) if a >= axis or a in nest.reduced)
        if isinstance(inner, int) and _cycles(machine, nest, inner) < 2 * _SHORTEST_TASK:
            break
        granule = 2 * lanes if axis == nest.along else lanes if axis == nest.across(lanes) else 1
        if axis not in nest.reduced and not (isinstance(size, int) and size <= granule):
            granules[axis] = granule
    return granules


def _largest_function_of(term: Term, reduction: Term) -> Term:
    """Return the largest subterm that depends on `reduction` alone, and through which all its uses go."""
    alone = {reduction: None}
    for t in term.walk():
        if (
            t.args
            and t.function not in REDUCTIONS
            and all(a in alone or a.function == "literal" for a in t.args)
        ):
            alone[t] = None
    return next(
        t for t in reversed(alone) if reduction not in _replaced(term, t, input_term(0, t.dtype)).walk()
    )


def _replaced(term: Term, old: Term, new: Term) -> Term:
    return term.rewrite(lambda t: new if t == old else t)


def _first(view: View, shape: tuple[Dim, ...]) -> View:
    return view.slice([0] * view.rank, [1] * view.rank, shape)
