"""The end of every kernel: bias, activation, residual or requantisation, and the store."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from nnjit.compiler.cpu import scalars, subnormals
from nnjit.compiler.cpu.kernel import LINE, KernelBuilder, Tensor
from nnjit.compiler.epilogue import Epilogue
from nnjit.compiler.llvm.index import Size, smaller
from nnjit.compiler.llvm.vector import Vector
from nnjit.compiler.ops.terms import Term

_LONGEST_UNROLLED = 8
_IN_FLIGHT = 6  # vectors at a time, which hides the latency of a long term and still fits the registers


class EpilogueWriter:
    """An epilogue inside a kernel. A result's lanes run along the last axis, from the given indices on."""

    def __init__(self, k: KernelBuilder, epilogue: Epilogue) -> None:
        self.k, self.term = k, scalars.printable(epilogue.term, k.target)
        self.target, *self.operands = (Tensor(k, view) for view in epilogue.views)
        self._is_long = scalars.cost(epilogue.term) > _LONGEST_UNROLLED
        self._keeps_subnormals = subnormals.matter_in_epilogue(epilogue.term)

    def finish(self, results: Sequence[tuple[Sequence[Size], Vector]]) -> list[Vector]:
        """The values to store. They are computed side by side, one function after the other."""
        known: list[dict[Term, Vector]] = [{} for _ in results]
        for term in self.term.walk():
            for (indices, result), done in zip(results, known, strict=True):
                scalars.evaluate(self.k, term, result.lanes, partial(self._input, indices, result), done)
        return [scalars.to_stored(done[self.term], self.term.dtype) for done in known]

    def write(self, *results: tuple[Sequence[Size], Vector]) -> None:
        with self.k.keeping_subnormals(self._keeps_subnormals):
            for (indices, _), value in zip(results, self.finish(results), strict=True):
                self.target.store(indices, value)

    def write_tile(self, place: Callable[[Size], Sequence[Size]], rows: Sequence[Vector]) -> None:
        """Finish a tile's `rows`. A long term goes in a loop, which saves code and spills."""
        with self.k.keeping_subnormals(self._keeps_subnormals):
            self._write_tile(place, rows)

    def _write_tile(self, place: Callable[[Size], Sequence[Size]], rows: Sequence[Vector]) -> None:
        k, first = self.k, rows[0]
        vectors = -(-first.lanes * first.dtype.itemsize // k.target.vector_bytes)
        rounds = -(-len(rows) // max(1, _IN_FLIGHT // vectors)) if self._is_long else len(rows)
        if not self._is_long or rounds == 1:
            for group in [range(len(rows))] if self._is_long else [[i] for i in range(len(rows))]:
                self.write(*((place(i), rows[i]) for i in group))
            return
        size, together = vectors * k.target.vector_bytes, -(-len(rows) // rounds)
        for i, row in enumerate(rows):
            (k.spill + i * size).store(row)
        with k.loop(0, len(rows), together) as start:
            start = start if len(rows) % together == 0 else smaller(start, len(rows) - together)
            chosen = [start + i for i in range(together)]
            self.write(*((place(i), (k.spill + i * size).load(first.dtype, first.lanes)) for i in chosen))

    def prefetch(self, indices: Sequence[Size], lanes: int) -> None:
        """Fetch what finishing these lanes will touch, unless it is near already."""
        for tensor in (self.target, *self.operands):
            if self.k.is_far(tensor.view) and tensor.view.varies_along(tensor.view.rank - 2):
                for offset in range(0, lanes * tensor.element.itemsize, LINE):
                    (tensor.at(*indices) + offset).prefetch()

    def _input(self, indices: Sequence[Size], result: Vector, index: int) -> Vector:
        return self.operands[index - 1].load(indices, result.lanes) if index else result
