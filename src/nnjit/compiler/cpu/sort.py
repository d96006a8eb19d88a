"""Finds the best elements of a row, in order. `TopK` is this, and non-maximum suppression starts with it.

Elements of every type become integer keys, of which the least is the best. An *item* is a key and its index.

- To select, the row is dealt into about twice as many groups as elements are wanted. The groups' least keys
  give a bar that enough elements reach, and few more than enough. Only those are sorted.
- Few items are sorted by counting for each how many come before it, with the items along the lanes. Many
  take a radix sort over the bits in which they can differ. Both are stable, and neither branches on data.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnjit.compiler.cpu import scalars
from nnjit.compiler.cpu.kernel import KernelBuilder, Tensor
from nnjit.compiler.cpu.lowering import CpuLowering
from nnjit.compiler.graph import Dim, DType, Graph, Node, Op, TensorType, dims, is_float
from nnjit.compiler.llvm.index import Index, Size, bitwise, count_bits, divide, equals, larger, less, smaller
from nnjit.compiler.llvm.memory import Pointer
from nnjit.compiler.llvm.shuffles import fold, interleave
from nnjit.compiler.llvm.vector import I32, I64, Vector
from nnjit.compiler.ops.selection import TopK
from nnjit.compiler.views import View

_BLOCK = 64
"""The keys whose flags make one word."""
_WIDEST_DIGIT = 11
_SHORTEST_PART = 1 << 15
_PART_PER_WANTED = 256


def lower_top_k(lowering: CpuLowering, op: TopK, node: Node, graph: Graph) -> None:
    """A long row is cut into parts, and a second step chooses among the best of each."""
    source = lowering.with_dense_rows(lowering.view(node.inputs[0]))
    targets = [lowering.destination(value, dense_rows=True) for value in node.outputs]
    rows, length = source.shape
    parts = dims.maximum(length // dims.maximum(_SHORTEST_PART, _PART_PER_WANTED * op.k), 1)
    parts = 1 if op.k == length else parts
    best = [View.temporary(TensorType(x.dtype, (rows, parts * op.k))) for x in targets] if parts != 1 else []
    comparisons = rows * (length + 32 * op.k)
    lowering.add_kernel(
        op.name, comparisons, [*targets, source], emit_parts, op, source, parts, best, targets
    )
    if best:
        lowering.add_kernel(op.name, 0, [*targets, *best], emit_finals, op, parts, best, targets)


def sort_reason(op: Op, node: Node) -> str | None:
    dtype = node.inputs[0].dtype
    is_known = scalars.is_plain(dtype) or dtype.name in ("float16", "bfloat16")
    return None if is_known else f"there is no kernel that sorts {dtype.name}"


def emit_parts(
    k: KernelBuilder, op: TopK, source: View, parts: Dim, best: Sequence[View], targets: Sequence[View]
) -> Dim:
    """Write the best of each part to `best`, or to the `targets` if a row has only one part."""
    rows, length = source.shape
    longest, wanted = dims.ceil_div(length, parts), k.size(op.k)
    sorter = Sorter(k, source.dtype, longest, largest=op.largest)
    first, last, tasks = k.task_range(rows * parts, longest // 2 + 32 * op.k + 64)
    with k.loop(first, last) as number:
        row, part = divide(number, k.size(parts))
        start, end = (divide(i * k.size(length), k.size(parts))[0] for i in (part, part + 1))
        places = [Tensor(k, view).at(row) for view in targets]
        for i, view in enumerate(best):
            spare = Tensor(k, view).at(row) + part * wanted * view.dtype.itemsize
            places[i] = _either(k, less(1, k.size(parts)), spare, places[i])
        elements = Tensor(k, source).at(row, start)
        sorter.read(elements, end - start)
        items = sorter.sort() if op.k == length else sorter.select(wanted)
        with k.loop(0, wanted) as rank:
            index = sorter.index(items, rank)
            _copy(elements, index, places[0], rank, source.dtype)
            (places[1] + 8 * rank).set_word(start + index)
    return tasks


def emit_finals(k: KernelBuilder, op: TopK, parts: Dim, best: Sequence[View], targets: Sequence[View]) -> Dim:
    """Choose among the best of each row's parts, if it has several."""
    (rows, length), wanted = best[0].shape, k.size(op.k)
    sorter = Sorter(k, best[0].dtype, length * dims.minimum(parts - 1, 1), largest=op.largest)
    sorter.read(Tensor(k, best[0]).at(k.task), k.size(length))
    items = sorter.select(wanted)
    with k.loop(0, wanted) as rank:
        index = sorter.index(items, rank)
        for source, target in zip(best, targets, strict=True):
            _copy(Tensor(k, source).at(k.task), index, Tensor(k, target).at(k.task), rank, source.dtype)
    return rows * dims.minimum(parts - 1, 1)


class Sorter:
    """Orders rows of up to `capacity` elements in the thread's scratch. Ties go to the lower index."""

    def __init__(self, k: KernelBuilder, dtype: DType, capacity: Dim, *, largest: bool) -> None:
        self.k, self.dtype, self.largest = k, dtype, largest
        self.word = I64 if dtype.itemsize == 8 else I32
        self.lanes = k.target.vector_bytes // self.word.itemsize
        self.worst = int(np.iinfo(self.word).max)
        """The key of a NaN."""
        self._item_bytes, self._length = 2 * self.word.itemsize, k.size(capacity)
        self._most_counted = 16 * k.target.lanes + 32
        self._is_short = isinstance(capacity, int) and capacity <= self._most_counted
        self._keys, self._items, self._spare = (self._array(n * (capacity + _BLOCK)) for n in (1, 2, 2))
        self._counts = self._array(max(1 << _WIDEST_DIGIT, self._most_counted + _BLOCK))

    def keys_of(self, elements: Vector) -> Vector:
        """Return the keys of elements, or of their bits. The two zeros tie, and a NaN is worst."""
        if is_float(self.dtype):
            signed = np.dtype(f"i{self.dtype.itemsize}")
            bits, infinity = elements.bitcast(signed).cast(self.word), np.array(np.inf, self.dtype)
            magnitude = bits.binary("and", np.iinfo(signed).max)
            pair = (magnitude, -magnitude) if self.largest else (-magnitude, magnitude)
            is_nan = bits.like(int(infinity.view(signed))).binary("lt", magnitude)
            return is_nan.where(bits.like(self.worst), bits.binary("lt", 0).where(*pair))
        flipped = -self.worst - 1 if self.dtype.kind == "u" and self.dtype.itemsize >= 4 else 0
        return elements.cast(self.word).binary("xor", ~flipped if self.largest else flipped)

    def read(self, elements: Pointer, length: Size, bar: Size | None = None) -> Size:
        """Take a row, and return how many of its keys are at most `bar`."""
        k, self._length = self.k, length
        stored = np.dtype(f"i{self.dtype.itemsize}") if is_float(self.dtype) else self.dtype
        passed = [] if bar is None else [k.variable(0)]
        for at, lanes in k.pieces(length, [self.lanes, 1], carried=passed):
            keys = self.keys_of((elements + at * stored.itemsize).load(stored, lanes))
            self._key_at(at).store(keys)
            if bar is not None:
                flags = keys.binary("le", k.splat(bar, self.word, lanes))
                passed[0] = k.variable(passed[0] + count_bits("ctpop", flags.bits()))
        return passed[0] if passed else length

    def sort(self) -> Pointer:
        """Return all items of the row, in order."""
        k = self.k
        with k.loop(0, self._length, self.lanes) as at:
            indices = Vector.counting(k, at, 1, self.lanes).cast(self.word)
            self._item_at(self._items, at).store(
                interleave([self._key_at(at).load(self.word, self.lanes), indices])
            )
        return self._sorted(self._length)

    def select(self, wanted: Size, bar: Size | None = None, passed: Size | None = None) -> Pointer:
        """Return the `wanted` best items in order, among the `passed` whose keys are at most `bar`."""
        k = self.k
        groups = divide(2 * wanted + self.lanes - 1, self.lanes)[0] * self.lanes
        is_few = less(self._length if passed is None else passed, 2 * groups + 2)
        if is_few is True and bar is None:
            return self.sort()
        # The groups and then the chosen items pass through the same code, which is long.
        state: list[Any] = [self._items, k.variable(self.worst if bar is None else bar)]
        with k.loop(k.select(is_few, 1, 0), 2, carried=state) as stage:
            count = [k.variable(groups)]
            with k.when(equals(stage, 0)):
                self._find_least_of_groups(groups)
            with k.when(equals(stage, 1), count):
                count[0] = self._collect(state[1], wanted)
            items = self._sorted(count[0])
            found = self._item_at(items, wanted - 1).load(self.word, 1).lane(0)
            state[:] = items, k.variable(smaller(state[1], found))
        result: Pointer = state[0]
        return result

    def index(self, items: Pointer, rank: Size) -> Index:
        """Return where in the row an item came from."""
        place = self._item_at(items, rank) + self.word.itemsize
        return place.load(np.dtype(f"u{self.word.itemsize}"), 1).lane(0)

    def _find_least_of_groups(self, groups: Size) -> None:
        """A group's members lie an odd distance apart, so that few periods of the data line up with it."""
        k = self.k
        with k.loop(0, groups, self.lanes) as first:
            least = [k.full(self.worst, self.word, self.lanes)]
            with k.loop(first, self._length - self.lanes + 1, groups + 1, least) as at:
                least[0] = least[0].extreme("min", self._key_at(at).load(self.word, self.lanes))
            self._item_at(self._items, first).store(interleave(least * 2))

    def _collect(self, bar: Index, wanted: Size) -> Index:
        """Make items of the keys up to `bar`, and return their number. Late ties with `bar` are left out."""
        k, count = self.k, [self.k.variable(0)]
        with k.loop(0, self._length, _BLOCK, count) as start:
            limit = k.select(less(count[0], wanted), bar, larger(bar, -self.worst) - 1)
            keys = self._key_at(start).load(self.word, _BLOCK)
            flags = keys.binary("le", k.splat(limit, self.word, _BLOCK)).bits()
            inside = bitwise("lshr", k.variable(-1), larger(start + _BLOCK - self._length, 0))
            with k.set_bits(bitwise("and", inside, flags), count) as lane:
                item = self._item_at(self._items, count[0])
                item.store(self._key_at(start + lane).load(self.word, 1))
                (item + self.word.itemsize).store(k.splat(start + lane, self.word, 1))
                count[0] = k.variable(count[0] + 1)
        return count[0]

    def _sorted(self, count: Size) -> Pointer:
        k, result = self.k, [self._spare]
        is_short = self._is_short or less(count, self._most_counted + 1)
        with k.when(is_short):
            self._sort_by_counting(count)
        if is_short is not True:
            with k.when(less(self._most_counted, count), result):
                result[0] = self._sort_by_digits(count)
        return result[0]

    def _sort_by_counting(self, count: Size) -> None:
        k, word, lanes = self.k, self.word, self.lanes
        with k.loop(0, count, lanes) as first:
            keys = self._item_at(self._items, first).load(word, 2 * lanes).shuffle(range(0, 2 * lanes, 2))
            end, ranks = smaller(first + lanes, count), [keys.like(0)]
            for start, stop, relation in ((0, first, "le"), (first, end, None), (end, count, "lt")):
                with k.loop(start, stop, carried=ranks) as other:
                    key = self._item_at(self._items, other).load(word, 1).splat(lanes)
                    is_before = key.binary(relation or "lt", keys)
                    if not relation:
                        own = Vector.counting(k, 0, 1, lanes).cast(word)
                        is_earlier = k.splat(other - first, word, lanes).binary("lt", own)
                        is_before = is_before.binary("or", is_earlier.binary("and", key.binary("eq", keys)))
                    ranks[0] += is_before.cast(word)
            (self._counts + first * word.itemsize).store(ranks[0])
        with k.loop(0, count) as at:
            rank = (self._counts + at * word.itemsize).load(word, 1).lane(0)
            self._item_at(self._spare, rank).store(self._item_at(self._items, at).load(word, 2))

    def _sort_by_digits(self, count: Size) -> Pointer:
        k, word, unsigned = self.k, self.word, np.dtype(f"u{self.word.itemsize}")
        extremes = [k.full(x, word, self.lanes) for x in (self.worst, -self.worst - 1)]
        with k.loop(0, count, self.lanes, extremes) as at:
            pairs = self._item_at(self._items, smaller(at, count - self.lanes)).load(word, 2 * self.lanes)
            keys = pairs.shuffle(range(0, 2 * self.lanes, 2))
            extremes[:] = extremes[0].extreme("min", keys), extremes[1].extreme("max", keys)
        low = fold(extremes[0], lambda a, b: a.extreme("min", b)).lane(0)
        high = fold(extremes[1], lambda a, b: a.extreme("max", b)).lane(0)
        bits = 64 - count_bits("ctlz", k.variable(high - low))
        widest = smaller(64 - count_bits("ctlz", k.variable(count)) - 1, _WIDEST_DIGIT)
        passes = divide(bits + widest - 1, widest)[0]
        width = divide(bits + passes - 1, passes)[0]
        digits = bitwise("shl", k.variable(1), width)

        buffers = [self._items, self._spare]
        with k.loop(0, bits, width, buffers) as shift:

            def counter_of(at: Size) -> Pointer:
                key = self._item_at(buffers[0], at).load(word, 1).lane(0)
                return self._counts + (bitwise("lshr", key - low, shift) & (digits - 1)) * word.itemsize

            with k.loop(0, digits, self.lanes) as digit:
                (self._counts + digit * word.itemsize).store(k.full(0, word, self.lanes))
            with k.loop(0, count) as at:
                counter = counter_of(at)
                counter.store(counter.load(word, 1) + 1)
            total = [k.full(0, word, 1)]
            with k.loop(0, digits, carried=total) as digit:
                counter = self._counts + digit * word.itemsize
                own = counter.load(word, 1)
                counter.store(total[0])
                total[0] += own
            with k.loop(0, count) as at:
                counter, item = counter_of(at), self._item_at(buffers[0], at).load(word, 2)
                rank = counter.load(unsigned, 1)
                counter.store(rank + 1)
                self._item_at(buffers[1], rank.lane(0)).store(item)
            buffers.reverse()
        return buffers[0]

    def _array(self, words: Dim) -> Pointer:
        return self.k.scratch_tensor(self.word, words).at()

    def _key_at(self, index: Size) -> Pointer:
        return self._keys + index * self.word.itemsize

    def _item_at(self, items: Pointer, rank: Size) -> Pointer:
        return items + rank * self._item_bytes


def _either(k: KernelBuilder, condition: Any, chosen: Pointer, otherwise: Pointer) -> Pointer:
    return Pointer.to(k.variable(k.select(condition, chosen.address, otherwise.address)))


def _copy(source: Pointer, index: Size, target: Pointer, rank: Size, dtype: DType) -> None:
    bits = np.dtype(f"u{dtype.itemsize}")
    (target + rank * bits.itemsize).store((source + index * bits.itemsize).load(bits, 1))
