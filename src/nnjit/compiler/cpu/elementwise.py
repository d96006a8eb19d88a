"""The loop nest: any term over any views, with its reductions. Copies and transposes are nests too."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from nnjit.compiler.cpu import scalars, subnormals
from nnjit.compiler.cpu.kernel import KernelBuilder, Machine, Tensor
from nnjit.compiler.graph import Dim, Shape, dims, product
from nnjit.compiler.llvm.index import Size, smaller
from nnjit.compiler.llvm.shuffles import fold, interleave, join, transposed
from nnjit.compiler.llvm.vector import Vector
from nnjit.compiler.ops.functions import REDUCTIONS, extremes
from nnjit.compiler.ops.terms import Term
from nnjit.compiler.views import View, coalesce

_COMBINE = {"sum": "add", "mean": "add", "product": "mul", "maximum": "max", "minimum": "min"}
_LONGEST_INTERLEAVED = 4
_WIDEST_TILE = 16
_CYCLES_PER_TASK = 6000
_MOST_TASKS = 64
_RUN = 1024
_SHORT = 8  # A longer term takes several vectors at a time, to hide its latency.


@dataclass(frozen=True)
class LoopNest:
    """Axes are in loop order, and vectors run along `along`. A reduced target has stride 0 on those axes."""

    term: Term
    sources: tuple[View, ...]
    target: View
    reduced: tuple[int, ...]
    along: int

    @staticmethod
    def plan(term: Term, axes: Sequence[int], sources: Sequence[View], target: View, lanes: int) -> LoopNest:
        shape = sources[0].shape if sources else target.shape
        views = [target.broadcast(shape), *sources]
        guide = max(views, key=lambda view: sum(view.varies_along(axis) for axis in range(len(shape))))
        order = sorted(range(len(shape)), key=lambda axis: -abs(_typical(guide.strides[axis])))
        views, kinds = coalesce([view.transpose(order) for view in views], [axis in axes for axis in order])
        if not kinds:
            views, kinds = [view.broadcast((1,)) for view in views], [False]
        reduced = tuple(axis for axis, is_reduced in enumerate(kinds) if is_reduced)
        along = min(reversed(range(len(kinds))), key=lambda axis: _cost_per_element(views, axis, lanes, term))
        if not sources and 1 in views[0].strides:  # A fill gains nothing from transposed tiles.
            along = views[0].strides.index(1)
        return LoopNest(term, tuple(views[1:]), views[0], reduced, along)

    @property
    def shape(self) -> Shape:
        return self.target.shape

    def split(self, k: KernelBuilder) -> tuple[LoopNest, Dim]:
        """The part of the nest that is the frame's task, and the number of tasks."""
        wanted = self._wanted_tasks(k.machine)
        cuts: list[tuple[int, Dim]] = []
        for axis, size in enumerate(self.shape):
            if axis not in self.reduced and wanted > 1:
                granule = k.target.lanes * 2 if axis == self.along else 1
                cuts.append((axis, dims.round_up(dims.ceil_div(size, wanted), granule)))
                wanted = -(-wanted // max(1, -(-_typical(size) // granule)))
        parts = [dims.ceil_div(self.shape[axis], dims.maximum(length, 1)) for axis, length in cuts]
        views = [self.target, *self.sources]
        for (axis, length), index in zip(cuts, k.task_indices(parts), strict=True):
            start, size = k.dim(index) * length, self.shape[axis]
            count = length if size % length == 0 else dims.minimum(length, size - start)
            views = [view.narrow(axis, start, count) for view in views]
        return replace(self, target=views[0], sources=tuple(views[1:])), product(parts)

    def emit(self, k: KernelBuilder) -> None:
        _Emitter(k, self).emit()

    def _wanted_tasks(self, machine: Machine) -> int:
        per_vector = (scalars.cost(self.term) + 2 * len(self.sources) + 2) / 2
        cycles = _typical(product(self.shape)) / machine.target.lanes * per_vector
        return min(_MOST_TASKS, int(cycles / _CYCLES_PER_TASK))


def emit_loop_nest(
    k: KernelBuilder, term: Term, axes: Sequence[int], sources: Sequence[View], target: View
) -> Dim:
    """Emit one task of a whole nest, and return the number of tasks."""
    task, tasks = LoopNest.plan(term, axes, sources, target, k.target.lanes).split(k)
    with k.keeping_subnormals(subnormals.has_float_arithmetic(term)):
        task.emit(k)
    return tasks


class _Emitter:
    def __init__(self, k: KernelBuilder, nest: LoopNest) -> None:
        self.k, self.nest, self.term = k, nest, scalars.printable(nest.term, k.target)
        self.target, *self.sources = (Tensor(k, view) for view in (nest.target, *nest.sources))
        self.indices: list[Size] = [0] * len(nest.shape)
        self.reductions = [term for term in self.term.walk() if term.function in REDUCTIONS]
        widest = max(scalars.computed_as(term.dtype).itemsize for term in self.term.walk())
        self.lanes = k.target.vector_bytes // widest
        self.across = None if nest.reduced or self.reductions else _second_axis(nest, self.lanes)

    def emit(self) -> None:
        nest = self.nest
        if self.across is not None:
            self._emit_tiles(self.across)
            return
        kept = [axis for axis in range(len(nest.shape)) if axis not in nest.reduced]
        for lanes in self._visit(kept, wide=bool(nest.reduced) or scalars.cost(nest.term) > _SHORT):
            known: dict[Term, Vector] = {}
            for reduction in self.reductions:
                known[reduction] = self._reduce(reduction, lanes, known)
            if self.reductions and self.term.is_reduced:
                self._store(self._evaluate(self.term, lanes, known))
            else:
                for width in self._visit(nest.reduced, lanes, wide=scalars.cost(nest.term) > _SHORT):
                    self._store(self._evaluate(self.term, width, known))

    def _visit(
        self, axes: Sequence[int], lanes: int = 1, carried: list[Vector] | None = None, wide: bool = False
    ) -> Iterator[int]:
        """Loop over `axes`, and yield the vector width once for each that needs code."""
        if not axes:
            yield lanes
            return
        axis, size = axes[0], self.k.size(self.nest.shape[axes[0]])
        is_vector = axis == self.nest.along
        widths = [self.lanes * 4] * wide + [self.lanes, 1] if is_vector else [1]
        for index, width in self.k.pieces(size, widths, carried=carried):
            self.indices[axis] = index
            yield from self._visit(axes[1:], width if is_vector else lanes, carried, wide)
        self.indices[axis] = 0

    def _visit_in_runs(self, lanes: int, partial: list[Vector]) -> Iterator[int]:
        """`_visit` for a long sum, which starts afresh now and then: a large total swallows small terms."""
        k, nest = self.k, self.nest
        axis = max(nest.reduced, key=lambda axis: _typical(nest.shape[axis]))
        outer, inner = [a for a in nest.reduced if a < axis], [a for a in nest.reduced if a > axis]
        size, is_vector = k.size(nest.shape[axis]), axis == nest.along
        widths = [self.lanes * 4, self.lanes, 1] if is_vector else [1]
        leftover, run = size % widths[0] if isinstance(size, int) else None, _RUN * widths[0]
        (zero,), total = partial, list(partial)
        for given in self._visit(outer, lanes, total, wide=True):
            with k.loop(0, size, run, total) as start:
                partial[0] = zero
                for index, width in k.pieces(smaller(run, size - start), widths, leftover, partial):
                    self.indices[axis] = start + index
                    yield from self._visit(inner, width if is_vector else given, partial, wide=True)
                total[0] += partial[0]
        self.indices[axis], partial[0] = 0, total[0]

    def _evaluate(self, term: Term, lanes: int, reduced: dict[Term, Vector]) -> Vector:
        def load(index: int) -> Vector:
            return self.sources[index].load(self.indices, lanes, self.nest.along)

        known = {t: value if value.lanes == lanes else value.splat(lanes) for t, value in reduced.items()}
        return scalars.evaluate(self.k, term, lanes, load, known)

    def _reduce(self, reduction: Term, lanes: int, known: dict[Term, Vector]) -> Vector:
        """One pass. Where the vectors run along a reduced axis, each lane has its own partial result."""
        k, nest, dtype = self.k, self.nest, scalars.computed_as(reduction.dtype)
        function, across = _COMBINE[reduction.function], nest.along in nest.reduced
        identity = {"add": 0, "mul": 1, "max": extremes(dtype)[0], "min": extremes(dtype)[1]}[function]
        width = min(self.lanes * 4, max(1, _typical(nest.shape[nest.along]))) if across else lanes
        width = self.lanes * 4 if across and not isinstance(nest.shape[nest.along], int) else width
        partial = [k.full(identity, dtype, width)]
        steps = product(nest.shape[axis] for axis in nest.reduced) // (width if across else 1)
        is_long = (
            function == "add" and dtype.kind == "f" and not (isinstance(steps, int) and steps <= 4 * _RUN)
        )
        for count in (
            self._visit_in_runs(lanes, partial)
            if is_long
            else self._visit(nest.reduced, lanes, partial, True)
        ):
            value = self._evaluate(reduction.args[0], count, known)
            padded = value if count == width else join([value, k.full(identity, dtype, width - count)])
            partial[0] = scalars.apply(function, partial[0], padded)
        total = fold(partial[0], lambda a, b: scalars.apply(function, a, b)) if across else partial[0]
        if reduction.function == "mean":
            count_of = Vector.counting(
                k, k.size(product(nest.shape[axis] for axis in nest.reduced)), 0, total.lanes
            )
            total = scalars.apply("div", total, count_of.cast(dtype))
        # What follows from reductions alone is computed once, outside the next pass.
        known[reduction] = total
        for term in self.term.walk():
            is_ready = term.args and all(arg in known or arg.function == "literal" for arg in term.args)
            if is_ready and term not in known and term.function not in REDUCTIONS:
                known[term] = self._evaluate(term, total.lanes, known)
        return total

    def _store(self, value: Vector) -> None:
        self.target.store(self.indices, scalars.to_stored(value, self.term.dtype), self.nest.along)

    def _emit_tiles(self, across: int) -> None:
        """Evaluate a vector for each of a few indices on a second axis, and store them transposed."""
        nest, size = self.nest, self.k.size(self.nest.shape[across])
        is_short = isinstance(size, int) and size <= min(_LONGEST_INTERLEAVED, self.lanes)
        others = [axis for axis in range(len(nest.shape)) if axis not in (across, nest.along)]
        for lanes in self._visit([*others, nest.along]):
            side = self.lanes if lanes == self.lanes or is_short else 1
            for start, count in self.k.pieces(size, [side, 1]):
                rows = []
                for index in range(count):
                    self.indices[across] = start + index
                    rows.append(scalars.to_stored(self._evaluate(self.term, lanes, {}), self.term.dtype))
                self.indices[across] = start
                if is_short and nest.target.strides[nest.along] == size:
                    self.target.at(*self.indices).store(interleave(rows))
                    continue
                for lane, column in enumerate(transposed(rows)):
                    (self.target.at(*self.indices) + lane * self.target.strides[nest.along]).store(column)


def _second_axis(nest: LoopNest, lanes: int) -> int | None:
    """The target's contiguous axis, if vectors run along another and tiles of both are worth their code."""
    across = next((axis for axis, stride in enumerate(nest.target.strides) if stride == 1), None)
    if across is None or across == nest.along:
        return None
    return across if lanes <= _WIDEST_TILE or _typical(nest.shape[across]) <= _LONGEST_INTERLEAVED else None


def _typical(dim: Dim) -> int:
    """Sizes that a kernel works out for itself have no example, and count as large."""
    return 1 << 10 if any(name[0] == "%" for name in dims.symbols_in([dim])) else dims.example(dim)


def _cost_per_element(views: Sequence[View], axis: int, lanes: int, term: Term) -> float:
    size = max(1, _typical(views[0].shape[axis]))
    width = min(size, lanes)

    def access(view: View) -> float:
        if any(lookup.indices.varies_along(axis) for lookup in view.lookups):
            return 3.0 * width
        stride = view.strides[axis]
        if stride in (0, 1):
            return 1.0
        return 3.0 if isinstance(stride, int) and abs(stride) <= 4 else 1.5 * width

    is_transposable = any(stride == 1 for stride in views[0].strides)
    target = 1.0 if views[0].strides[axis] in (0, 1) else 4.0 if is_transposable else 1.5 * width
    per_vector = target + sum(map(access, views[1:])) + scalars.cost(term) / 2 + 1
    return -(-size // lanes) * per_vector / size
