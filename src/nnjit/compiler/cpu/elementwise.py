"""The loop nest: any term over any views, with its reductions. Copies and transposes are nests too."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from nnjit.compiler.cpu import scalars
from nnjit.compiler.cpu.kernel import KernelBuilder, Tensor
from nnjit.compiler.graph import Dim, Expr, Shape, product
from nnjit.compiler.llvm.index import Size, less, smaller
from nnjit.compiler.llvm.memory import first_lanes
from nnjit.compiler.llvm.shuffles import fold, interleave, join, transposed
from nnjit.compiler.llvm.vector import Vector
from nnjit.compiler.ops.functions import REDUCTIONS, extremes
from nnjit.compiler.ops.terms import Term
from nnjit.compiler.views import View, coalesce
from nnjit.host import Target

_COMBINE = {"sum": "add", "mean": "add", "product": "mul", "maximum": "max", "minimum": "min"}
_LONGEST_INTERLEAVED = 4
_WIDEST_TILE = 16
_LARGE = 256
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
        order = sorted(range(len(shape)), key=lambda axis: -typical(guide.strides[axis]))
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

    def lanes(self, target: Target) -> int:
        """Return how many elements fit a register in each of the term's types."""
        terms = scalars.printable(self.term, target).walk()
        return target.vector_bytes // max(scalars.computed_as(term.dtype).itemsize for term in terms)

    def across(self, lanes: int) -> int | None:
        """Return the target's contiguous axis, if vectors run along another and tiles of both pay."""
        axis = next((axis for axis, stride in enumerate(self.target.strides) if stride == 1), None)
        reduces = self.reduced or any(term.function in REDUCTIONS for term in self.term.walk())
        if axis is None or axis == self.along or reduces:
            return None
        return axis if lanes <= _WIDEST_TILE or typical(self.shape[axis]) <= _LONGEST_INTERLEAVED else None

    def emit(self, k: KernelBuilder) -> None:
        if (other := self._along_for_short_rows(lanes := self.lanes(k.target))) is None:
            _Emitter(k, self).emit()
            return
        size = k.size(self.shape[self.along])
        with k.when(less(size, lanes)):
            _Emitter(k, replace(self, along=other), is_compact=True).emit()
        with k.when(less(lanes - 1, size)):
            _Emitter(k, self).emit()

    def _along_for_short_rows(self, lanes: int) -> int | None:
        """Return the axis for vectors to take if the one that is reduced turns out too short to fill them."""
        size = self.shape[self.along]
        is_row = self.reduced == (self.along,) and isinstance(size, Expr) and size.is_symbol
        if not is_row or any(view.lookups for view in self.sources):
            return None
        long = (axis for axis, size in enumerate(self.shape) if axis != self.along and typical(size) >= lanes)
        return max(long, default=None)


class _Emitter:
    def __init__(self, k: KernelBuilder, nest: LoopNest, *, is_compact: bool = False) -> None:
        self.is_compact = is_compact
        self.k, self.nest, self.term = k, nest, scalars.printable(nest.term, k.target)
        self.target, *self.sources = (Tensor(k, view) for view in (nest.target, *nest.sources))
        self.indices: list[Size] = [0] * len(nest.shape)
        self.reductions = [term for term in self.term.walk() if term.function in REDUCTIONS]
        self.lanes = nest.lanes(k.target)
        self.across = nest.across(self.lanes)
        self.parked = self._worth_parking()
        """A costly term of the last reduction, such as softmax's powers, which waits in the target."""
        self.used: Size | None = None
        """The lanes that count, in the last vector of an axis of dynamic size."""

    def emit(self) -> None:
        k, across = self.k, self.across
        if across is None:
            self._emit_vectors()
        elif isinstance(size := k.size(self.nest.shape[across]), int):
            self._emit_tiles(across)
        else:  # Such as a batch of one, which would leave every tile nearly empty.
            with k.when(less(size, self.lanes // 2)):
                self._emit_vectors()
            with k.when(less(self.lanes // 2 - 1, size)):
                self._emit_tiles(across)

    def _emit_vectors(self) -> None:
        nest = self.nest
        kept = [axis for axis in range(len(nest.shape)) if axis not in nest.reduced]
        is_slow = bool(nest.reduced) or scalars.cost(nest.term) > _SHORT
        for lanes in self._visit(kept, wide=is_slow and not self.is_compact):
            known: dict[Term, Vector] = {}
            for reduction in self.reductions:
                known[reduction] = self._reduce(reduction, lanes, known)
            if self.reductions and self.term.is_reduced:
                self._store(self._evaluate(self.term, lanes, known))
            else:
                for width in self._visit(nest.reduced, lanes, wide=scalars.cost(nest.term) > _SHORT):
                    if self.parked:
                        known[self.parked] = self.target.load(self.indices, width, nest.along, self.used)
                    self._store(self._evaluate(self.term, width, known))

    def _worth_parking(self) -> Term | None:
        nest, dtype = self.nest, self.term.dtype
        if not self.reductions or self.term.is_reduced or nest.target.strides[nest.along] != 1:
            return None
        operand = self.reductions[-1].args[0]
        is_reused = any(operand in t.args for t in self.term.walk() if t.function not in REDUCTIONS)
        is_long = typical(product(nest.shape[axis] for axis in nest.reduced)) >= 4 * self.lanes
        fits = operand.dtype == dtype == scalars.computed_as(dtype) and dtype.kind == "f"
        return operand if is_reused and is_long and fits and scalars.cost(operand) > _SHORT else None

    def _visit(
        self, axes: Sequence[int], lanes: int = 1, carried: list[Vector] | None = None, wide: bool = False
    ) -> Iterator[int]:
        """Loop over `axes`, and yield the vector width once for each that needs code."""
        if not axes:
            yield lanes
            return
        for width in self._visit_axis(axes[0], self.nest.shape[axes[0]], lanes, carried, wide):
            yield from self._visit(axes[1:], width, carried, wide)

    def _visit_axis(
        self, axis: int, size: Dim, lanes: int, carried: list[Vector] | None, wide: bool, first: Size = 0
    ) -> Iterator[int]:
        """Loop over `size` indices of one axis, from `first`."""
        k, count = self.k, self.k.size(size)
        if axis != self.nest.along:
            with k.loop(0, count, 1, carried) as index:
                self.indices[axis] = first + index
                yield lanes
        else:
            widths = [self.lanes * 4] * wide + [self.lanes]
            whole = ((*piece, None) for piece in k.pieces(count, widths, None, carried))
            pieces = whole if size % self.lanes == 0 else k.vectors(count, widths, None, carried)
            for index, width, used in pieces:
                self.indices[axis], self.used = first + index, used
                yield width
            self.used = None
        self.indices[axis] = 0

    def _visit_in_runs(self, lanes: int, partial: list[Vector]) -> Iterator[int]:
        """`_visit` for a long sum, which starts afresh now and then: a large total swallows small terms."""
        k, nest = self.k, self.nest
        axis = max(nest.reduced, key=lambda axis: typical(nest.shape[axis]))
        outer, inner = [a for a in nest.reduced if a < axis], [a for a in nest.reduced if a > axis]
        size, run = k.size(nest.shape[axis]), _RUN * (self.lanes * 4 if axis == nest.along else 1)
        (zero,), total = partial, list(partial)
        for given in self._visit(outer, lanes, total, wide=True):
            with k.loop(0, size, run, total) as start:
                partial[0], count = zero, k.dim(smaller(run, size - start))
                for width in self._visit_axis(axis, count, given, partial, True, start):
                    yield from self._visit(inner, width, partial, wide=True)
                total[0] += partial[0]
        partial[0] = total[0]

    def _evaluate(self, term: Term, lanes: int, reduced: dict[Term, Vector]) -> Vector:
        def load(index: int) -> Vector:
            return self.sources[index].load(self.indices, lanes, self.nest.along, self.used)

        known = {t: value if value.lanes == lanes else value.splat(lanes) for t, value in reduced.items()}
        return scalars.evaluate(self.k, term, lanes, load, known)

    def _reduce(self, reduction: Term, lanes: int, known: dict[Term, Vector]) -> Vector:
        """One pass. Where the vectors run along a reduced axis, each lane has its own partial result."""
        k, nest, dtype = self.k, self.nest, scalars.computed_as(reduction.dtype)
        function, across = _COMBINE[reduction.function], nest.along in nest.reduced
        identity = {"add": 0, "mul": 1, "max": extremes(dtype)[0], "min": extremes(dtype)[1]}[function]
        width = min(self.lanes * 4, max(1, typical(nest.shape[nest.along]))) if across else lanes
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
            if reduction is self.reductions[-1] and self.parked:
                self._store(value)
            if across and self.used is not None:
                value = first_lanes(k, self.used, count).where(value, identity)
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
        self.target.store(self.indices, scalars.to_stored(value, self.term.dtype), self.nest.along, self.used)

    def _emit_tiles(self, across: int) -> None:
        """Evaluate a vector for each of a few indices on a second axis, and store them transposed."""
        nest, size = self.nest, self.k.size(self.nest.shape[across])
        is_short = isinstance(size, int) and size <= min(_LONGEST_INTERLEAVED, self.lanes)
        others = [axis for axis in range(len(nest.shape)) if axis not in (across, nest.along)]
        for lanes in self._visit([*others, nest.along]):
            if self.used is not None or (lanes != self.lanes and not is_short):
                with self.k.loop(0, size, self.lanes) as start:
                    self._emit_edge_tile(across, start, smaller(self.lanes, size - start), lanes)
                continue
            leftover = 0 if nest.shape[across] % self.lanes == 0 else None
            for start, count, used in self.k.vectors(size, [self.lanes], leftover):
                if used is not None or (count != self.lanes and not is_short):
                    self._emit_edge_tile(across, start, count if used is None else used, lanes)
                    continue
                rows = [self._row(across, start + index, lanes) for index in range(count)]
                self.indices[across] = start
                if is_short and nest.target.strides[nest.along] == size:
                    self.target.at(*self.indices).store(interleave(rows))
                    continue
                for lane, column in enumerate(transposed(rows)):
                    (self.target.at(*self.indices) + lane * self.target.strides[nest.along]).store(column)

    def _emit_edge_tile(self, across: int, start: Size, count: Size, lanes: int) -> None:
        """Transpose a whole square on the stack, of which only `count` rows of the lanes in use are real."""
        k, along, side, dtype = self.k, self.nest.along, self.lanes, self.target.element
        pitch = side * dtype.itemsize
        square, columns = k.stack(side * pitch), lanes if self.used is None else self.used
        with k.loop(0, count) as index:
            (square + index * pitch).store(self._row(across, start + index, lanes))
        rows = [(square + index * pitch).load(dtype, side) for index in range(side)]
        for lane, column in enumerate(transposed(rows)):
            (square + lane * pitch).store(column)
        with k.loop(0, columns) as line:
            place = list(self.indices)
            place[across], place[along] = start, place[along] + line
            if isinstance(count, int):
                self.target.store(place, (square + line * pitch).load(dtype, count), across)
            else:
                self.target.store(place, (square + line * pitch).load(dtype, side), across, count)

    def _row(self, across: int, index: Size, lanes: int) -> Vector:
        self.indices[across] = index
        return scalars.to_stored(self._evaluate(self.term, lanes, {}), self.term.dtype)


def typical(dim: Dim) -> int:
    """Return a size or a stride as if each dynamic factor were large, since a guess may be far off."""
    if not isinstance(dim, Expr):
        return abs(dim)
    return sum(abs(factor) * _LARGE ** len(atoms) for atoms, factor in dim.terms.items())


def _cost_per_element(views: Sequence[View], axis: int, lanes: int, term: Term) -> float:
    size = max(1, typical(views[0].shape[axis]))
    width = min(size, lanes)

    def access(view: View) -> float:
        if any(lookup.indices.varies_along(axis) for lookup in view.lookups):
            return (1.0 if view.gathers_from_run(axis) and view.dtype.itemsize == 4 else 3.0) * width
        stride = view.strides[axis]
        if stride in (0, 1):
            return 1.0
        return 3.0 if isinstance(stride, int) and abs(stride) <= 4 else 1.5 * width

    is_transposable = any(stride == 1 for stride in views[0].strides)
    target = 1.0 if views[0].strides[axis] in (0, 1) else 4.0 if is_transposable else 1.5 * width
    per_vector = target + sum(map(access, views[1:])) + scalars.cost(term) / 2 + 1
    return -(-size // lanes) * per_vector / size
