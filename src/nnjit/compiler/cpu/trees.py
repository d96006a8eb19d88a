"""Tree ensembles as one kernel. The trees are data, so that a thousand compile as quickly as one.

It finds leaves in two ways, neither of which branches on data or needs a gather:

- A walk takes one row down one tree, with four loads and a comparison for each step. Each step waits for the
  one before it, so several walks are interleaved.
- A sweep has rows along the lanes and visits every split of a tree, where it moves on the rows that stand at
  that split. It is several times quicker if the trees are small and there are rows to fill the vectors.
"""

from __future__ import annotations

import functools

import numpy as np

from nnjit.compiler.cpu import scalars
from nnjit.compiler.cpu.elementwise import LoopNest
from nnjit.compiler.cpu.kernel import KernelBuilder, Machine, Tensor
from nnjit.compiler.cpu.lowering import CpuLowering
from nnjit.compiler.cpu.tree_table import FIRST, KEY, MEMBERS, SECOND, TARGET, THRESHOLD, VALUES, TreeTable
from nnjit.compiler.graph import Dim, DType, Graph, Node, Origin, TensorType, dims
from nnjit.compiler.llvm.index import Size, bitwise, divide, is_below, less
from nnjit.compiler.llvm.memory import Pointer
from nnjit.compiler.llvm.vector import Vector
from nnjit.compiler.ops.terms import Term, call, input_term, literal
from nnjit.compiler.ops.trees import IDENTITIES, Forest, TreeEnsemble
from nnjit.compiler.program import THREADS
from nnjit.compiler.views import View

TOTAL = np.dtype(np.float64)

_WALKS = 10
_MOST_UNROLLED_STEPS = 8
_LONGEST_LIKELY_WALK = 14
_VECTORS_IN_SWEEP = 4
_STEPS_PER_TASK = 3000
_MOST_PARTS = 32
_MOST_PARTIAL_TOTALS = 1 << 16


def lower_trees(lowering: CpuLowering, op: TreeEnsemble, node: Node, graph: Graph) -> None:
    x, *tables = node.inputs
    rows = x.shape[0]
    kernel = TreeKernel(lowering.machine, op, Forest(*(table.array for table in tables)), rows)
    table, parts = kernel.table, kernel.parts
    keys = View.temporary(TensorType(table.word, (rows, len(table.keys.features))))
    for term, sources, columns in table.keys.maps(
        lowering.in_memory(lowering.view(x)), keys, Origin(node.name, op.name)
    ):
        lowering.emit_map(term, (), sources, columns)
    target = lowering.destination(node.output).broadcast((1, rows, op.targets))
    totals = target if parts == 1 else View.temporary(TensorType(TOTAL, (parts, rows, op.targets)))
    lowering.add_kernel(op.name, rows * kernel.steps, [totals, keys, kernel.words], kernel.emit, keys, totals)
    if parts != 1:
        reduction = {"add": "sum", "min": "minimum", "max": "maximum"}[op.aggregate]
        lowering.emit_map(call(reduction, input_term(0, TOTAL)).cast(target.dtype), (0,), [totals], target)


def trees_reason(op: TreeEnsemble, node: Node) -> str | None:
    words = 5 * (node.inputs[2].size + node.inputs[-1].size)
    return None if words < 2**31 else "the trees have too many nodes"


class TreeKernel:
    """A task takes a block of rows through one part of the trees."""

    def __init__(self, machine: Machine, op: TreeEnsemble, forest: Forest, rows: Dim) -> None:
        self.op, trees = op, len(forest.roots)
        self.table = table = TreeTable(forest, min(_WALKS, trees), IDENTITIES[op.aggregate])
        self.steps = trees * min(max(len(table.levels), 1), _LONGEST_LIKELY_WALK)
        """About how many it takes to walk one row."""
        self.lanes = machine.target.vector_bytes // table.word.itemsize
        self.words, self.roots = View.of_array(table.words), View.of_array(table.roots)

        # The parts decide the order of the sums, so they must not depend on the number of threads.
        most = max(1, min(_MOST_PARTS, len(table.roots), self.steps // _STEPS_PER_TASK))
        affordable = _MOST_PARTIAL_TOTALS // dims.maximum(rows * op.targets, 1)
        self.parts = dims.maximum(dims.minimum(most, affordable), 1) if most > 1 else 1

        # A split costs a vector of rows what two steps cost one row. Each part also transposes the keys.
        budget = (self.steps - most * len(table.keys.features) // 2) * self.lanes // 2
        has_rows = not isinstance(rows, int) or rows >= self.lanes
        lists = table.splits_by_tree(budget) if has_rows else None
        self.sweep = lists and (View.of_array(lists[0]), View.of_array(lists[1]))

    def emit(self, k: KernelBuilder, keys: View, target: View) -> Dim:
        """`target` is [parts, rows, targets]. Returns the number of tasks."""
        rows, block = keys.shape[0], self._block(k.machine, keys)
        blocks = dims.ceil_div(rows, block)
        part, number = k.task_indices([self.parts, blocks])
        start = k.dim(number) * block
        count = rows if blocks == 1 else dims.minimum(block, rows - start)
        totals = _scratch(k, TOTAL, block, self.op.targets).narrow(0, 0, count)
        _map(k, literal(IDENTITIES[self.op.aggregate], TOTAL), [], totals)

        first, last = (divide(i * len(self.table.roots), k.size(self.parts))[0] for i in (part, part + 1))
        task = _Task(k, self, keys.narrow(0, start, count), totals, (first, last))
        swept = divide(k.size(count), self.lanes)[0] * self.lanes if self.sweep else 0
        for row, height in k.pieces(swept, [_VECTORS_IN_SWEEP * self.lanes, self.lanes]):
            task.sweep(row, height)
        task.walk(swept, k.size(count) - swept)

        _map(
            k,
            input_term(0, TOTAL).cast(target.dtype),
            [totals],
            target.item(k.dim(part)).narrow(0, start, count),
        )
        return self.parts * blocks

    def _block(self, machine: Machine, keys: View) -> Dim:
        """The rows of a task. The more there are, the fewer times the trees are read."""
        rows, columns = keys.shape
        most = (
            machine.caches.l2 // 4 // (int(columns) * keys.dtype.itemsize + self.op.targets * TOTAL.itemsize)
        )
        wanted = dims.ceil_div(dims.minimum(4 * THREADS, 8 * THREADS - 7), self.parts)  # One, for one thread.
        even = dims.maximum(dims.ceil_div(rows, wanted), -(-_STEPS_PER_TASK // self.steps))
        return dims.round_up(
            dims.minimum(even, max(most, 1)), _VECTORS_IN_SWEEP * self.lanes if self.sweep else 1
        )


class _Task:
    def __init__(
        self, k: KernelBuilder, kernel: TreeKernel, keys: View, totals: View, groups: tuple[Size, Size]
    ) -> None:
        self.k, self.kernel, self.table, self.groups = k, kernel, kernel.table, groups
        self.keys, self.totals, self.roots = Tensor(k, keys), Tensor(k, totals), Tensor(k, kernel.roots)
        self.word, self.signed = self.table.word, np.dtype(f"i{self.table.word.itemsize}")
        self.origin = k.pointer(kernel.words) + self.table.first_leaf * self.word.itemsize
        self.trees = self.table.roots.shape[1]
        """How many there are in a group."""

    def walk(self, start: Size, count: Size) -> None:
        """Too few trees to fill the walks take several rows at once."""
        k, trees, height = self.k, self.trees, len(self.table.levels)
        with k.loop(*self.groups) as group:
            for row, rows in k.pieces(count, sorted({_WALKS // trees, 1}, reverse=True)):
                nodes: list[Size] = [self.roots.at(group, i % trees).word() for i in range(trees * rows)]
                keys = [self.keys.at(start + row + i // trees) for i in range(len(nodes))]
                if height <= _MOST_UNROLLED_STEPS:
                    for _ in range(height):
                        nodes = [*map(self._step, nodes, keys)]
                else:
                    with k.repeat(nodes) as again:
                        nodes[:] = map(self._step, [*map(self._step, nodes, keys)], keys)
                        again.append(less(functools.reduce(functools.partial(bitwise, "or"), nodes), 0))
                for i in range(rows):
                    self._add(nodes[i * trees : (i + 1) * trees], start + row + i)

    def sweep(self, start: Size, rows: int) -> None:
        k, word, trees = self.k, self.word, self.trees
        splits, bounds = (Tensor(k, view) for view in self.kernel.sweep or ())
        keys, leaves = (Tensor(k, _scratch(k, word, n, rows)) for n in (self.keys.view.shape[1], trees))
        _map(
            k,
            input_term(0, word),
            [self.keys.view.narrow(0, k.dim(start), rows).transpose((1, 0))],
            keys.view,
        )
        with k.loop(*self.groups) as group:
            with k.loop(0, trees) as tree:
                at = [self.roots.load([group, tree], 1).cast(word).splat(rows)]
                begin, end = (bounds.at(group * trees + tree + i).word() for i in (0, 1))
                with k.loop(begin, end, carried=at) as index:
                    split = splits.load([index], 1)
                    node = split.lane(0)
                    key = (keys.at() + self._field(node, KEY).lane(0) * rows).load(word, rows)
                    if self.table.has_sets:
                        key = key.binary("and", self._field(node, MEMBERS).splat(rows))
                    threshold, first, second = (
                        self._field(node, i).splat(rows) for i in (THRESHOLD, FIRST, SECOND)
                    )
                    child = threshold.binary("lt", key).where(second, first)
                    at[0] = at[0].binary("eq", split.cast(word).splat(rows)).where(child, at[0])
                leaves.store([tree, 0], at[0])
            with k.loop(0, rows) as row:
                self._add([leaves.load([tree, row], 1).lane(0) for tree in range(trees)], start + row)

    def _field(self, node: Size, index: Size, dtype: DType | None = None, lanes: int = 1) -> Vector:
        return (self.origin + (node + index) * self.word.itemsize).load(dtype or self.word, lanes)

    def _step(self, node: Size, keys: Pointer) -> Size:
        key = (keys + self._field(node, KEY).lane(0)).load(self.word, 1).lane(0)
        key = bitwise("and", key, self._field(node, MEMBERS).lane(0)) if self.table.has_sets else key
        # The sum gets a register of its own, so that it is an add with carry.
        shifted = self.k.variable(node + is_below(self._field(node, THRESHOLD).lane(0), key))
        return self._field(shifted.renamed(shifted.register), FIRST, self.signed).lane(0)

    def _add(self, leaves: list[Size], row: Size) -> None:
        """Combine the values of `leaves` with the row's totals."""
        op, width = self.kernel.op, self.table.forest.values.shape[1]
        combine = functools.partial(scalars.apply, op.aggregate)
        for together in [leaves] if width == op.targets else [[leaf] for leaf in leaves]:
            target = 0 if width == op.targets else self._field(together[0], TARGET).lane(0)
            for at, lanes in self.k.pieces(width, [self.k.target.vector_bytes // TOTAL.itemsize]):
                values = [
                    self._field(leaf, VALUES + at, self.table.dtype, lanes).cast(TOTAL) for leaf in together
                ]
                total = self.totals.load([row, target + at], lanes)
                self.totals.store([row, target + at], combine(total, functools.reduce(combine, values)))


def _scratch(k: KernelBuilder, dtype: DType, *shape: Dim) -> View:
    type = TensorType(dtype, shape)
    return View.dense(k.scratch(type.nbytes), type)


def _map(k: KernelBuilder, term: Term, sources: list[View], target: View) -> None:
    LoopNest.plan(term, (), sources, target, k.target.lanes).emit(k)
