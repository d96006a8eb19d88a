"""Block-quantised weights keep their own operators where a kernel reads them, and are decoded elsewhere."""

from __future__ import annotations

from dataclasses import replace

from nnjit.compiler.graph import Graph, Node
from nnjit.compiler.ops.blockwise import BlockMatMul, GatherBlocks
from nnjit.compiler.optimize.driver import Outcome, Rule, rule
from nnjit.types import Precision


@rule(BlockMatMul, GatherBlocks)
def decode_blocks(graph: Graph, node: Node, op: BlockMatMul | GatherBlocks) -> Outcome:
    return op.decompose(*node.inputs)


@rule(BlockMatMul)
def multiply_in_float(graph: Graph, node: Node, op: BlockMatMul) -> Outcome:
    return None if op.may_round else op.decompose(*node.inputs)


@rule(BlockMatMul)
def allow_rounding(graph: Graph, node: Node, op: BlockMatMul) -> Outcome:
    return None if op.may_round else replace(op, may_round=True).apply(*node.inputs)[0]


def rules(has_kernels: bool, precision: Precision | None) -> list[Rule]:
    if not has_kernels:
        return [decode_blocks]
    return [allow_rounding if precision == "int8" else multiply_in_float]
