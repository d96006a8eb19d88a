"""Multiplies a long depth in parts, so that rows and panels stay in cache. The sums wait in scratch."""

from __future__ import annotations

import math
from dataclasses import replace

from nnjit.compiler.cpu.kernel import KernelBuilder
from nnjit.compiler.cpu.matmul import MatMulKernel, Tile, each_run, words_in
from nnjit.compiler.graph import Dim, dims
from nnjit.compiler.llvm.index import Size, divide, less, smaller
from nnjit.compiler.llvm.memory import Pointer
from nnjit.compiler.llvm.vector import Vector

_GRANULE = 16  # words: a cache line, and more than any instruction takes at once


def emit_in_parts(
    k: KernelBuilder, whole: MatMulKernel, words: int, most_rows: Dim, most_columns: Dim
) -> None:
    """Emit the matmul with up to about so many `words` of its depth, which is static, at a time."""
    rows, columns, walk = whole.rows, whole.columns, whole.rows.walk
    sums = k.scratch_tensor(
        whole.arithmetic.sums, dims.ceil_div(most_columns, columns.panel), most_rows, columns.panel
    )
    counts, depth = [count for count, _ in walk if isinstance(count, int)], words_in(walk)
    level = next(n for n in range(len(walk)) if math.prod(counts[n + 1 :]) <= words)
    count, stride, inner = counts[level], walk[level][1], math.prod(counts[level + 1 :])
    length = math.ceil(count / math.ceil(count * inner / words))
    length = min(length + -length % _GRANULE, count) if inner == 1 else length
    with each_run(k, walk[: level + 1]) as run, k.loop(0, count, length) as start:
        used = length if count % length == 0 else smaller(count - start, length)
        first = (run.position + start) * inner
        end = first + used * inner

        def row_start(line: Size, row: Size) -> Pointer:
            return rows.start(line, row) + (run.offset + start * stride)

        def place(tile: Tile, row: int) -> list[Size]:
            return [divide(tile.column, columns.panel)[0], tile.line * rows.count + tile.row + row, 0]

        def begin(tile: Tile) -> None:
            with k.when(less(depth - 1, end)):
                whole.begin(tile)

        def finish(tile: Tile, results: list[Vector]) -> None:
            with k.when(less(0, first), results):
                results[:] = [x + sums.load(place(tile, i), x.lanes) for i, x in enumerate(results)]
            with k.when(less(end, depth)):
                for i, total in enumerate(results):
                    sums.store(place(tile, i), total)
            with k.when(less(depth - 1, end)):
                whole.finish(tile, results)

        part = replace(rows, start=row_start, walk=[(used, stride), *walk[level + 1 :]])
        own = replace(columns, part=(first, depth))
        replace(whole, rows=part, columns=own, finish=finish, begin=begin).emit(k)
