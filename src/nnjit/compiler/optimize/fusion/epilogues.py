"""Element-wise work after a convolution, a matmul or a pool becomes its epilogue."""

from __future__ import annotations

from nnjit.compiler.graph import Graph, Node, Op
from nnjit.compiler.ops.blockwise import BlockMatMul
from nnjit.compiler.ops.elementwise import Map
from nnjit.compiler.ops.fused import Fused
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.terms import input_term
from nnjit.compiler.ops.windows import Conv, Pool
from nnjit.compiler.optimize.driver import Outcome, rule
from nnjit.compiler.optimize.fusion.composing import Group, compose, is_widening
from nnjit.compiler.optimize.matching import stretches


def _is_better_left(graph: Graph, node: Node) -> bool:
    """Readers that can widen by themselves should find the narrow tensor in memory."""
    wide = node.output

    def widens(reader: Node) -> bool:
        if isinstance(reader.op, Fused):
            return wide not in reader.inputs[: reader.op.arity]
        return isinstance(reader.op, Map)

    return is_widening(node) and all(map(widens, wide.uses)) and not graph.is_output(wide)


@rule(BlockMatMul, Conv, MatMul, Pool)
def attach_epilogue(graph: Graph, node: Node, op: Op) -> Outcome:
    """Applied from the outputs back, so that the later of two cores gets the sum of both."""
    group, inner, end = Group(), node.output, None
    for stretch in stretches(graph, inner):
        if not all(map(group.try_add, stretch)):
            break
        if not _is_better_left(graph, stretch[-1]):
            end = stretch[-1].output
    if end is None:
        return None
    term, (_, *operands) = compose(input_term(0, end.dtype), [end], group.members, [inner])
    return {end: Fused.of(*node.inputs, *operands, core=op, arity=len(node.inputs), epilogue=term)}
