"""Attention as one kernel, with a running softmax, so that its scores never leave the first cache.

A task takes a few blocks of one head's queries, and goes through the keys in chunks. The scores lie
transposed, with the queries along the lanes, so the softmax needs no sum across lanes. Keys that no query
of a block sees are skipped. The very few queries of a decoder's step would leave the lanes empty, and go to
`decoding.py`.
"""

from __future__ import annotations

import math

from nnjit.compiler.cpu import decoding
from nnjit.compiler.cpu.arithmetic import TALLEST, Arithmetic
from nnjit.compiler.cpu.attention_masks import HiddenKeys
from nnjit.compiler.cpu.attention_operands import Operands, capped, exp, shift_for
from nnjit.compiler.cpu.elementwise import LoopNest
from nnjit.compiler.cpu.kernel import LONGEST_TASK, KernelBuilder, Tensor
from nnjit.compiler.cpu.lowering import CpuLowering
from nnjit.compiler.cpu.matmul import Columns, MatMulKernel, Rows, Tile
from nnjit.compiler.graph import Dim, Graph, Node, dims, product
from nnjit.compiler.llvm.index import Condition, Size, divide, larger, less, smaller
from nnjit.compiler.llvm.shuffles import fold, join
from nnjit.compiler.llvm.vector import BOOL, F32, I32, Vector
from nnjit.compiler.ops.matmuls import Attention
from nnjit.compiler.ops.terms import input_term, literal
from nnjit.compiler.views import View

_CHUNK = 144
"""The keys at a time. It is fixed, so that the rounding does not depend on the threads."""
_MOST_BLOCKS = 8  # in a task, which share the copy of a chunk
_FEWEST_TO_SKIP = 48
_MANY = 1 << 10
_PEAK, _TOTAL, _OLD, _NEW = range(4)
"""A query's highest score and total weight so far, and the factors of its result and of a chunk's sum."""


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
        arguments = op, x, lowering.wanted_tasks, has_many
        lowering.add_kernel(op.name, x.flops * has_many, x.views, emit_attention, *arguments)


def attention_reason(op: Attention, node: Node) -> str | None:
    dtype = node.inputs[0].dtype
    return None if dtype == F32 else f"there is no attention kernel for {dtype.name}"


def emit_attention(k: KernelBuilder, op: Attention, x: Operands, wanted: Dim, is_on: Dim) -> Dim:
    """Emit the task of some queries of one head, and return the number of tasks."""
    (*batch, length, width), (keys, depth) = x.target.shape, x.keys.shape[-2:]
    block = Arithmetic.plain(k.target, F32).panel(length if isinstance(length, int) else _MANY, _CHUNK)
    blocks = dims.maximum(dims.ceil_div(length, block), 1)
    cycles = keys * (depth + width) * (block // k.target.lanes) // 2
    most = dims.least(LONGEST_TASK // (cycles + 1) + 1, _MOST_BLOCKS)
    parts = dims.maximum(dims.ceil_div(blocks, most), dims.ceil_div(wanted, dims.maximum(product(batch), 1)))
    each = 1 if blocks == 1 else dims.ceil_div(blocks, parts)
    parts = dims.ceil_div(blocks, each)
    *head, part = k.task_indices([*batch, parts])
    if x.bounds:  # Later queries see more keys, and the threads end together if the short tasks are last.
        part = k.size(parts) - 1 - part
    first = part * k.size(each)
    span = first, smaller(first + k.size(each), k.size(blocks))
    _Task(k, op, x.at([*map(k.dim, head)]), block, each).emit(*span)
    return product([*batch, parts]) * is_on


class _Task:
    """The operands are those of one head, whose queries are cut into blocks."""

    def __init__(self, k: KernelBuilder, op: Attention, x: Operands, block: int, blocks: Dim) -> None:
        self.k, self.op, self.x, self.block, self.lanes = k, op, x, block, k.target.lanes
        self.arithmetic = Arithmetic.plain(k.target, F32)
        self.queries = k.scratch_tensor(F32, blocks, x.q.shape[1], block)
        self.state = k.scratch_tensor(F32, blocks, 4, block)
        self.bounds = k.scratch_tensor(I32, blocks, 2, block)
        rows = _CHUNK + TALLEST  # The last tile may overshoot.
        self.keys, self.values = (
            k.scratch_tensor(F32, rows, dims.round_up(size, self.lanes)).view.narrow(1, 0, size)
            for size in (x.keys.shape[1], x.values.shape[1])
        )
        self.scores = k.scratch_tensor(F32, rows, block)
        self.masks = [k.scratch_tensor(F32, rows, block if mask.varies_along(0) else 1) for mask in x.masks]
        if x.masks and x.masks[0].varies_along(0) and not op.softcap:  # A tile adds its scores in place.
            self.masks[0] = self.scores
        is_long = not isinstance(x.keys.shape[0], int) or x.keys.shape[0] >= _FEWEST_TO_SKIP
        self.hidden = HiddenKeys(k, _CHUNK) if x.masks and is_long and not x.bounds else None

    def emit(self, first: Size, end: Size) -> None:
        """Compute these blocks."""
        if not self.hidden:
            self._attend_to_all(first, end)
            return
        with self.hidden.attempts():
            self._attend_to_all(first, end)
            with self.k.loop(first, end) as number:
                state = self.state.view.item(self.k.dim(number - first))
                self.hidden.confirm(state.slice((_PEAK, 0), (1, 1), (1, self._block(number).q.shape[0])))

    def _attend_to_all(self, first: Size, end: Size) -> None:
        k, x = self.k, self.x
        seen = [k.variable(k.size(x.keys.shape[0])), k.variable(0)] if x.bounds else []
        with k.loop(first, end, 1, seen) as number:
            self._begin(self._block(number), number - first)
            if x.bounds:
                low, high = self._range(number - first)
                seen[:] = map(k.variable, [smaller(seen[0], low), larger(seen[1], _visited(low, high))])
        total = k.size(x.keys.shape[0])
        lowest, highest = seen or (0, _visited(0, total))
        with k.loop(divide(lowest, _CHUNK)[0] * _CHUNK, highest, _CHUNK) as chunk:
            # The rows of one head often lie so far apart that they would evict each other from the cache.
            count = k.dim(smaller(smaller(highest, total) - chunk, _CHUNK))
            for view, copy in [(x.keys, self.keys), (x.values, self.values)]:
                _copy(k, view.narrow(0, k.dim(chunk), count), copy.narrow(0, 0, count))
            with k.loop(first, end) as number:
                low, high = self._range(number - first) if x.bounds else (0, total)
                is_met = less(larger(low, chunk), smaller(_visited(low, high), chunk + _CHUNK))
                with k.when(is_met if x.bounds else True):
                    self._attend(self._block(number), number - first, chunk, low, high)

    def _block(self, number: Size) -> Operands:
        k, length = self.k, self.x.q.shape[0]
        start = number * self.block
        count = self.block if length % self.block == 0 else smaller(k.size(length) - start, self.block)
        return self.x.of_queries(k.dim(start), k.dim(count))

    def _begin(self, x: Operands, slot: Size) -> None:
        """Store a block's queries and bounds by lane, and start its softmax."""
        k, state = self.k, self.state
        _transpose(k, x.q, self.queries.view.item(k.dim(slot)), self.op.scale)
        if x.bounds:
            with k.loop(0, self.block) as lane:  # The spare lanes repeat the last query.
                for row, bound in enumerate(x.key_range(k, smaller(lane, k.size(x.q.shape[0]) - 1))):
                    self.bounds.store([slot, row, lane], k.splat(bound, I32, 1))
        if x.sinks:
            _transpose(k, x.sinks[0], state.view.item(k.dim(slot)).narrow(0, _PEAK, 1))
        with k.loop(0, k.size(x.q.shape[0]), self.lanes) as lane:
            peak, total = (k.full(value, F32, self.lanes) for value in (-math.inf, 0))
            if x.sinks:
                peak = state.load([slot, _PEAK, lane], self.lanes)
                total = exp(k, peak - shift_for(peak))
            state.store([slot, _PEAK, lane], peak)
            state.store([slot, _TOTAL, lane], total)

    def _range(self, slot: Size) -> tuple[Size, Size]:
        """Return the first key that any query of a block sees, and the end."""
        first, end = (self.bounds.load([slot, row, 0], self.block) for row in (0, 1))
        return _extreme("min", first), _extreme("max", end)

    def _attend(self, x: Operands, slot: Size, chunk: Size, low: Size, high: Size) -> None:
        """Take one chunk into the results of a block, which sees the keys from `low` to `high`."""
        k, start = self.k, larger(low, chunk) if x.bounds else chunk
        count = smaller(high, chunk + _CHUNK) - start
        if self.hidden:
            mask = x.of_keys(k.dim(start), k.dim(count)).masks[0]
            queries = self.queries.view.item(k.dim(slot)).narrow(1, 0, x.q.shape[0])
            first_shown, end_shown = self.hidden.shown(mask, queries, *self._copies(0, count))
            start, count = start + first_shown, end_shown - first_shown
        x, (keys, values) = x.of_keys(k.dim(start), k.dim(count)), self._copies(start - chunk, count)
        self._score(x._replace(keys=keys), slot)
        with k.loop(0, k.size(x.q.shape[0]), self.lanes) as lane:
            sees_keys = k.splat(high, I32, self.lanes).binary("ne", 0)
            if x.bounds:
                first, end = (self.bounds.load([slot, row, lane], self.lanes) for row in (0, 1))
                self._hide(lane, count, *(bound - k.splat(start, I32, self.lanes) for bound in (first, end)))
                sees_keys = first.binary("lt", end)
            is_last = k.splat(chunk + _CHUNK - high, I32, self.lanes).binary("lt", 0).binary("xor", 1)
            self._exponentiate(slot, lane, count, sees_keys.binary("and", is_last))
        self._weigh(slot, values, x.target, less(low, chunk))

    def _copies(self, start: Size, count: Size) -> tuple[View, View]:
        """Return some keys and values of the chunk."""
        part = self.k.dim(start), self.k.dim(count)
        return self.keys.narrow(0, *part), self.values.narrow(0, *part)

    def _score(self, x: Operands, slot: Size) -> None:
        """Set the scores to each key's product with each query, under the masks."""
        k, lanes, keys = self.k, self.lanes, Tensor(self.k, x.keys)
        count, depth = map(k.size, x.keys.shape)
        for mask, copy in zip(x.masks, self.masks, strict=True):
            own = mask if copy.view.varies_along(1) else mask.narrow(0, 0, 1)
            _transpose(k, own, copy.view.narrow(0, 0, mask.shape[1]))
        length, vectors = self.x.q.shape[0], self.block // lanes
        leftover = -(-length // lanes) % vectors if isinstance(length, int) else None
        widths = [vectors, *(n for n in (2, 1) if n < vectors)]
        used = divide(k.size(x.q.shape[0]) + lanes - 1, lanes)[0]
        for vector, width in k.pieces(used, widths, leftover):

            def keep(tile: Tile, sums: list[Vector], lane: Size = vector * lanes) -> None:
                for place, score in (([tile.row + i, lane], score) for i, score in enumerate(sums)):
                    self.scores.store(place, score if self.op.softcap else self._masked(place, score))

            tile = self.arithmetic.tile_rows(width * lanes)
            height = count if isinstance(count, int) else divide(count + tile - 1, tile)[0] * tile
            rows = Rows(height, lambda _, row: keys.at(row), [(depth, F32.itemsize)], multiple_of=(tile, 0))
            queries = self.queries.at(slot, 0, vector * lanes)
            columns = Columns(width * lanes, queries, width * lanes, self.block * F32.itemsize)
            MatMulKernel(self.arithmetic, rows, columns, keep).emit(k)
        if self.op.softcap:  # Within a tile, the tanh would find no free registers.
            with k.loop(0, count) as row, k.loop(0, used * lanes, lanes) as lane:
                score = capped(k, self.scores.load([row, lane], lanes), self.op.softcap)
                self.scores.store([row, lane], self._masked([row, lane], score))

    def _masked(self, place: list[Size], score: Vector) -> Vector:
        if self.masks[1:]:
            score = self.masks[1].load(place, score.lanes).cast(BOOL).where(score, 0)
        return score + self.masks[0].load(place, score.lanes) if self.masks else score

    def _hide(self, lane: Size, count: Size, first: Vector, end: Vector) -> None:
        """Set the scores that are out of bounds to -inf. It passes over the keys that all queries see."""
        k, scores = self.k, self.scores
        shared = larger(smaller(_extreme("max", first), count), 0)
        for start, stop in [(0, shared), (larger(_extreme("min", end), shared), count)]:
            with k.loop(start, stop) as row:
                key = k.splat(row, I32, self.lanes)
                score = first.binary("le", key).where(scores.load([row, lane], self.lanes), -math.inf)
                scores.store([row, lane], key.binary("lt", end).where(score, -math.inf))

    def _exponentiate(self, slot: Size, lane: Size, count: Size, needs_weight: Vector) -> None:
        """Turn the scores of one vector of queries into weights, and update their state.

        Where `needs_weight` holds, a query whose scores have all been -inf has no softmax.
        """
        k, scores, lanes = self.k, self.scores, self.lanes
        old_peak, old_total = (self.state.load([slot, row, lane], lanes) for row in (_PEAK, _TOTAL))
        peaks = [old_peak] * 4  # several, to hide the latency
        for row, unrolled in k.pieces(count, [4, 1], carried=peaks):
            for i in range(unrolled):
                peaks[i] = peaks[i].extreme("max", scores.load([row + i, lane], lanes), both_nan=False)
        peak = peaks[0].extreme("max", peaks[1]).extreme("max", peaks[2].extreme("max", peaks[3]))
        shift, sums = shift_for(peak), [k.full(0, F32, lanes)]
        for row, unrolled in k.pieces(count, [4, 1], carried=sums):
            weights = exp(k, join([scores.load([row + i, lane], lanes) - shift for i in range(unrolled)]))
            for i in range(unrolled):
                weight = weights.shuffle(range(i * lanes, (i + 1) * lanes))
                scores.store([row + i, lane], weight)
                sums[0] += weight
        kept = old_total * exp(k, old_peak - shift)
        total = kept + sums[0]
        factor = total.like(1) / total.extreme("max", 1)  # Only a sum of no weights is below 1.
        if self.op.zero_nan:
            is_number = total.binary("eq", total)
            factor, kept = is_number.where(factor, 0), is_number.where(kept, 0)
            with k.rarely(is_number.binary("xor", 1).any()), k.loop(0, count) as row:
                scores.store([row, lane], is_number.where(scores.load([row, lane], lanes), 0))
        else:
            factor = needs_weight.binary("and", total.binary("eq", 0)).where(factor.like(math.nan), factor)
        for row, value in {_PEAK: peak, _TOTAL: total, _OLD: kept * factor, _NEW: factor}.items():
            self.state.store([slot, row, lane], value)

    def _weigh(self, slot: Size, values: View, target: View, adds: Condition) -> None:
        """Make `target` the weighted mean of these values, and if it `adds`, of those before."""
        k, (count, width) = self.k, map(self.k.size, values.shape)
        value, result = Tensor(k, values), Tensor(k, target)

        def keep(tile: Tile, sums: list[Vector]) -> None:
            def factor(kind: int, row: Size) -> Vector:
                return self.state.load([slot, kind, row], 1).splat(tile.width)

            rows = [tile.row + i for i in range(tile.height)]
            sums = [x * factor(_NEW, row) for x, row in zip(sums, rows, strict=True)]
            if adds is not False:
                with k.when(adds, sums):
                    olds = (result.load([row, tile.column], tile.width) for row in rows)
                    sums[:] = [
                        a.fma(factor(_OLD, row), b) for a, b, row in zip(olds, sums, rows, strict=True)
                    ]
            for total, row in zip(sums, rows, strict=True):
                result.store([row, tile.column], total)

        walk = [(count, self.scores.strides[0])]
        rows = Rows(k.size(target.shape[0]), lambda _, row: self.scores.at(0, row), walk)
        panel = self.arithmetic.panel_of_lines(dims.example(values.shape[1]), self.block)
        MatMulKernel(self.arithmetic, rows, Columns(width, value.at(), panel, value.strides[0]), keep).emit(k)


def _visited(first: Size, end: Size) -> Size:
    """Return the end of the keys whose chunks are visited. Queries without keys need one for their zeros."""
    return larger(end, first + 1)


def _extreme(name: str, integers: Vector) -> Size:
    return fold(integers, lambda a, b: a.extreme(name, b)).lane(0)


def _copy(k: KernelBuilder, source: View, target: View, scale: float = 1) -> None:
    term = input_term(0, source.dtype).cast(F32)
    LoopNest.plan(term * scale if scale != 1 else term, (), [source], target, k.target.lanes).emit(k)


def _transpose(k: KernelBuilder, rows: View, columns: View, scale: float = 1) -> None:
    """Write `rows * scale` to the first `columns`. The spare lanes of their last vector become 0."""
    count, lanes = rows.shape[0], k.target.lanes
    if columns.varies_along(1) and count % lanes != 0:
        last = columns.narrow(1, k.dim(divide(k.size(count) - 1, lanes)[0] * lanes), lanes)
        LoopNest.plan(literal(0, F32), (), [], last, lanes).emit(k)
    _copy(k, rows.transpose((1, 0)), columns.narrow(1, 0, count), scale)
