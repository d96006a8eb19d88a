"""Puts rows in lexical order by a merge sort, whose comparisons stop at the first difference."""

from __future__ import annotations

from typing import Any

import numpy as np

from nnjit.compiler.cpu.kernel import KernelBuilder, Tensor
from nnjit.compiler.cpu.lowering import CpuLowering
from nnjit.compiler.cpu.sort import Sorter
from nnjit.compiler.graph import Dim, Graph, Node, is_float
from nnjit.compiler.llvm.index import Size, less, smaller
from nnjit.compiler.llvm.memory import Words
from nnjit.compiler.llvm.vector import I64, Vector
from nnjit.compiler.ops.selection import SortRows
from nnjit.compiler.views import View


def lower_sort_rows(lowering: CpuLowering, op: SortRows, node: Node, graph: Graph) -> None:
    source = lowering.with_dense_rows(lowering.view(node.inputs[0]))
    target = lowering.destination(node.output, dense_rows=True)
    lowering.add_kernel(op.name, 256 * source.shape[0], [target, source], emit_sort_rows, source, target)


def emit_sort_rows(k: KernelBuilder, source: View, target: View) -> Dim:
    rows, count = Tensor(k, source), k.size(source.shape[0])
    keys = Sorter(k, source.dtype, 0, largest=False)
    first, second = (k.variable(k.scratch_tensor(I64, source.shape[0]).at().address) for _ in range(2))
    with k.loop(0, count) as row:
        Words(first)[row] = row
    state: list[Any] = [first, second, k.variable(1)]
    with k.repeat(state) as again:
        runs, merged, length = Words(state[0]), Words(state[1]), state[2]
        with k.loop(0, count, 2 * length) as start:
            middle, end = (smaller(start + n * length, count) for n in (1, 2))
            heads = [k.variable(start), k.variable(middle)]
            with k.loop(start, end, carried=heads) as place:
                left, right = heads
                takes_right = [k.variable(k.select(less(left, middle), 0, 1))]
                with k.when(less(k.select(less(left, middle), right, end), end), takes_right):
                    takes_right[0] = k.variable(_is_before(k, keys, rows, runs[right], runs[left]))
                merged[place] = runs[k.select(less(0, takes_right[0]), right, left)]
                heads[:] = k.variable(left + 1 - takes_right[0]), k.variable(right + takes_right[0])
        state[:] = state[1], state[0], k.variable(2 * length)
        again.append(less(state[2], count))
    with k.loop(0, count) as row:
        Tensor(k, target).at(row).set_word(Words(state[0])[row])
    return 1


def _is_before(k: KernelBuilder, keys: Sorter, rows: Tensor, one: Size, other: Size) -> Size:
    """Return 1 if row `one` comes before row `other`, and otherwise 0."""
    dtype, width = rows.view.dtype, k.size(rows.view.shape[1])
    stored = np.dtype(f"i{dtype.itemsize}") if is_float(dtype) else dtype

    def both(column: Size, lanes: int) -> list[Vector]:
        return [keys.keys_of(rows.at(row, column).load(stored, lanes)) for row in (one, other)]

    state: list[Any] = [
        k.variable(0),
        k.variable(0),
    ]  # the columns that are known to be equal, and the answer
    for lanes in (keys.lanes, 1):
        with k.when(less(state[0] + lanes - 1, width), state), k.repeat(state) as again:
            a, b = both(state[0], lanes)
            differs = a.binary("ne", b).any()
            column = k.variable(state[0] + k.select(differs, 0, lanes))
            state[:] = column, k.variable(k.select(a.binary("lt", b).any(), 1, 0))
            again.append(less(k.select(differs, width, column + lanes - 1), width))
    answer: Size = state[1]
    return answer
