"""Lowers matmuls of block-quantised weights: one step packs the rows, and the next multiplies them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nnjit.compiler.cpu.block_panels import FloatMultiplier, Int8Multiplier
from nnjit.compiler.cpu.block_rows import BAND, RowLayout, emit_packing
from nnjit.compiler.cpu.block_weights import BlockLayout
from nnjit.compiler.cpu.epilogue import EpilogueWriter
from nnjit.compiler.cpu.kernel import KernelBuilder, Tensor
from nnjit.compiler.cpu.lowering import CpuLowering
from nnjit.compiler.epilogue import Epilogue
from nnjit.compiler.graph import Dim, Graph, Node, Value, product
from nnjit.compiler.llvm.index import Size, equals, less, smaller
from nnjit.compiler.llvm.vector import F32
from nnjit.compiler.ops.blockwise import BlockMatMul
from nnjit.compiler.ops.fused import Fused, core_of
from nnjit.compiler.ops.terms import Term, input_term
from nnjit.compiler.views import View

_BYTES_PER_TASK = 16 << 10
_ROWS_FOR_PAIRS = 8


class _Product(NamedTuple):
    """A node's parts. Input 0 of `term` is the product, and the others are the `operands`."""

    x: Value
    matrix: Sequence[Value]
    layout: BlockLayout
    rows: RowLayout
    term: Term
    operands: Sequence[Value]

    @staticmethod
    def of(lowering: CpuLowering, node: Node) -> _Product:
        op, core = node.op, core_of(node)
        assert isinstance(core, BlockMatMul)
        arity, term = (op.arity, op.epilogue) if isinstance(op, Fused) else (len(node.inputs), None)
        x, *matrix = node.inputs[:arity]
        layout = BlockLayout.of(lowering.machine.target, core.bits, matrix)
        return _Product(
            x,
            matrix,
            layout,
            RowLayout.beside(layout, core.may_round and not lowering.is_in_float32(node)),
            term or input_term(0, F32),
            node.inputs[arity:],
        )


@dataclass(frozen=True)
class _Step:
    layout: BlockLayout
    weights: View
    rows: RowLayout
    packed: View
    epilogue: Epilogue
    """Its views are [rows, columns]. The product with a second matrix is the term's last input."""


def lower_block_matmul(lowering: CpuLowering, op: BlockMatMul, node: Node, graph: Graph) -> None:
    own, result = _Product.of(lowering, node), node.output
    if _joins_its_reader(lowering, own, result, graph):
        lowering.waiting[result] = own, node.origins
        return
    term, operands, matrices = own.term, own.operands, [own.matrix]
    if gate := next((x for x in operands if x in lowering.waiting), None):
        other, origins = lowering.waiting.pop(gate)
        term, operands = _joined_epilogue(own, gate, other)
        matrices.append(other.matrix)
        lowering.origins = (*origins, *lowering.origins)

    shape = product(result.shape[:-1]), own.layout.columns
    packed, weights = _packed(lowering, own.x, own.rows), own.layout.pack(matrices)
    views = tuple(_as_matrix(lowering, lowering.view(x).broadcast(result.shape)) for x in operands)
    if not (target := lowering.destination(result, dense_rows=True).reshape(shape)):
        target = _as_matrix(lowering, lowering.place(result, lowering.temporary(result)))
    step = _Step(own.layout, weights, own.rows, packed, Epilogue(term, views, target))
    label = f"{'int8 ' * own.rows.is_rounded}{'gated ' * (len(matrices) - 1)}{node.op.name}"
    flops = 2 * result.size * own.x.shape[-1] * len(matrices)
    lowering.add_kernel(label, flops, [target, packed, weights, *views], _emit_step, step)


def _joins_its_reader(lowering: CpuLowering, own: _Product, result: Value, graph: Graph) -> bool:
    """Whether only the epilogue of a like product of the same rows reads it, as in a gated feed-forward."""
    reader = graph.only_user(result)
    if not reader or not isinstance(core_of(reader), BlockMatMul) or reader.inputs[0] is not own.x:
        return False
    if any(x in lowering.waiting for x in (*own.operands, *reader.inputs)):
        return False
    other = _Product.of(lowering, reader)
    return (other.layout, other.rows) == (own.layout, own.rows)


def _joined_epilogue(own: _Product, gate: Value, other: _Product) -> tuple[Term, list[Value]]:
    """Return the term and operands of `own`, with its operand `gate` computed in place from `other`."""
    operands = [x for x in dict.fromkeys([*own.operands, *other.operands]) if x is not gate]
    inputs = {x: input_term(number, x.dtype) for number, x in enumerate(operands, 1)}
    inner = [input_term(len(operands) + 1, F32), *(inputs[x] for x in other.operands)]
    inputs[gate] = other.term.substitute(dict(enumerate(inner)))
    return own.term.substitute({number: inputs[x] for number, x in enumerate(own.operands, 1)}), operands


def _packed(lowering: CpuLowering, x: Value, layout: RowLayout) -> View:
    """Return the rows of `x` in that layout. They are packed once for all their readers."""

    def make() -> View:
        source = _as_matrix(lowering, lowering.view(x))
        packed = layout.temporary(source.shape[0])
        label, flops = ("round to int8", 4 * x.size) if layout.is_rounded else ("pack rows", 0)
        lowering.add_kernel(label, flops, [packed, source], emit_packing, layout, source, packed)
        return packed

    return lowering.shared_copy((x, layout), make)


def _as_matrix(lowering: CpuLowering, view: View) -> View:
    shape = product(view.shape[:-1]), view.shape[-1]
    if matrix := view.reshape(shape):
        return matrix
    lowering.copy(view, copy := View.temporary(view.type))
    return View.dense(copy.storage, view.type.with_shape(shape))


def _emit_step(k: KernelBuilder, step: _Step) -> Dim:
    """A task multiplies one band of rows by a few panels."""
    layout, (bands, *_), matrices = step.layout, step.packed.shape, int(step.weights.shape[1])
    side = 2 if not step.rows.is_rounded and layout.panel == k.target.lanes else 1
    each = side * math.ceil(_BYTES_PER_TASK / (side * matrices * layout.blocks * layout.record_bytes))
    counts = [bands, -(-layout.panels // each)]
    band, part = k.task_indices(counts)
    height = smaller(k.size(step.epilogue.target.shape[0]) - band * BAND, BAND)
    sums = k.scratch_tensor(F32, side, matrices, BAND, layout.panel)
    kind, weights = Int8Multiplier if step.rows.is_rounded else FloatMultiplier, Tensor(k, step.weights)
    multiplier = kind(k, layout, step.rows, Tensor(k, step.packed.item(k.dim(band))), height)
    (whole, rest), end = divmod(layout.columns, layout.panel), smaller((part + 1) * each, layout.panels)
    in_pairs = k.select(less(height, _ROWS_FOR_PAIRS), 0, 1) if side == 2 else 0
    with k.loop(part * each, end, side) as first:
        last = smaller(first + 1, end - 1) if side == 2 else first
        if isinstance(multiplier, FloatMultiplier) and in_pairs != 0:
            with k.when(equals(in_pairs, 1)), k.loop(0, matrices) as matrix:
                pair = [weights.at(panel, matrix) for panel in (first, last)]
                multiplier.multiply_pair(pair, [sums.at(n, matrix) for n in range(side)])
        with k.loop(first, last + 1) as panel:
            own, corner = Tensor(k, sums.view.item(k.dim(panel - first))), (band * BAND, panel * layout.panel)
            with k.when(equals(in_pairs, 0)), k.loop(0, matrices) as matrix:
                multiplier.multiply(weights.at(panel, matrix), own.at(matrix))
            if whole:
                with k.when(less(panel, whole) if rest else True):
                    _finish(k, step.epilogue, own, corner, height, layout.panel)
            if rest:
                with k.when(equals(panel, whole)):
                    _finish(k, step.epilogue, own, corner, height, rest)
    return product(counts)


def _finish(
    k: KernelBuilder, epilogue: Epilogue, sums: Tensor, corner: Sequence[Size], height: Size, width: int
) -> None:
    starts = [*map(k.dim, corner)]
    views = [view.slice(starts, (1, 1), (BAND, width)) for view in epilogue.views]
    views += [sums.view.item(1)] if sums.view.shape[0] == 2 else []
    writer = EpilogueWriter(k, epilogue.with_views(views))
    with k.loop(0, height) as row:
        writer.write(([row, 0], sums.load([0, row, 0], width)))
