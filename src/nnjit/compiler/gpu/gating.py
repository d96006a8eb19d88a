"""A gate and the matmul that it multiplies become one matmul, so that the gate never reaches memory."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnjit.compiler.gpu.scalars import F32
from nnjit.compiler.graph import Array, Graph, Node, TensorType, Value
from nnjit.compiler.ops.fused import Fused, core_of
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.movement import concat, reshape, unsqueeze
from nnjit.compiler.ops.terms import Term, input_term
from nnjit.compiler.optimize.driver import Outcome, rule
from nnjit.compiler.optimize.matching import is_private

PAIR = np.dtype(np.uint64)
"""The bits of two float32 sums. The first is in the low half."""


@dataclass(frozen=True)
class PairedMatMul(MatMul):
    """A matmul each of whose results is the `PAIR` of two neighbouring columns."""

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        *rows, columns = super().infer(a, b).shape
        return TensorType(PAIR, (*rows, columns // 2))

    def reference(self, a: Array, b: Array) -> Array:
        return super().reference(a, b).astype(F32).view(PAIR)


@rule(Fused)
def pair_with_gate(graph: Graph, node: Node, op: Fused) -> Outcome:
    """Take in an operand of the epilogue that is a matmul of the same input."""
    if not has_weights(node):
        return None
    x, w, *operands = node.inputs
    gate = next((y.producer for y in operands if _is_sibling(y, node) and is_private(graph, y)), None)
    if not gate:
        return None
    own, other = halves_of(input_term(0, PAIR))
    kept = [*dict.fromkeys(y for y in (*operands, *gate.inputs[2:]) if y is not gate.output)]
    terms = {y: input_term(i, y.dtype) for i, y in enumerate(kept, 1)}
    if isinstance(gate.op, Fused):
        other = gate.op.epilogue.substitute(dict(enumerate([other, *(terms[y] for y in gate.inputs[2:])])))
    term = op.epilogue.substitute(dict(enumerate([own, *(terms.get(y, other) for y in operands)])))
    weights = reshape(concat([unsqueeze(y, 2) for y in (w, gate.inputs[1])], 2), (w.shape[0], 2 * w.shape[1]))
    return Fused.of(x, weights, *kept, core=PairedMatMul(), arity=2, epilogue=term)


def halves_of(pair: Term) -> list[Term]:
    return [half.cast(np.uint32).bitcast(F32) for half in (pair, pair >> 32)]


def has_weights(node: Node) -> bool:
    """Return whether it is a plain matmul by a constant float32 matrix, with or without an epilogue."""
    if core_of(node) != MatMul():
        return False
    w = node.inputs[1]
    return w.is_constant and w.rank == 2 and w.dtype == F32 and w.size != 0


def _is_sibling(value: Value, node: Node) -> bool:
    other = value.producer
    if not other or not has_weights(other):
        return False
    return other.inputs[0] is node.inputs[0] and other.inputs[1].shape == node.inputs[1].shape
