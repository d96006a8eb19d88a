"""Non-maximum suppression. A task takes one class of one image at a time.

Often a few of the best candidates yield all the boxes that are wanted. So only a *window* of the best is
sorted, and it grows when it runs out. One box is compared with others that lie along the lanes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nnjit.compiler.cpu import scalars
from nnjit.compiler.cpu.kernel import KernelBuilder, Tensor
from nnjit.compiler.cpu.lowering import CpuLowering
from nnjit.compiler.cpu.sort import Sorter
from nnjit.compiler.graph import Dim, Graph, Node, dims
from nnjit.compiler.llvm.index import Size, count_bits, divide, equals, less
from nnjit.compiler.llvm.memory import Pointer
from nnjit.compiler.llvm.shuffles import fold
from nnjit.compiler.llvm.vector import F32, I32, Vector
from nnjit.compiler.ops.detection import NO_SCORE, NonMaxSuppression
from nnjit.compiler.ops.terms import call, input_term
from nnjit.compiler.views import View

_GROWTH = 4
_FIELDS = 5
"""A box is its top, left, bottom, right and area."""


def lower_suppression(lowering: CpuLowering, op: NonMaxSuppression, node: Node, graph: Graph) -> None:
    boxes, scores, *settings = map(lowering.view, node.inputs)
    sources = [
        lowering.in_memory(boxes),
        lowering.with_dense_rows(scores),
        *map(lowering.in_memory, settings),
    ]
    targets = [lowering.destination(value, dense_rows=True) for value in node.outputs]
    flops = scores.type.size * dims.minimum(op.most, 32)
    lowering.add_kernel(op.name, flops, [*targets, *sources], emit_suppression, op, sources, targets)


def emit_suppression(
    k: KernelBuilder, op: NonMaxSuppression, sources: Sequence[View], targets: Sequence[View]
) -> Dim:
    images, classes, count = sources[1].shape
    first, last, tasks = k.task_range(images * classes, count + 64 * op.most)
    with k.keeping_subnormals(), k.loop(first, last) as number:
        _Row(k, op, sources, targets, divide(number, k.size(classes))).emit()
    return tasks


class _Row:
    """One class of one image."""

    def __init__(
        self,
        k: KernelBuilder,
        op: NonMaxSuppression,
        sources: Sequence[View],
        targets: Sequence[View],
        row: tuple[Size, Size],
    ) -> None:
        self.k, self.op, self.row, self.lanes = k, op, row, k.target.lanes
        self.boxes, self.scores, *settings = (Tensor(k, view) for view in sources)
        self.limit, self.least, *self.decay = (x.load([], 1) for x in settings)
        self.indices, self.chosen = (Tensor(k, view) for view in targets)
        count = sources[1].shape[2]
        self.count, self.most = k.size(count), k.size(op.most)
        self.sorter = Sorter(k, F32, count, largest=True)
        room = (count if self.decay else dims.minimum(count, op.most)) + self.lanes
        self.rivals, self.current = k.scratch_tensor(F32, _FIELDS, room), k.scratch_tensor(F32, room)

    def emit(self) -> None:
        k, sorter = self.k, self.sorter
        key = sorter.keys_of(self.least).lane(0)
        bar = k.select(equals(key, sorter.worst), -sorter.worst, key - 1)
        candidates = sorter.read(self.scores.at(*self.row), self.count, bar)
        state: list[Any] = [k.variable(0), k.variable(0), k.variable(2 * self.most + self.lanes)]
        with k.when(less(0, candidates), state), k.repeat(state) as again:
            kept, seen, window = state
            window = k.select(less(candidates, _GROWTH * window), candidates, window)
            items = sorter.select(window, bar, candidates)
            if self.decay:
                kept = self._choose_softly(items, window, candidates)
            else:
                kept = self._choose(items, seen, window, kept)
            state[:] = map(k.variable, [kept, window, _GROWTH * window])
            again.append(less(k.select(less(kept, self.most), window, candidates), candidates))
        for at, lanes in k.pieces(self.most - state[0], [self.lanes, 1]):
            self._write(state[0] + at, k.full(-1, I32, lanes), k.full(NO_SCORE, F32, lanes))

    def _choose(self, items: Pointer, start: Size, end: Size, kept: Size) -> Size:
        """Go on through the candidates in order, and keep each that overlaps none of the `kept`."""
        k = self.k
        state: list[Any] = [k.variable(start), k.variable(kept)]
        with k.repeat(state) as again:
            rank, kept = state
            index = self.sorter.index(items, rank)
            box, at = self._box(index), [k.variable(0)]
            with k.when(less(0, kept), at), k.repeat(at) as searching:
                clashes = self._is_too_much(self._overlaps(box, at[0])).any()
                with k.when(clashes, at):
                    at[0] = k.variable(2**62)
                at[0] = k.variable(at[0] + self.lanes)
                searching.append(less(at[0], kept))
            with k.when(less(at[0], 2**62), state):
                self._store(box, kept)
                self._write(kept, k.splat(index, I32, 1), self.scores.load([*self.row, index], 1))
                state[1] = k.variable(kept + 1)
            state[0] = k.variable(rank + 1)
            again.append(less(k.select(less(state[1], self.most), state[0], end), end))
        result: Size = state[1]
        return result

    def _choose_softly(self, items: Pointer, window: Size, candidates: Size) -> Size:
        """Start afresh, and choose for as long as no candidate outside the window could be the best."""
        k, lanes, current = self.k, self.lanes, self.current
        with k.loop(0, window) as rank:
            index = self.sorter.index(items, rank)
            self._store(self._box(index), rank)
            current.store([rank], self.scores.load([*self.row, index], 1))
        current.store([window], k.full(NO_SCORE, F32, lanes))
        outside = [self.least]
        with k.when(less(window, candidates), outside):
            outside[0] = current.load([window - 1], 1).extreme("max", 0)  # Decay raises a negative score.

        state: list[Any] = [k.variable(0), current.load([0], 1)]
        with k.when(self._may_choose(state[1], outside[0]).any(), state), k.repeat(state) as again:
            kept, best = state
            rank = self._find(best)
            self._write(kept, k.splat(self.sorter.index(items, rank), I32, 1), best)
            current.store([rank], best.like(NO_SCORE))
            best = self._lower_scores([self.rivals.load([i, rank], 1) for i in range(_FIELDS)], window)
            state[:] = k.variable(kept + 1), best
            again.append(less(kept + 1, k.select(self._may_choose(best, outside[0]).any(), self.most, 0)))
        result: Size = state[0]
        return result

    def _may_choose(self, best: Vector, outside: Vector) -> Vector:
        return self.least.binary("lt", best).binary("and", outside.binary("le", best))

    def _find(self, score: Vector) -> Size:
        """Return the first place in the window that has this score."""
        k = self.k
        state: list[Any] = [k.variable(-self.lanes), k.variable(0)]
        with k.repeat(state) as again:
            at = k.variable(state[0] + self.lanes)
            state[:] = at, self.current.load([at], self.lanes).binary("eq", score.splat(self.lanes)).bits()
            again.append(equals(state[1], 0))
        place: Size = state[0] + count_bits("cttz", state[1])
        return place

    def _lower_scores(self, box: Sequence[Vector], window: Size) -> Vector:
        """Apply a chosen box to the window's scores, and return the best of them."""
        k, lanes = self.k, self.lanes
        exp, best = (
            scalars.printable(call("exp", input_term(0, F32)), k.target),
            [k.full(NO_SCORE, F32, lanes)],
        )
        with k.loop(0, window, lanes, best) as at:
            overlaps = self._overlaps(box, at)
            exponents = [self.decay[0].splat(lanes) * overlaps * overlaps]
            scores = self.current.load([at], lanes) * scalars.evaluate(
                k, exp, lanes, exponents.__getitem__, {}
            )
            scores = self.least.splat(lanes).binary("lt", scores).where(scores, NO_SCORE)
            scores = self._is_too_much(overlaps).where(scores.like(NO_SCORE), scores)
            self.current.store([at], scores)
            best[0] = best[0].extreme("max", scores, both_nan=False)
        return fold(best[0], lambda a, b: a.extreme("max", b, both_nan=False))

    def _box(self, index: Size) -> list[Vector]:
        corners = self.boxes.load([self.row[0], index, 0], 4)
        low, high = (corners.first(2).extreme(name, corners.shuffle([2, 3])) for name in ("min", "max"))
        sides = high - low
        return [*(x.shuffle([i]) for x in (low, high) for i in (0, 1)), sides.first(1) * sides.shuffle([1])]

    def _store(self, box: Sequence[Vector], at: Size) -> None:
        """Copies fill the places after it, so that the last vector holds only real boxes."""
        for field, number in enumerate(box):
            self.rivals.store([field, at], number.splat(self.lanes))

    def _overlaps(self, box: Sequence[Vector], at: Size) -> Vector:
        """Return the intersection over union of `box` with a vector of rivals, or 0 if it has none."""
        own, rival = (
            [x.splat(self.lanes) for x in box],
            [self.rivals.load([i, at], self.lanes) for i in range(_FIELDS)],
        )
        height, width = (
            (
                own[i + 2].extreme("min", rival[i + 2], both_nan=False)
                - own[i].extreme("max", rival[i], both_nan=False)
            ).extreme("max", 0)
            for i in (0, 1)
        )
        shared = height * width
        ratios = shared / (own[4] + rival[4] - shared)
        return ratios.like(0).binary("lt", ratios).where(ratios, 0)

    def _is_too_much(self, overlaps: Vector) -> Vector:
        return self.limit.splat(self.lanes).binary("le" if self.op.drops_at_limit else "lt", overlaps)

    def _write(self, place: Size, indices: Vector, scores: Vector) -> None:
        self.indices.store([*self.row, place], indices)
        self.chosen.store([*self.row, place], scores)
