"""Matmuls that read one input become a single wider matmul, as for attention's Q, K and V."""

from __future__ import annotations

from collections.abc import Sequence

from nnjit.compiler.graph import Dim, Graph, Node, Value, constant
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.movement import broadcast, concat, reshape, split
from nnjit.compiler.ops.windows import Conv
from nnjit.compiler.optimize.driver import Declined, Outcome, rule
from nnjit.compiler.optimize.matching import is_elementwise, is_per_channel, stretches, with_constant
from nnjit.compiler.optimize.rules.duplicates import identity
from nnjit.compiler.optimize.weights import is_dequantized, is_stored_narrow

_WIDEST_MERGED_CONV = 16
"""A convolution with more output channels fills its vector registers by itself."""
_MOST_READERS = 32
_DEEPEST_EPILOGUE = 24


def _is_mergeable(node: Node) -> bool:
    w = node.inputs[1]
    if not w.is_constant or is_dequantized(w) or 0 in w.shape:
        return False
    if isinstance(node.op, Conv):
        return node.op.groups == 1 and w.shape[-1] <= _WIDEST_MERGED_CONV
    return w.rank == 2


class _Joiner:
    """Computes values of several branches side by side along the last axis, from the joined matmul."""

    def __init__(self, cores: Sequence[Node]) -> None:
        self.widths: list[Dim] = [core.output.shape[-1] for core in cores]
        weights = concat([core.inputs[1] for core in cores], -1)
        (product,) = cores[0].op.apply(cores[0].inputs[0], weights)
        self.done: dict[tuple[Value, ...], Value | None] = {tuple(core.output for core in cores): product}

    def join(self, values: tuple[Value, ...], depth: int = _DEEPEST_EPILOGUE) -> Value | None:
        if values not in self.done:
            self.done[values] = self._join(values, depth) if depth else None
        return self.done[values]

    def _join(self, values: tuple[Value, ...], depth: int) -> Value | None:
        first = values[0]
        if first.shape[-1:] in ((), (1,)) and all(identity(x) == identity(first) for x in values):
            return first
        if all(x.is_constant and is_per_channel(x) and x.dtype == first.dtype for x in values):
            rows = zip(values, self.widths, strict=True)
            return concat([broadcast(reshape(x, [-1]), [width]) for x, width in rows], 0)
        operands: list[tuple[Value, ...]]
        biased = [with_constant(x, "add") for x in values]
        if any(biased):  # A branch without a bias adds zero.
            operands = [pair or (x, constant(0, x.dtype)) for x, pair in zip(values, biased, strict=True)]
            op = next(x.op for x, pair in zip(values, biased, strict=True) if pair)
        elif all(not x.is_constant and is_elementwise(x.producer) and x.op == first.op for x in values):
            operands, op = [x.producer.inputs for x in values if x.producer], first.op
        else:
            return None
        inputs = [self.join(column, depth - 1) for column in zip(*operands, strict=True)]
        return op.apply(*filter(None, inputs))[0] if op and all(inputs) else None


@rule(MatMul, Conv)
def merge_siblings(graph: Graph, node: Node, op: MatMul | Conv) -> Outcome:
    """Only matmuls with the same epilogue merge, so that none loses its own."""
    x, w = node.inputs
    if not 1 < len(x.uses) <= _MOST_READERS or not _is_mergeable(node):
        return None
    others = [use for use in x.uses if use is not node and use.op == op and use.inputs[1].dtype == w.dtype]
    is_narrow = is_stored_narrow(w)  # Beside wide weights, narrow ones would have to widen.
    if not (others := [y for y in others if _is_mergeable(y) and is_stored_narrow(y.inputs[1]) == is_narrow]):
        return None
    ends = {core: _end_of_epilogue(graph, core) for core in (node, *others)}
    cores = [node, *(other for other in others if _Joiner([node, other]).join((ends[node], ends[other])))]
    joiner, results = _Joiner(cores), tuple(ends[core] for core in cores)
    if len(cores) == 1 or len(set(results)) < len(cores) or not (joined := joiner.join(results)):
        return Declined("its siblings have other epilogues")
    return dict(zip(results, split(joined, -1, joiner.widths), strict=True))


def _end_of_epilogue(graph: Graph, core: Node) -> Value:
    return [core, *(stretch[-1] for stretch in stretches(graph, core.output))][-1].output
