"""Rotary embeddings move into the matmul before them, whose columns then lie beside their partners."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nnjit.compiler.gpu.gating import PAIR, halves_of, has_weights
from nnjit.compiler.graph import Array, Graph, Node, TensorType, Value, constant
from nnjit.compiler.graph.values import dependency_order
from nnjit.compiler.ops.fused import Fused
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.movement import Reshape, Slice, reshape, select, transpose
from nnjit.compiler.ops.terms import Term, call, input_term
from nnjit.compiler.optimize.driver import Declined, Outcome, rule
from nnjit.compiler.optimize.fusion.composing import term_of
from nnjit.compiler.optimize.matching import aligned, is_plain_map
from nnjit.compiler.views import View

_LEAST_HALF = 4
"""Each half of a head is a multiple of this, so that its stores are wide."""


@dataclass(frozen=True)
class RotatedMatMul(MatMul):
    """A matmul whose columns are heads of `half` pairs. Each pair gives an element of both halves of a head.

    The `terms` take the `PAIR`, and the inputs after the weights. Those broadcast to [..., heads, half].
    """

    half: int
    terms: tuple[Term, Term]

    def infer(self, a: TensorType, b: TensorType, *operands: TensorType) -> TensorType:
        return TensorType(self.terms[0].dtype, super().infer(a, b).shape)

    def reference(self, a: Array, b: Array, *operands: Array) -> Array:
        sums = super().reference(a, b).astype(np.float32)
        pairs = sums.view(PAIR).reshape(*sums.shape[:-1], -1, self.half)
        return np.stack([term.evaluate([pairs, *operands]) for term in self.terms], -2).reshape(sums.shape)


@rule(MatMul, Fused)
def fuse_rotations(graph: Graph, node: Node, op: MatMul | Fused) -> Outcome:
    """Take in the `Map` nodes that mix the halves of the first heads, all in one way."""
    if not has_weights(node):
        return None
    y, (x, w, *extras) = node.output, node.inputs
    views = dict(_views(y, View.temporary(y.type.with_shape(y.shape[-1:])), y.rank - 1))
    readers = dict.fromkeys(use for value in views for use in value.uses if use.outputs[0] not in views)
    turns = {use: own for use in readers if (own := _turned(use, views))}
    if not turns:
        return None
    first, half = next(iter(turns)), int(next(iter(turns.values())).shape[-1])
    forms = {
        (use.op, *(_role(v, own, views) for v in use.inputs), own.shape[-1]) for use, own in turns.items()
    }
    spans = sorted((int(views[own].offset), int(views[own].type.size)) for own in turns.values())
    end = sum(size for _, size in spans)
    is_tiled = [start for start, _ in spans] == [sum(n for _, n in spans[:i]) for i in range(len(spans))]
    if len(forms) > 1 or not is_tiled or half % _LEAST_HALF or y.shape[-1] % (2 * half):
        return Declined("its first heads do not all turn in one way")
    exposed = (v for v in views if graph.is_output(v) or any(x in readers and x not in turns for x in v.uses))
    if any(_lowest(views[value]) < end for value in exposed):
        return Declined("another node reads the heads before they turn")
    tables = [v for v in first.inputs if v not in views]
    if node in dependency_order([v.producer for v in tables if v.producer], lambda v: v.is_constant):
        return Declined("the angles depend on the heads")

    heads, operands = int(y.shape[-1]) // (2 * half), _Operands()
    plain = [*halves_of(input_term(0, PAIR))]
    if isinstance(op, Fused):
        split = [
            reshape(v, (*v.shape[:-1], *((heads, 2, half) if v.shape[-1:] not in ((), (1,)) else (1, 1, 1))))
            for v in extras
        ]
        plain = [
            op.epilogue.substitute(dict(enumerate([plain[i], *operands.of(split, i)]))) for i in range(2)
        ]
    terms, is_turned = [], constant(np.arange(heads)[:, None, None] * 2 * half < end)
    for side in range(2):
        known = dict(zip(tables, operands.of(tables, side), strict=True))
        inputs = (known.get(v) or plain[side if v is turns[first] else 1 - side] for v in first.inputs)
        term = term_of(first).substitute(dict(enumerate(inputs)))
        if end < y.shape[-1]:
            term = call("where", *operands.of([is_turned], side), term, plain[side])
        terms.append(term)
    paired = reshape(transpose(reshape(w, (w.shape[0], heads, 2, half)), (0, 1, 3, 2)), w.shape)
    turned = RotatedMatMul.of(x, paired, *operands.values, half=half, terms=tuple(terms))
    return {y: turned} | {use.output: own for use, own in turns.items()}


class _Operands:
    """Collects halves of values of [..., 2, half]. Halves that differ at most in their sign load once."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self._terms: dict[tuple[Value, int], Term] = {}

    def of(self, values: Sequence[Value], side: int) -> list[Term]:
        return [self._half(x, side) for x in values]

    def _half(self, x: Value, side: int) -> Term:
        whole = reshape(x, aligned(x.shape, max(x.rank, 2)))
        if side and whole.shape[-2] == 1:
            return self._half(x, 0)
        if side and x.is_constant and x.dtype.kind == "f":
            low, high = (whole.array[..., i, :].tobytes() for i in range(2))
            if high in (low, (-whole.array[..., 0, :]).tobytes()):
                return self._half(x, 0) if high == low else -self._half(x, 0)
        if (x, side) not in self._terms:
            self.values.append(select(whole, -2, side))
            self._terms[x, side] = input_term(len(self.values), x.dtype)
        return self._terms[x, side]


def _views(value: Value, row: View, leading: int) -> Iterator[tuple[Value, View]]:
    """Yield `value`, and what reshapes and slices make of each of its rows, with their places in a row."""
    yield value, row
    for use in dict.fromkeys(value.uses):
        op, shape = use.op, use.outputs[0].shape
        if shape[:leading] != value.shape[:leading] or not all(isinstance(n, int) for n in shape[leading:]):
            continue
        if isinstance(op, Reshape) and (part := row.reshape(shape[leading:])):
            yield from _views(use.output, part, leading)
        elif isinstance(op, Slice) and op.steps[:leading] == (1,) * leading:
            part = row.slice(op.starts[leading:], op.steps[leading:], shape[leading:])
            yield from _views(use.output, part, leading) if isinstance(part.offset, int) else ()


def _turned(node: Node, views: dict[Value, View]) -> Value | None:
    """Return the heads that `node` mixes with their own swapped halves, by tables that all heads share."""
    parts = sorted({x for x in node.inputs if x in views}, key=lambda x: int(views[x].offset))
    if not is_plain_map(node) or len(parts) != 2 or (own := views[parts[0]]).rank != 3:
        return None
    heads, count, half = own.shape
    is_dense = own == View.dense(own.storage, own.type, own.offset) and count == 2
    is_shared = all(aligned(x.shape, 3)[-3:][0] == 1 for x in node.inputs if x not in views)
    is_swapped = views[parts[1]] == own.slice([0, 1, 0], [1, -1, 1], (heads, 2, half))
    return parts[0] if is_dense and is_shared and is_swapped and node.output.type == parts[0].type else None


def _role(value: Value, own: Value, views: dict[Value, View]) -> object:
    """Return what is equal for the inputs of two rotations that do the same."""
    if value in views:
        return value is own
    return (value.type, value.array.tobytes()) if value.is_constant else value


def _lowest(view: View) -> int:
    return int(
        view.offset + sum(min(0, (n - 1) * step) for n, step in zip(view.shape, view.strides, strict=True))
    )
