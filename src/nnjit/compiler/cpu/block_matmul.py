"""Matmuls of block-quantised weights with rows that are rounded to 8 bits. Each run is summed exactly.

The weights stay put and the rows stream by: one run of a panel is unpacked into registers, and meets all rows
of a band, whose float sums lie in the L1 cache. So the same loop reads the weights once and in order for one
row, and spends next to nothing on unpacking for many.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nnjit.compiler.cpu.block_rows import BAND, BIAS, SCALE, START, TOTAL, RowLayout, emit_rounding
from nnjit.compiler.cpu.block_sums import BlockSums, block_sums
from nnjit.compiler.cpu.block_weights import U8, BlockLayout
from nnjit.compiler.cpu.epilogue import EpilogueWriter
from nnjit.compiler.cpu.kernel import LINE, KernelBuilder, Tensor
from nnjit.compiler.cpu.lowering import CpuLowering
from nnjit.compiler.epilogue import Epilogue
from nnjit.compiler.graph import Dim, DType, Graph, Node, Value, product
from nnjit.compiler.llvm.index import Size, divide, equals, less, smaller
from nnjit.compiler.llvm.memory import Pointer
from nnjit.compiler.llvm.vector import F32, I32, Vector
from nnjit.compiler.ops.blockwise import BlockMatMul
from nnjit.compiler.ops.fused import Fused, core_of
from nnjit.compiler.ops.terms import Term, input_term
from nnjit.compiler.views import View

_BYTES_PER_TASK = 16 << 10
_PREFETCH_DISTANCE = 4096


class _Product(NamedTuple):
    """A node's parts. Input 0 of `term` is the product, and the others are the `operands`."""

    x: Value
    matrix: Sequence[Value]
    layout: BlockLayout
    term: Term
    operands: Sequence[Value]

    @staticmethod
    def of(lowering: CpuLowering, node: Node) -> _Product:
        op, core = node.op, core_of(node)
        assert isinstance(core, BlockMatMul)
        arity, term = (op.arity, op.epilogue) if isinstance(op, Fused) else (len(node.inputs), None)
        x, *matrix = node.inputs[:arity]
        layout = BlockLayout.of(lowering.machine.target, core.bits, matrix)
        return _Product(x, matrix, layout, term or input_term(0, F32), node.inputs[arity:])


@dataclass(frozen=True)
class _Step:
    layout: BlockLayout
    weights: View
    rounded: View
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
    rounded, weights = _rounded(lowering, own.x, RowLayout.beside(own.layout)), own.layout.pack(matrices)
    views = tuple(_as_matrix(lowering, lowering.view(x).broadcast(result.shape)) for x in operands)
    if not (target := lowering.destination(result, dense_rows=True).reshape(shape)):
        target = _as_matrix(lowering, lowering.place(result, lowering.temporary(result)))
    step = _Step(own.layout, weights, rounded, Epilogue(term, views, target))
    label = f"int8 {'gated ' * (len(matrices) - 1)}{node.op.name}"
    flops = 2 * result.size * own.x.shape[-1] * len(matrices)
    lowering.add_kernel(label, flops, [target, rounded, weights, *views], _emit_step, step)


def _joins_its_reader(lowering: CpuLowering, own: _Product, result: Value, graph: Graph) -> bool:
    """Whether only the epilogue of a like product of the same rows reads it, as in a gated feed-forward."""
    reader = graph.only_user(result)
    if not reader or not isinstance(core_of(reader), BlockMatMul) or reader.inputs[0] is not own.x:
        return False
    is_taken = any(x in lowering.waiting for x in (*own.operands, *reader.inputs))
    return not is_taken and _Product.of(lowering, reader).layout == own.layout


def _joined_epilogue(own: _Product, gate: Value, other: _Product) -> tuple[Term, list[Value]]:
    """Return the term and operands of `own`, with its operand `gate` computed in place from `other`."""
    operands = [x for x in dict.fromkeys([*own.operands, *other.operands]) if x is not gate]
    inputs = {x: input_term(number, x.dtype) for number, x in enumerate(operands, 1)}
    inner = [input_term(len(operands) + 1, F32), *(inputs[x] for x in other.operands)]
    inputs[gate] = other.term.substitute(dict(enumerate(inner)))
    return own.term.substitute({number: inputs[x] for number, x in enumerate(own.operands, 1)}), operands


def _rounded(lowering: CpuLowering, x: Value, layout: RowLayout) -> View:
    """Return the rows of `x` in 8 bits. They are rounded once for all their readers."""

    def make() -> View:
        source = _as_matrix(lowering, lowering.view(x))
        rounded = layout.temporary(source.shape[0])
        lowering.add_kernel(
            "round to int8", 4 * x.size, [rounded, source], emit_rounding, layout, source, rounded
        )
        return rounded

    return lowering.shared_copy((x, layout), make)


def _as_matrix(lowering: CpuLowering, view: View) -> View:
    shape = product(view.shape[:-1]), view.shape[-1]
    if matrix := view.reshape(shape):
        return matrix
    lowering.copy(view, copy := View.temporary(view.type))
    return View.dense(copy.storage, view.type.with_shape(shape))


def _emit_step(k: KernelBuilder, step: _Step) -> Dim:
    """A task multiplies one band of rows by a few panels."""
    layout, (bands, *_), matrices = step.layout, step.rounded.shape, int(step.weights.shape[1])
    each = math.ceil(_BYTES_PER_TASK / (matrices * layout.blocks * layout.record_bytes))
    counts = [bands, -(-layout.panels // each)]
    band, part = k.task_indices(counts)
    height = smaller(k.size(step.epilogue.target.shape[0]) - band * BAND, BAND)
    sums = k.scratch_tensor(F32, matrices, BAND, layout.panel)
    multiplier, weights = (
        _Multiplier(k, layout, Tensor(k, step.rounded), band, height),
        Tensor(k, step.weights),
    )
    with k.loop(part * each, smaller((part + 1) * each, layout.panels)) as panel:
        with k.loop(0, matrices) as matrix:
            multiplier.multiply(weights.at(panel, matrix), sums.at(matrix))
        whole, rest = divmod(layout.columns, layout.panel)
        for width, applies in (
            (layout.panel, less(panel, whole) if rest else True),
            (rest, equals(panel, whole)),
        ):
            if 0 < width <= layout.columns:
                with k.when(applies):
                    _finish(k, step.epilogue, sums, (band * BAND, panel * layout.panel), height, width)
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


class _Factors(NamedTuple):
    """What turns one vector of a run's integer sums into weights' units."""

    scale: Vector
    unbias: Vector
    offset: Vector | None
    """What the zero points add to each weight."""


class _Multiplier:
    """Multiplies a band by panels. A vector of sums holds `columns` columns of each row of a group."""

    def __init__(
        self, k: KernelBuilder, layout: BlockLayout, rounded: Tensor, band: Size, height: Size
    ) -> None:
        self.k, self.layout, self.rounded, self.band = k, layout, rounded, band
        self.rows, self.lanes = RowLayout.beside(layout), k.target.lanes
        self.groups = divide(height + (self.rows.group - 1), self.rows.group)[0]
        self.columns = self.lanes // self.rows.group
        self.vectors = layout.panel // self.columns
        self.arithmetic: BlockSums = block_sums(k.target, layout)

    def multiply(self, panel: Pointer, sums: Pointer) -> None:
        """Set `sums`, which is [rows, panel]."""
        k, layout, width = self.k, self.layout, self.vectors * self.lanes
        with k.loop(0, self.groups) as group:
            (sums + group * (4 * width)).store(k.full(0, F32, width))
        runs, run_bytes = layout.block // layout.run, layout.panel * layout.run * layout.bits // 8
        with k.loop(0, layout.blocks) as block:
            record = panel + block * layout.record_bytes
            factors = [self._factors(record, vector * self.columns) for vector in range(self.vectors)]
            with k.loop(0, runs) as run:
                ahead = record + run * (layout.record_bytes // runs) + _PREFETCH_DISTANCE
                for offset in range(0, layout.record_bytes // runs, LINE):
                    (ahead + offset).prefetch()
                weights = self._unpack(record + run * run_bytes, run_bytes)
                for first, count in k.pieces(self.groups, list(dict.fromkeys([self.arithmetic.groups, 1]))):
                    lefts = [self.rounded.at(self.band, block * runs + run, first + i) for i in range(count)]
                    self._add_run(lefts, weights, factors, sums + first * (4 * width))
        if self.rows.group > 1:
            order = np.arange(width).reshape(self.vectors, self.rows.group, -1).swapaxes(0, 1)
            with k.loop(0, self.groups) as group:
                place = sums + group * (4 * width)
                place.store(place.load(F32, width).shuffle(order.ravel().tolist()))

    def _unpack(self, codes: Pointer, nbytes: int) -> list[list[Vector]]:
        """Return the weights of a run as [vectors][words]."""
        size = self.k.target.vector_bytes
        words = (range(vector * size, nbytes, self.vectors * size) for vector in range(self.vectors))
        return [
            self.arithmetic.prepare(
                [x for at in offsets for x in self.layout.fields((codes + at).load(U8, size))]
            )
            for offsets in words
        ]

    def _factors(self, record: Pointer, first: int) -> _Factors:
        layout, spread = self.layout, [*range(self.columns)] * self.rows.group
        scale = layout.scales(record, first, self.columns).shuffle(spread)
        if layout.scale_type == F32:  # Without its last two bits, its product with the bias is exact.
            scale = scale.bitcast(I32).binary("and", -4).bitcast(F32)
        offset = None
        if layout.zero_type is not None:
            zero = layout.zero_points(record, first, self.columns).shuffle(spread)
            offset = (zero.like(layout.middle) - zero) * scale
        return _Factors(scale, scale * -BIAS, offset)

    def _add_run(
        self,
        lefts: Sequence[Pointer],
        weights: list[list[Vector]],
        factors: Sequence[_Factors],
        sums: Pointer,
    ) -> None:
        is_fused = self.k.target.has_fma and not self.layout.has_huge_scales
        starts = [self._field(left, START, I32) for left in lefts]
        for i, row in enumerate(self.arithmetic.sums(lefts, starts, weights)):
            step = self._field(lefts[i], SCALE, F32)
            for j, (exact, (scale, unbias, offset)) in enumerate(zip(row, factors, strict=True)):
                biased, place = exact.bitcast(F32), sums + (i * self.vectors + j) * 4 * self.lanes
                scaled = biased.fma(scale, unbias) if is_fused else (biased - BIAS) * scale
                total = scaled.fma(step, place.load(F32, self.lanes))
                place.store(total if offset is None else offset.fma(self._field(lefts[i], TOTAL, F32), total))

    def _field(self, record: Pointer, number: int, dtype: DType) -> Vector:
        each = self.rows.field(record, number).load(dtype, self.rows.group)
        return each.shuffle([lane // self.columns for lane in range(self.lanes)])
