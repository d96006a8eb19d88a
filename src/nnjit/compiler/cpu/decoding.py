"""Attention for the few queries of a decoder's step, which takes as long as reading the keys and values.

All heads that share keys go through them in one pass, and float16 widens in registers. A task takes one chunk
of the keys, so that a few heads keep many threads busy, and a second step merges the chunks' sums. While a
task reads its keys it fetches its values, and while it reads those, the next task's keys.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from nnjit.compiler.cpu.attention_operands import Operands, capped, exp, shift_for
from nnjit.compiler.cpu.elementwise import LoopNest
from nnjit.compiler.cpu.kernel import LINE, KernelBuilder, Tensor
from nnjit.compiler.cpu.lowering import CpuLowering
from nnjit.compiler.graph import Dim, TensorType, dims, product
from nnjit.compiler.llvm.index import Size, divide, equals, larger, less, smaller
from nnjit.compiler.llvm.shuffles import fold, join, padded, sum_each
from nnjit.compiler.llvm.vector import BOOL, F32, I32, Vector
from nnjit.compiler.ops.matmuls import Attention
from nnjit.compiler.ops.terms import call, input_term, literal
from nnjit.compiler.views import View
from nnjit.host import Target

_CHUNK = 128
"""The keys of one task. It is fixed, so the rounding depends neither on the threads nor on the batch."""
_LARGEST_GROUP = 32
_LARGEST_HEAD = 1024
_STREAMS = 4
_TILE = 4
"""The keys, or the vectors of a value, that a few heads take at a time."""


def most_queries(x: Operands, target: Target) -> int:
    """Return up to how many queries these kernels are the quicker ones, or 0 if they do not apply."""
    sizes = x.keys.shape[-1], x.values.shape[-1]
    fits = all(isinstance(size, int) and 0 < size <= _LARGEST_HEAD for size in sizes)
    if not (fits and x.q.has_dense_rows and x.keys.has_dense_rows):
        return 0
    return target.lanes // (2 if _is_group(x, -3) else 4)


def lower_decoding(lowering: CpuLowering, op: Attention, x: Operands, is_on: Dim) -> None:
    """Add the steps, which have no tasks unless `is_on` is 1."""
    x = _grouped(x)
    *batch, length, group, width = x.target.shape
    chunks = dims.maximum(dims.ceil_div(x.keys.shape[-2], _CHUNK), 1)
    merges = dims.minimum(chunks - 1, 1) * is_on
    # Each chunk leaves its weighted sum, its highest score and its total weight, in cache lines of its own.
    layout = TensorType(F32, (*batch, length, chunks, group, dims.round_up(width + 2, LINE // F32.itemsize)))
    sums = View.dense(replace(View.temporary(layout).storage, nbytes=layout.nbytes * merges), layout)
    lowering.add_kernel(op.name, x.flops * is_on, x.views, _emit_chunk, op, x, sums, is_on)
    if merges != 0:
        lowering.add_kernel(op.name, 0, [x.target], _emit_merge, op, x, sums, merges)


def _is_group(x: Operands, axis: int) -> bool:
    """Return whether the queries along a short axis all see the same keys."""
    size = x.target.shape[axis] if -axis <= x.target.rank else 1
    shared = [*x.bounds, *([] if axis == -2 else [x.keys, x.values])]
    is_short = 1 < size <= _LARGEST_GROUP if isinstance(size, int) else axis == -2
    return is_short and not any(view.varies_along(axis) for view in shared)


def _grouped(x: Operands) -> Operands:
    """Return the operands as [..., queries, group, features], with the queries as a leading axis."""
    axis = next((axis for axis in (-3, -2) if _is_group(x, axis)), None)
    if axis != -3:
        x = x.changed(lambda v: replace(v, shape=_with_axis(v.shape, 1), strides=_with_axis(v.strides, 0)))
    if axis == -2:
        return x
    *batch, group, length = range(x.target.rank - 1)
    swapped = x.changed(lambda view: view.transpose([*batch, length, group, length + 1]))
    leading = swapped.target.shape[:-2]
    keys, values = (view.narrow(group, 0, 1).broadcast((*leading, *view.shape[-2:])) for view in x[1:3])
    return swapped._replace(keys=keys, values=values)


def _with_axis(items: tuple[Dim, ...], item: Dim) -> tuple[Dim, ...]:
    return (*items[:-2], item, *items[-2:])


def _emit_chunk(k: KernelBuilder, op: Attention, x: Operands, sums: View, is_on: Dim) -> Dim:
    *batch, length, chunks, group, _ = sums.shape
    tasks = product([*batch, chunks])
    *head, chunk = k.task_indices([*batch, chunks])
    *next_head, next_chunk = k.digits(smaller(k.task + 1, k.size(tasks) - 1), [*batch, chunks])
    width, is_whole = k.size(x.target.shape[-1]), equals(k.size(chunks), 1)
    weights, totals = (k.scratch_tensor(F32, group, n) for n in (_CHUNK + 2 * k.target.lanes, 2))
    with k.loop(0, k.size(length)) as query:
        own, parts = x.at([*map(k.dim, [*head, query])]), Tensor(k, sums)
        first, end = own.key_range(k, 0)
        start = first + chunk * _CHUNK
        count = larger(smaller(end - start, _CHUNK), 0)
        own, target = own.of_keys(k.dim(start), k.dim(count)), Tensor(k, own.target)
        next_keys = x.at([*map(k.dim, next_head), 0]).keys.narrow(
            0, k.dim(first + next_chunk * _CHUNK), _CHUNK
        )
        with k.when(less(start, larger(end, first + 1))):  # The first chunk gives zeros if it has no keys.
            _score(k, op, own, weights)
            if own.sinks:  # The first chunk counts them.
                with k.loop(0, k.size(group)) as row:
                    weights.store([row, count], Tensor(k, own.sinks[0]).load([row, 0], 1))
            _exponentiate(k, op, weights, count + k.select(equals(chunk, 0), len(own.sinks), 0), totals)
            for row, column, tile in _weighted_sums(k, own, weights, next_keys):
                with k.when(is_whole):
                    for i, vector in enumerate(tile):
                        factor = _factor(k, op, totals.load([row + i, 1], 1), count)
                        target.store([row + i, column], vector * factor.splat(vector.lanes))
                with k.when(less(1, k.size(chunks))):
                    for i, vector in enumerate(tile):
                        parts.store([*head, query, chunk, row + i, column], vector)
                        parts.store([*head, query, chunk, row + i, width], totals.load([row + i, 0], 2))
    return tasks * is_on


def _row_tiles(k: KernelBuilder, group: Dim) -> Iterator[tuple[Size, int]]:
    """Yield the start and count of the heads of each tile. A head takes `_TILE` sums and an operand."""
    most = (k.target.registers - 2 + k.target.has_fma) // (_TILE + 1)
    heights = [most] if isinstance(group, int) else [*dict.fromkeys([k.target.lanes // 4, 1])]
    return k.even_pieces(k.size(group), heights)


def _score(k: KernelBuilder, op: Attention, x: Operands, scores: Tensor) -> None:
    """Set `scores` [group, keys] to each head's product with each key, under the masks."""
    q, keys, values = (Tensor(k, view) for view in (x.q, x.keys, x.values))
    (count, depth), lanes = x.keys.shape, k.target.lanes
    for key, height in k.pieces(k.size(count), [_TILE, 1]):
        for i in range(height):
            _fetch(values, _interleaved(k, key + i, count), 0, int(x.values.shape[1]))
        for row, heads in _row_tiles(k, x.q.shape[0]):
            sums = [k.full(0, F32, lanes)] * (heads * height)
            for start, span in k.pieces(int(depth), [_TILE * lanes], carried=sums):
                for at in range(0, span, lanes):
                    used = min(lanes, span - at)
                    left = [padded(q.load([row + j, start + at], used), lanes) for j in range(heads)]
                    for i in range(height):
                        right = padded(keys.load([key + i, start + at], used).cast(F32), lanes)
                        sums[i::height] = [
                            a.fma(right, b) for a, b in zip(left, sums[i::height], strict=True)
                        ]
            for j in range(heads):
                scores.store([row + j, key], sum_each(sums[j * height : (j + 1) * height]) * op.scale)
    if op.softcap:
        with k.loop(0, k.size(x.q.shape[0])) as row, k.loop(0, k.size(count), lanes) as key:
            scores.store([row, key], capped(k, scores.load([row, key], lanes), op.softcap))
    if x.masks:
        term, own = input_term(0, F32), scores.view.narrow(1, 0, count)
        if x.masks[1:]:
            term = call("where", input_term(2, BOOL), term, literal(0, F32))
        LoopNest(term + input_term(1, F32), (own, *x.masks), own, (), 1).emit(k)


def _exponentiate(k: KernelBuilder, op: Attention, scores: Tensor, count: Size, totals: Tensor) -> None:
    """Turn `count` scores of each head into weights, and set `totals` to its highest score and their sum."""
    lanes = k.target.lanes
    with k.loop(0, k.size(scores.view.shape[0])) as row:
        scores.store([row, count], k.full(-math.inf, F32, lanes))
        with k.loop(0, count, lanes, peaks := [k.full(-math.inf, F32, lanes)]) as key:
            peaks[0] = peaks[0].extreme("max", scores.load([row, key], lanes), both_nan=False)
        peak = fold(peaks[0], lambda a, b: a.extreme("max", b, both_nan=False))
        shift = shift_for(peak).splat(lanes)
        with k.loop(0, count, lanes, sums := [k.full(0, F32, lanes)]) as key:
            weights = exp(k, scores.load([row, key], lanes) - shift)
            scores.store([row, key], weights)
            sums[0] += weights
        total = fold(sums[0], Vector.__add__)
        totals.store([row, 0], join([peak, total]))
        if op.zero_nan:
            with k.rarely(total.binary("ne", total).any()), k.loop(0, count, lanes) as key:
                scores.store([row, key], k.full(0, F32, lanes))


def _weighted_sums(
    k: KernelBuilder, x: Operands, weights: Tensor, next_keys: View
) -> Iterator[tuple[Size, Size, list[Vector]]]:
    """Sum the values by `weights`. Yields each tile's first head, its column, and a vector for each head."""
    ahead, values, lanes = Tensor(k, next_keys), Tensor(k, x.values), k.target.lanes
    count, width = x.values.shape
    for row, heads in _row_tiles(k, x.q.shape[0]):
        for column, span in k.pieces(int(width), [_TILE * lanes * (2 if heads == 1 else 1)]):
            widths = [min(lanes, span - at) for at in range(0, span, lanes)]
            sums = [k.full(0, F32, used) for used in widths for _ in range(heads)]
            with k.loop(0, k.size(count), 1, sums) as key:
                _fetch(ahead, _interleaved(k, key, count), column, span)
                left = [weights.load([row + j, key], 1) for j in range(heads)]
                for i, used in enumerate(widths):
                    right = values.load([key, column + i * lanes], used).cast(F32)
                    for j in range(heads):
                        sums[i * heads + j] = left[j].splat(used).fma(right, sums[i * heads + j])
            yield row, column, [join(sums[j::heads]) for j in range(heads)]


def _emit_merge(k: KernelBuilder, op: Attention, x: Operands, sums: View, is_on: Dim) -> Dim:
    """Bring the sums of each head's chunks to one scale, and add them."""
    *batch, chunks, group, _ = sums.shape
    width, parts, target = int(x.target.shape[-1]), Tensor(k, sums), Tensor(k, x.target)
    start, stop, tasks = k.task_range(product(batch), chunks * group * width // 2)
    with k.loop(start, stop) as item, k.loop(0, k.size(group)) as row:
        head = k.digits(item, batch)
        first, end = x.key_range(k, *head, 0)
        used = divide(larger(end - first, 1) + (_CHUNK - 1), _CHUNK)[0]
        with k.loop(0, used, 1, peak := [k.full(-math.inf, F32, 1)]) as chunk:
            peak[0] = peak[0].extreme("max", parts.load([*head, chunk, row, width], 1), both_nan=False)
        for column, span in k.pieces(width, [2 * _TILE * k.target.lanes]):
            with k.loop(0, used, 1, merged := [k.full(0, F32, span), k.full(0, F32, 1)]) as chunk:
                place = [*head, chunk, row]
                scale = exp(k, parts.load([*place, width], 1) - shift_for(peak[0]))
                merged[1] = scale.fma(parts.load([*place, width + 1], 1), merged[1])
                scale = scale.binary("eq", scale).where(scale, 0)  # The total decides what becomes of a NaN.
                merged[0] = scale.splat(span).fma(parts.load([*place, column], span), merged[0])
            target.store([*head, row, column], merged[0] * _factor(k, op, merged[1], end - first).splat(span))
    return tasks * is_on


def _factor(k: KernelBuilder, op: Attention, total: Vector, keys: Size) -> Vector:
    """Return what makes weights with this `total` sum to 1, or 0 where the result is zeros."""
    counts = total.like(0).binary("lt", total) if op.zero_nan else k.splat(keys, I32, 1).binary("ne", 0)
    return counts.where(total.like(1) / total, 0)


def _interleaved(k: KernelBuilder, step: Size, count: Dim) -> Size:
    """Return which of `count` rows to fetch at this step. Memory serves several streams faster than one."""
    row, stream = divide(step, _STREAMS)
    return stream * divide(k.size(count), _STREAMS)[0] + row


def _fetch(rows: Tensor, row: Size, column: Size, count: int) -> None:
    for offset in range(0, count * rows.element.itemsize, LINE):
        (rows.at(row, column) + offset).prefetch(2)
