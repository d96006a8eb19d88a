"""Computing only the rows that are used, such as a language model's logits at the last position."""

from __future__ import annotations

from nnjit.compiler.graph import Dim, Graph, Node, Value
from nnjit.compiler.ops.blockwise import BlockMatMul
from nnjit.compiler.ops.elementwise import Map
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.movement import Slice
from nnjit.compiler.ops.reduction import AlongAxes
from nnjit.compiler.optimize.driver import Declined, Outcome, rule
from nnjit.compiler.optimize.matching import is_private, producer, view_of

_FARTHEST_MATMUL = 12


def _operands_by_row(node: Node, axes: set[int]) -> list[bool] | None:
    """Return which inputs share the result's indices on these `axes`, if `node` treats each index apart."""
    match node.op:
        case Map(axes=joined) | AlongAxes(axes=joined) if axes.isdisjoint(joined):
            return [True] * len(node.inputs)
        case BlockMatMul():
            return [True] + [False] * (len(node.inputs) - 1)
        case MatMul() if node.inputs[1].rank == 2:
            return [True, False]
    return None


def _follows_matmul(graph: Graph, value: Value, axes: set[int]) -> bool:
    """Whether row-wise work leads from a matmul to `value`. Without one, there is little to save."""
    frontier = [value]
    for current in frontier:
        node = producer(current, Map, AlongAxes, MatMul, BlockMatMul)
        if (
            node
            and current.rank == value.rank
            and not graph.is_output(current)
            and _operands_by_row(node, axes)
        ):
            if isinstance(node.op, MatMul | BlockMatMul):
                return True
            frontier += node.inputs if len(frontier) < _FARTHEST_MATMUL else ()
    return False


def _same_rows(operand: Value, whole: Value, rows: Slice) -> Value:
    """Return the part of `operand` that meets the slice of `whole`. Axes that broadcast stay as they are."""
    parts: list[tuple[Dim, int, Dim]] = [(0, 1, size) for size in operand.shape]
    for axis in range(-operand.rank, -1):
        if operand.shape[axis] == whole.shape[axis]:
            parts[axis] = rows.starts[axis], rows.steps[axis], rows.shape[axis]
    if parts == [(0, 1, size) for size in operand.shape]:
        return operand
    starts, steps, shape = zip(*parts, strict=True)
    return Slice.of(operand, starts=starts, steps=steps, shape=shape)


@rule(Slice)
def slice_rows_first(graph: Graph, node: Node, op: Slice) -> Outcome:
    """The slices that reach a residual by two ways merge as duplicates, and then go on together."""
    (whole,) = node.inputs
    axes = {
        a for a, size in enumerate(whole.shape) if (op.starts[a], op.steps[a], op.shape[a]) != (0, 1, size)
    }
    if not (source := whole.producer) or whole.rank - 1 in axes or 0 in op.shape or view_of(node.output):
        return None
    if not _follows_matmul(graph, whole, axes) or not (by_row := _operands_by_row(source, axes)):
        return None
    if not is_private(graph, whole):
        return Declined("the other rows are needed too")
    pairs = zip(source.inputs, by_row, strict=True)
    return source.op.apply(*(_same_rows(x, whole, op) if is_cut else x for x, is_cut in pairs))[0]
