"""Attention as one kernel. A task takes a few queries of one head, and its scores never leave the cache.

The scores lie transposed, with the queries along the lanes. So keys and values are read in place however
long the sequence is, and the softmax needs no sum across lanes. Only the very few queries of a decoder's
step would leave the lanes empty, so there the keys lie along them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from nnjit.compiler.cpu import scalars
from nnjit.compiler.cpu.arithmetic import Arithmetic
from nnjit.compiler.cpu.dot_products import emit_dot_products
from nnjit.compiler.cpu.elementwise import LoopNest
from nnjit.compiler.cpu.kernel import KernelBuilder, Tensor
from nnjit.compiler.cpu.lowering import CpuLowering
from nnjit.compiler.cpu.matmul import Columns, MatMulKernel, Rows, Tile
from nnjit.compiler.graph import Dim, Graph, Node, TensorType, dims, product
from nnjit.compiler.llvm.index import Condition, Size, equals, larger, less, smaller
from nnjit.compiler.llvm.shuffles import fold, join
from nnjit.compiler.llvm.vector import BOOL, F32, Vector
from nnjit.compiler.ops.maths import exp_of_nonpositive, expand
from nnjit.compiler.ops.products import Attention
from nnjit.compiler.ops.terms import call, input_term, literal
from nnjit.compiler.views import View

_X = input_term(0, F32)
_KEYS_AT_ONCE = 512


def lower_attention(lowering: CpuLowering, op: Attention, node: Node, graph: Graph) -> None:
    batch, (length, width) = node.output.shape[:-2], node.output.shape[-2:]
    q, keys, values, *masks = map(lowering.view, node.inputs)
    views = [q, lowering.in_memory(keys), lowering.with_dense_rows(values)]
    q, keys, values = (view.broadcast((*batch, *view.shape[-2:])) for view in views)
    masks = [lowering.in_memory(mask).broadcast((*batch, length, keys.shape[-2])) for mask in masks]
    target = lowering.destination(node.output, dense_rows=True)
    flops = 2 * product(batch) * length * keys.shape[-2] * (keys.shape[-1] + width)
    lowering.add_kernel(
        op.name, flops, [target, q, keys, values], emit_attention, op, q, keys, values, masks, target
    )


def attention_reason(op: Attention, node: Node) -> str | None:
    dtype = node.inputs[0].dtype
    return None if dtype == F32 else f"there is no attention kernel for {dtype.name}"


def emit_attention(
    k: KernelBuilder, op: Attention, q: View, keys: View, values: View, masks: Sequence[View], target: View
) -> Dim:
    """All views have the same leading axes, and those of `values` dense rows. Returns the number of tasks."""
    *batch, length, _ = target.shape
    lanes = k.target.lanes
    block = lanes if isinstance(length, int) and length <= lanes else 2 * lanes
    blocks = dims.ceil_div(length, block)
    *head, part = map(k.dim, k.task_indices([*batch, blocks]))
    count = block if length % block == 0 else dims.minimum(block, length - part * block)
    for index in head:
        q, keys, values, target = (view.item(index) for view in (q, keys, values, target))
        masks = [mask.item(index) for mask in masks]
    q, target, *masks = (view.narrow(0, part * block, count) for view in (q, target, *masks))

    is_few: Condition = False
    if keys.has_dense_rows and q.has_dense_rows:
        is_few = less(k.size(length), lanes // 4 + 1)
    if is_few is not False:
        with k.when(is_few):
            _weigh(k, *_few_weights(k, op, q, keys, masks), values, target)
    if is_few is not True:
        with k.when(equals(k.select(is_few, 1, 0), 0)):
            scores = _scores(k, op, q, keys, masks, block)
            factors = Tensor(k, _scratch(k, 1, block))
            factors.store([0, 0], _softmax(k, scores, k.size(keys.shape[0]), block, op.zero_nan))
            _weigh(k, scores.view, factors, values, target)
    return product([*batch, blocks])


def _few_weights(
    k: KernelBuilder, op: Attention, q: View, keys: View, masks: Sequence[View]
) -> tuple[View, Tensor]:
    """Return the weights [keys, queries] and their factors, by way of vectors that run along the keys."""
    lanes, count, length = k.target.lanes, q.shape[0], keys.shape[0]
    vectors = dims.ceil_div(length, lanes)
    rows, factors = _scratch(k, lanes // 4, (vectors + 1) * lanes), Tensor(k, _scratch(k, 1, lanes))
    scores = rows.slice((0, 0), (1, 1), (count, length))
    emit_dot_products(k, keys, q, scores.transpose((1, 0)))
    term = _X * op.scale
    if masks[1:]:
        term = call("where", input_term(2, BOOL), term, literal(0, F32))
    LoopNest(term + input_term(1, F32) if masks else term, (scores, *masks), scores, (), 1).emit(k)
    with k.loop(0, k.size(count)) as query:
        row = rows.item(k.dim(query))
        Tensor(k, row).store([k.size(length)], k.full(-math.inf, F32, lanes))
        folded = Tensor(k, replace(row, shape=(vectors, lanes), strides=(lanes, 1)))
        factor = _softmax(k, folded, k.size(vectors), lanes, op.zero_nan, is_one_query=True)
        factors.store([0, query], factor.first(1))
    return scores.transpose((1, 0)), factors


def _scores(
    k: KernelBuilder, op: Attention, q: View, keys: View, masks: Sequence[View], block: int
) -> Tensor:
    """[keys, block]: each key's product with each query, under the masks."""
    queries = _transposed(k, q, block, op.scale)
    by_key = [
        _transposed(k, mask, block, 1)
        if mask.varies_along(0)
        else Tensor(k, mask.narrow(0, 0, 1).transpose((1, 0)))
        for mask in masks
    ]
    scores, key = Tensor(k, _scratch(k, keys.shape[0], block)), Tensor(k, keys)

    def keep(tile: Tile, sums: list[Vector]) -> None:
        for i, score in enumerate(sums):
            place = [tile.row + i, tile.column]
            if by_key[1:]:
                score = by_key[1].load(place, score.lanes).cast(BOOL).where(score, 0)
            scores.store(place, score + by_key[0].load(place, score.lanes) if by_key else score)

    rows = Rows(k.size(keys.shape[0]), lambda _, row: key.at(row), [(k.size(keys.shape[1]), key.strides[1])])
    MatMulKernel(Arithmetic.plain(k.target, F32), rows, Columns(block, queries.at(), block), keep).emit(k)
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


def _transposed(k: KernelBuilder, rows: View, block: int, scale: float) -> Tensor:
    """`rows * scale` as columns of a whole block, whose spare lanes are 0."""
    columns, count = _scratch(k, rows.shape[1], block), rows.shape[0]
    with k.when(less(k.size(count), block)):
        LoopNest.plan(literal(0, F32), (), [], columns, k.target.lanes).emit(k)
    term = _X * scale if scale != 1 else input_term(0, rows.dtype).cast(F32)
    LoopNest.plan(term, (), [rows.transpose((1, 0))], columns.narrow(1, 0, count), k.target.lanes).emit(k)
    return Tensor(k, columns)


def _softmax(
    k: KernelBuilder, scores: Tensor, count: Size, block: int, zero_nan: bool, *, is_one_query: bool = False
) -> Vector:
    """Turn the scores into weights, and return the factors that would make each query's sum to 1.

    Each lane is a query, unless all are one.
    """
    peaks = [k.full(-math.inf, F32, block)] * 4  # several, to hide the latency
    for row, unrolled in k.pieces(count, [4, 1], carried=peaks):
        for i in range(unrolled):
            peaks[i] = peaks[i].extreme("max", scores.load([row + i, 0], block), both_nan=False)
    peak = peaks[0].extreme("max", peaks[1]).extreme("max", peaks[2].extreme("max", peaks[3]))
    if is_one_query:
        peak = fold(peak, lambda a, b: a.extreme("max", b)).splat(block)
    term, total = expand(exp_of_nonpositive(_X), k.target.has_fma), [k.full(0, F32, block)]
    for row, unrolled in k.pieces(count, [max(1, 6 * k.target.lanes // block), 1], carried=total):
        shifted = join([scores.load([row + i, 0], block) - peak for i in range(unrolled)])
        weights = scalars.evaluate(k, term, shifted.lanes, [shifted].__getitem__, {})
        scores.store([row, 0], weights)
        for i in range(unrolled):
            total[0] += weights.shuffle(range(i * block, (i + 1) * block))
    if is_one_query:
        total[0] = fold(total[0], Vector.__add__).splat(block)
    factor = total[0].like(1) / total[0].extreme("max", 1)  # Only a sum over no keys is below 1.
    if zero_nan:
        is_number = total[0].binary("eq", total[0])
        factor = is_number.where(factor, 0)
        with k.when(is_number.binary("xor", 1).any()), k.loop(0, count) as row:
            scores.store([row, 0], is_number.where(scores.load([row, 0], block), 0))
    return factor
