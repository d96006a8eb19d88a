"""Attention as one kernel. A task takes a block of one head's queries, and its scores never leave the cache.

The scores lie transposed, with the queries along the lanes. So keys and values are read in place however
long the sequence is, and the softmax needs no sum across lanes. Keys that no query of the block sees are
skipped. The very few queries of a decoder's step would leave the lanes empty, and go to `decoding.py`.
"""

from __future__ import annotations

import math

from nnjit.compiler.cpu import decoding
from nnjit.compiler.cpu.arithmetic import Arithmetic
from nnjit.compiler.cpu.attention_operands import Operands, capped, exp
from nnjit.compiler.cpu.elementwise import LoopNest
from nnjit.compiler.cpu.kernel import KernelBuilder, Tensor
from nnjit.compiler.cpu.lowering import CpuLowering
from nnjit.compiler.cpu.matmul import Columns, MatMulKernel, Rows, Tile
from nnjit.compiler.graph import Dim, Graph, Node, TensorType, dims, product
from nnjit.compiler.llvm.index import Size, larger, less, smaller
from nnjit.compiler.llvm.shuffles import fold, join
from nnjit.compiler.llvm.vector import BOOL, F32, I32, Vector
from nnjit.compiler.ops.matmuls import Attention
from nnjit.compiler.ops.terms import input_term, literal
from nnjit.compiler.views import View

_X = input_term(0, F32)
_KEYS_AT_ONCE = 512


def lower_attention(lowering: CpuLowering, op: Attention, node: Node, graph: Graph) -> None:
    """Add the steps for few queries and for many. Where their number is dynamic, one kind has no tasks."""
    batch, length = node.output.shape[:-2], node.output.shape[-2]
    q, keys, values, *optional = map(lowering.view, node.inputs)
    views = [q, lowering.in_memory(keys), lowering.with_dense_rows(values)]
    q, keys, values = (view.broadcast((*batch, *view.shape[-2:])) for view in views)
    masks, sinks, bounds = op.scoring([lowering.in_memory(view) for view in optional])
    x = Operands(
        q,
        keys,
        values,
        lowering.destination(node.output, dense_rows=True),
        tuple(mask.broadcast((*batch, length, keys.shape[-2])) for mask in masks),
        tuple(sink.broadcast((*batch, length, 1)) for sink in sinks),
        tuple(bound.broadcast((*batch, length, 1)) for bound in bounds),
    )
    few = decoding.most_queries(x, lowering.machine.target)
    has_many = dims.minimum(dims.maximum(length - few, 0), 1) if few else 1
    if has_many != 1:
        decoding.lower_decoding(lowering, op, x, 1 - has_many)
    if has_many != 0:
        x = x._replace(keys=_widened(lowering, keys, has_many), values=_widened(lowering, values, has_many))
        lowering.add_kernel(op.name, x.flops * has_many, x.views, emit_attention, op, x, has_many)


def attention_reason(op: Attention, node: Node) -> str | None:
    dtype = node.inputs[0].dtype
    return None if dtype == F32 else f"there is no attention kernel for {dtype.name}"


def _widened(lowering: CpuLowering, view: View, is_needed: Dim) -> View:
    """Return `view` as float32, which many queries read many times. Unless `is_needed`, it is not filled."""
    if view.dtype == F32:
        return view
    own = [n if view.varies_along(axis) else 1 for axis, n in enumerate(view.shape[:-2])]
    whole = TensorType(F32, (*own, *view.shape[-2:]))
    shape = (*own, view.shape[-2] * is_needed, view.shape[-1])
    wide = View.dense(View.temporary(whole.with_shape(shape)).storage, whole)
    source, target = (x.slice([0] * x.rank, [1] * x.rank, shape) for x in (view, wide))
    lowering.emit_map(input_term(0, view.dtype).cast(F32), (), [source], target)
    return wide.broadcast(view.shape)


def emit_attention(k: KernelBuilder, op: Attention, x: Operands, is_on: Dim) -> Dim:
    """Emit the task of one block of queries, and return the number of tasks."""
    *batch, length, _ = x.target.shape
    lanes = k.target.lanes
    block = lanes if isinstance(length, int) and length <= lanes else 2 * lanes
    blocks = dims.ceil_div(length, block)
    *head, part = map(k.dim, k.task_indices([*batch, blocks]))
    if x.bounds:  # Later queries see more keys, and the threads end together if the short tasks are last.
        part = blocks - 1 - part
    count = block if length % block == 0 else dims.minimum(block, length - part * block)
    x, all_keys = x.at(head).of_queries(part * block, count), x.keys.shape[-2]
    if x.bounds:
        first, end = _bounds_by_lane(k, x, block)
        start = _extreme("min", first)
        x = x.of_keys(k.dim(start), k.dim(larger(_extreme("max", end) - start, 0)))
    scores = _scores(k, op, x, all_keys, block)
    is_empty = None
    if x.bounds:
        _hide(k, scores, *(bound - k.splat(start, I32, block) for bound in (first, end)))
        is_empty = end.binary("le", first)
    factors = Tensor(k, _scratch(k, 1, block))
    if x.sinks:
        _transposed(k, x.sinks[0], scores.view.narrow(0, x.keys.shape[0], 1), 1)
    rows = k.size(x.keys.shape[0]) + len(x.sinks)
    factors.store([0, 0], _softmax(k, scores, rows, op.zero_nan, is_empty))
    _weigh(k, scores.view, factors, x.values, x.target)
    return product([*batch, blocks]) * is_on


def _bounds_by_lane(k: KernelBuilder, x: Operands, block: int) -> tuple[Vector, Vector]:
    """Return each query's first key and its end. The spare lanes repeat the last query."""
    bounds = k.scratch_tensor(I32, 2, block)
    with k.loop(0, block) as lane:
        for row, bound in enumerate(x.key_range(k, smaller(lane, k.size(x.q.shape[0]) - 1))):
            bounds.store([row, lane], k.splat(bound, I32, 1))
    return bounds.load([0, 0], block), bounds.load([1, 0], block)


def _extreme(name: str, integers: Vector) -> Size:
    return fold(integers, lambda a, b: a.extreme(name, b)).lane(0)


def _hide(k: KernelBuilder, scores: Tensor, first: Vector, end: Vector) -> None:
    """Set the scores that are out of bounds to -inf. It passes over the keys that all queries see."""
    count = k.size(scores.view.shape[0])
    shared = smaller(_extreme("max", first), count)
    for start, stop in [(0, shared), (larger(_extreme("min", end), shared), count)]:
        with k.loop(start, stop) as row:
            key = k.splat(row, I32, first.lanes)
            score = first.binary("le", key).where(scores.load([row, 0], first.lanes), -math.inf)
            scores.store([row, 0], key.binary("lt", end).where(score, -math.inf))


def _scores(k: KernelBuilder, op: Attention, x: Operands, all_keys: Dim, block: int) -> Tensor:
    """Return each key's product with each query, as [keys, block]. There is room for the sinks after it."""
    keys = x.keys

    def by_keys() -> View:
        return _scratch(k, all_keys + len(x.sinks), block).narrow(0, 0, keys.shape[0])

    queries = _transposed(k, x.q, _scratch(k, x.q.shape[1], block), op.scale)
    by_key = [
        _transposed(k, mask, by_keys(), 1)
        if mask.varies_along(0)
        else Tensor(k, mask.narrow(0, 0, 1).transpose((1, 0)))
        for mask in x.masks
    ]
    scores, key = Tensor(k, by_keys()), Tensor(k, keys)

    def finish(place: list[Size], score: Vector) -> None:
        if by_key[1:]:
            score = by_key[1].load(place, score.lanes).cast(BOOL).where(score, 0)
        scores.store(place, score + by_key[0].load(place, score.lanes) if by_key else score)

    def keep(tile: Tile, sums: list[Vector]) -> None:
        for i, score in enumerate(sums):
            (scores.store if op.softcap else finish)([tile.row + i, tile.column], score)

    rows = Rows(k.size(keys.shape[0]), lambda _, row: key.at(row), [(k.size(keys.shape[1]), key.strides[1])])
    MatMulKernel(Arithmetic.plain(k.target, F32), rows, Columns(block, queries.at(), block), keep).emit(k)
    if op.softcap:  # Within a tile, the tanh would find no free registers.
        with k.loop(0, rows.count) as row:
            finish([row, 0], capped(k, scores.load([row, 0], block), op.softcap))
    return scores


def _weigh(k: KernelBuilder, weights: View, factors: Tensor, values: View, target: View) -> None:
    """Sum the values by `weights` [keys, queries], in blocks that stay in cache for all the queries."""
    arithmetic, (length, width) = Arithmetic.plain(k.target, F32), map(k.size, values.shape)
    weight, value, result = (Tensor(k, view) for view in (weights, values, target))
    panel = arithmetic.panel(dims.example(values.shape[1]), 2 * k.target.lanes)
    with k.loop(0, larger(length, 1), _KEYS_AT_ONCE) as start:

        def keep(tile: Tile, sums: list[Vector]) -> None:
            places = [[tile.row + i, tile.column] for i in range(tile.height)]
            sums = [
                x * factors.load([0, at[0]], 1).splat(x.lanes) for x, at in zip(sums, places, strict=True)
            ]
            with k.when(less(0, start), sums):
                sums[:] = [x + result.load(at, x.lanes) for x, at in zip(sums, places, strict=True)]
            for row, place in zip(sums, places, strict=True):
                result.store(place, row)

        walk = [(smaller(length - start, _KEYS_AT_ONCE), weight.strides[0])]
        rows = Rows(k.size(target.shape[0]), lambda _, row: weight.at(start, row), walk)
        MatMulKernel(arithmetic, rows, Columns(width, value.at(start), panel, value.strides[0]), keep).emit(k)


def _scratch(k: KernelBuilder, rows: Dim, block: Dim) -> View:
    type = TensorType(F32, (rows, block))
    return View.dense(k.scratch(type.nbytes), type)


def _transposed(k: KernelBuilder, rows: View, columns: View, scale: float) -> Tensor:
    """Write `rows * scale` to the `columns` of a whole block, whose spare lanes become 0."""
    count = rows.shape[0]
    with k.when(less(k.size(count), k.size(columns.shape[1]))):
        LoopNest.plan(literal(0, F32), (), [], columns, k.target.lanes).emit(k)
    term = _X * scale if scale != 1 else input_term(0, rows.dtype).cast(F32)
    LoopNest.plan(term, (), [rows.transpose((1, 0))], columns.narrow(1, 0, count), k.target.lanes).emit(k)
    return Tensor(k, columns)


def _softmax(
    k: KernelBuilder, scores: Tensor, count: Size, zero_nan: bool, is_empty: Vector | None
) -> Vector:
    """Turn the scores into weights, and return the factors that would make each query's sum to 1.

    The queries for which `is_empty` holds see no key, and get weights of 0.
    """
    block = int(scores.view.shape[1])
    peaks = [k.full(-math.inf, F32, block)] * 4  # several, to hide the latency
    for row, unrolled in k.pieces(count, [4, 1], carried=peaks):
        for i in range(unrolled):
            peaks[i] = peaks[i].extreme("max", scores.load([row + i, 0], block), both_nan=False)
    peak = peaks[0].extreme("max", peaks[1]).extreme("max", peaks[2].extreme("max", peaks[3]))
    if is_empty:
        peak = is_empty.binary("and", peak.binary("eq", -math.inf)).where(peak.like(0), peak)
    total = [k.full(0, F32, block)]
    for row, unrolled in k.pieces(count, [max(1, 6 * k.target.lanes // block), 1], carried=total):
        shifted = join([scores.load([row + i, 0], block) - peak for i in range(unrolled)])
        weights = exp(k, shifted)
        scores.store([row, 0], weights)
        for i in range(unrolled):
            total[0] += weights.shuffle(range(i * block, (i + 1) * block))
    factor = total[0].like(1) / total[0].extreme("max", 1)  # Only a sum over no keys is below 1.
    if zero_nan:
        is_number = total[0].binary("eq", total[0])
        factor = is_number.where(factor, 0)
        with k.when(is_number.binary("xor", 1).any()), k.loop(0, count) as row:
            scores.store([row, 0], is_number.where(scores.load([row, 0], block), 0))
    return factor
