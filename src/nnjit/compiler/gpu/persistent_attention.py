"""The attention of compute capability 9.0: persistent groups, whose softmax overlaps their products."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from nnjit.compiler.gpu.bulk import BoxLoader, can_load_in_bulk
from nnjit.compiler.gpu.cores import LANE, wgmma
from nnjit.compiler.gpu.index import Code, Index
from nnjit.compiler.gpu.kernel import GROUP, THREAD, Kernel
from nnjit.compiler.gpu.pipeline import BARRIER_BYTES, Ring, Turns, in_bands, specialize
from nnjit.compiler.gpu.softmax import Heads, RunningSoftmax
from nnjit.compiler.gpu.tiles import Matrix, Tile
from nnjit.compiler.graph import Dim, dims, product
from nnjit.compiler.views import View
from nnjit.devices.device import VECTOR_BYTES, WARP, Device
from nnjit.devices.tensor_map import ROW_BYTES

_QUERIES = 64
"""Of one consumer."""
_PANEL = ROW_BYTES // 2
"""Heads lie in shared memory as panels of so many channels."""
_READERS = 4
"""How many groups at least read the same keys at a time, for the L2 cache to serve most of them."""
_MOST_STAGES = 4
_FILLS = Code("fills")
"""How many blocks of keys have passed through their ring."""


class Blocking(NamedTuple):
    """A group has so many consumers, and they take so many keys at a time."""

    consumers: int
    keys: int


def can_be_persistent(device: Device, heads: Heads) -> bool:
    matrices = (Matrix(view, view.rank - 2) for view in (heads.q, heads.keys, heads.values))
    return device.has_warp_groups and all(map(can_load_in_bulk, matrices))


def prefers_persistent(heads: Heads) -> Dim:
    """Return 1 where this kernel is the quicker, and otherwise 0.

    It starts slowly, and few queries leave consumers without work.
    """
    rows, work = heads.queries * _heads_sharing_keys(heads), heads.length * heads.depth
    return dims.minimum(rows // (_QUERIES + 1), 1) * dims.minimum(work // (128 * 32 + 1), 1)


def choose_blocking(device: Device, heads: Heads) -> Blocking:
    """Blocks of keys are as even as they can be. A third consumer hides more of narrow heads' softmax."""
    widest, length = max(heads.depth, heads.width), heads.length
    most = 64 if widest > 128 or heads.visibility.always_masks else 128
    keys = dims.round_up(-(-length // -(-length // most)), 16) if isinstance(length, int) and length else most
    is_plain = widest <= 64 and not heads.visibility.views and isinstance(heads.q.type.size, int)
    two, three = (n * dims.ceil_div(product(_items(heads, n)), device.units) for n in (2, 3))
    return Blocking(3 if is_plain and 0.92 * int(three) < int(two) else 2, int(keys))


def emit_persistent_attention(k: Kernel, heads: Heads) -> None:
    _Attention(k, heads, choose_blocking(k.device, heads)).emit()


class _Panels:
    """A ring of slots, each for `count` blocks of `rows` rows of a tensor."""

    def __init__(self, k: Kernel, view: View, rows: int, slots: int, count: int = 1) -> None:
        self.rows, self.slots, self._count, self._panels = rows, slots, count, _panels(view)
        self.nbytes = count * self._panels * rows * ROW_BYTES
        self._tile = Tile(k, view.dtype, rows, _PANEL, slots * count * self._panels)
        self._loader = BoxLoader(k, Matrix(view, view.rank - 2), rows)

    def start(self, fill: Index, block: Index = 0, panel: int = 0) -> str:
        return self._tile.start_of((fill % self.slots * self._count + block) * self._panels + panel, 0)

    def load(self, ring: Ring, fill: Index, batch: Index, row: Index, block: int = 0) -> None:
        corner = self._loader.locate(batch, row)
        for panel in range(self._panels):
            self._loader.load(self.start(fill, block, panel), ring.barrier(fill), corner, panel * _PANEL)

    def chunk_at(self, channel: int) -> int:
        """Return a channel's distance from a block's start, as descriptors count it."""
        return (channel // _PANEL * self.rows * ROW_BYTES + channel % _PANEL * 2) // VECTOR_BYTES


class _Attention:
    """An item of work gives each consumer 64 queries. They share its keys, which load once for all.

    Heads that share keys are neighbours in an item. A consumer scores the next block of keys and sums the
    values of the last while it computes a softmax, and the consumers take turns at the tensor cores.
    """

    def __init__(self, k: Kernel, heads: Heads, blocking: Blocking) -> None:
        self.k, self.heads, (self.consumers, self.keys) = k, heads, blocking
        self.group = _heads_sharing_keys(heads)
        self.batches, self.parts = _items(heads, self.consumers)
        k.groups = dims.minimum(self.batches * self.parts, k.device.units)

        q_bytes = self.consumers * _panels(heads.q) * _QUERIES * ROW_BYTES
        stage_bytes = (_panels(heads.keys) + _panels(heads.values)) * self.keys * ROW_BYTES
        room = k.device.shared_bytes - BARRIER_BYTES
        q_slots = 1 + (2 * q_bytes + 2 * stage_bytes <= room)
        stages = min(_MOST_STAGES, (room - q_slots * q_bytes) // stage_bytes)
        self.q = _Panels(k, heads.q, _QUERIES, q_slots, self.consumers)
        self.key, self.value = (_Panels(k, x, self.keys, stages) for x in (heads.keys, heads.values))
        self.q_ring, self.key_ring, self.value_ring = (
            Ring(k, x.slots, 4 * self.consumers) for x in (self.q, self.key, self.value)
        )
        self.turns = Turns(k, self.consumers, 4)
        self.ranges = k.shared("i32", 8 * q_slots)
        """For each slot of queries, the blocks of keys that they see."""

    def emit(self) -> None:
        self.k.line("i32 fills = 0;")
        specialize(self.k, self.consumers, self._produce, self._consume, 40 if self.consumers == 2 else 32)

    @contextmanager
    def _each_item(self) -> Iterator[tuple[Index, Index, Index]]:
        """Give the item's number in this group, its batch of keys, and its part of their queries.

        The last queries come first, since a causal mask leaves them the most keys. The groups take the items
        forwards and backwards in turn, which evens out their shares.
        """
        k, groups = self.k, self.k.size(self.k.groups)
        items = self.batches * self.parts
        with k.loop(k.size(dims.ceil_div(items, k.device.units)), unroll=False) as number:
            item = k.index(number * groups + Code(f"({number % 2} ? {groups} - 1 - GROUP : {GROUP})"))
            k.line(f"if ({item} >= {k.size(items)}) break;")
            band = max(1, k.device.units // _READERS) if self.heads.visibility.bounds else 1
            batch, part = in_bands(k, item, self.batches, self.parts, band)
            yield number, batch, k.index(Code(f"({k.size(self.parts - 1)} - {part})"))

    def _queries(self, batch: Index, part: Index, consumer: Index) -> tuple[Index, Index]:
        """Return the batch of a consumer's queries, and the first of them."""
        number, group = part * self.consumers + consumer, self.k.size(self.group)
        return self.k.index(batch * group + number % group), self.k.index(number // group * _QUERIES)

    def _produce(self) -> None:
        k, heads = self.k, self.heads
        k.line("await_inputs();")
        heads.visibility.declare_reach(k)
        with self._each_item() as (number, batch, part):
            queries = [self._queries(batch, part, i) for i in range(self.consumers)]
            rows = [(own, row + LANE + below) for own, row in queries for below in range(0, _QUERIES, WARP)]
            first, end = heads.visibility.blocks(k, rows, heads.length, self.keys)
            with k.when("is_elected()"):
                self.q_ring.await_room(number)
                k.line(*(f"{self._range(number, i)} = {x};" for i, x in enumerate((first, end))))
                self.q_ring.expect(number, self.q.nbytes)
                for consumer, (own, row) in enumerate(queries):
                    self.q.load(self.q_ring, number, own, row, consumer)
                with k.loop(end, first, unroll=False) as block:
                    for panels, ring in (self.key, self.key_ring), (self.value, self.value_ring):
                        ring.await_room(_FILLS)
                        ring.expect(_FILLS, panels.nbytes)
                        panels.load(ring, _FILLS, batch * k.size(self.group), block * self.keys)
                    k.line("fills++;")

    def _range(self, number: Index, side: int) -> str:
        return f"{self.ranges}[{self.q_ring.slot(number) * 2 + side}]"

    def _consume(self, consumer: Index) -> None:
        k = self.k
        self.heads.visibility.declare_reach(k)
        with self._each_item() as (number, batch, part):
            own, row = self._queries(batch, part, consumer)
            softmax = RunningSoftmax(k, self.heads, self.keys, own, row + THREAD // WARP % 4 * 16)
            self.q_ring.receive(number)
            first, end = (
                (k.index(Code(f"uniform({self._range(number, side)})")) for side in range(2))
                if self.heads.visibility.bounds
                else self.heads.visibility.blocks(k, (), self.heads.length, self.keys)
            )
            q = k.variable("const u64", f"describe<{ROW_BYTES}>({self.q.start(number, consumer)})")
            softmax.compare_bounds()
            with k.when(f"{first} < {end}"):
                self._attend(softmax, consumer, q, first, None)
                with k.loop(end, first + 1, unroll=False) as block:
                    self._attend(softmax, consumer, q, block, _FILLS - 1)
                self.q_ring.release(number)
                self._start_summing(softmax, _FILLS - 1)
                self._finish_summing(_FILLS - 1)
            with k.block("else"):
                self.q_ring.release(number)
            softmax.store()

    def _attend(
        self, softmax: RunningSoftmax, consumer: Index, q: str, block: Index, last: Index | None
    ) -> None:
        """Weigh a block of keys, and meanwhile sum the values of the fill that came `last`."""
        k, heads = self.k, self.heads
        self.key_ring.receive(_FILLS)
        keys = k.variable("const u64", f"describe<{ROW_BYTES}>({self.key.start(_FILLS)})")
        self.turns.take(consumer, _FILLS)
        k.line("open_products();")
        for channel in range(0, heads.depth, 16):
            operands = f"{q} + {self.q.chunk_at(channel)}, {keys} + {self.key.chunk_at(channel)}"
            k.line(f"{wgmma(k, self.keys, heads.q.dtype)}(scores, {operands}, {channel > 0:d});")
        k.line("commit_products();")
        if last is not None:
            self._start_summing(softmax, last)
        self.turns.hand_over(consumer)
        if heads.visibility.always_masks:
            softmax.fetch_mask(block * self.keys)
        k.line(f"await_products<{last is not None:d}>();")
        self._settle("scores", self.keys // 2)
        self.key_ring.release(_FILLS)
        with k.block(""):
            softmax.weigh(block * self.keys)
        # Without a branch here, the assembler would wait for the sums before it starts on the softmax.
        self._settle("scores", self.keys // 2)
        self.value_ring.receive(_FILLS)
        if last is not None:
            self._finish_summing(last)
        softmax.pack()
        k.line("fills++;")

    def _start_summing(self, softmax: RunningSoftmax, fill: Index) -> None:
        k, heads = self.k, self.heads
        softmax.rescale()
        values = k.variable(
            "const u64", f"describe_panels<{self.value.chunk_at(_PANEL)}>({self.value.start(fill)})"
        )
        multiply = wgmma(k, heads.width, heads.q.dtype, from_registers=True)
        self._settle("results", heads.width // 2)
        self._settle("weights", self.keys // 4)
        k.line("open_products();")
        for key in range(0, self.keys, 16):
            k.line(
                f"{multiply}(results, weights + {key // 4}, {values} + {key * ROW_BYTES // VECTOR_BYTES}, 1);"
            )
        k.line("commit_products();")

    def _finish_summing(self, fill: Index) -> None:
        self.k.line("await_products<0>();")
        self._settle("results", self.heads.width // 2)
        self._settle("weights", self.keys // 4)
        self.value_ring.release(fill)

    def _settle(self, array: str, count: int) -> None:
        with self.k.loop(count) as i:
            self.k.line(f"settle({array}[{i}]);")


def _items(heads: Heads, consumers: int) -> tuple[Dim, Dim]:
    """Return the number of distinct keys in the batch, and into how many parts their queries fall."""
    group = _heads_sharing_keys(heads)
    return product(heads.q.shape[:-2]) // group, dims.ceil_div(
        dims.ceil_div(heads.queries, _QUERIES) * group, consumers
    )


def _panels(view: View) -> int:
    return -(-int(view.shape[-1]) // _PANEL)


def _heads_sharing_keys(heads: Heads) -> Dim:
    """Return how many neighbours in the batch have the same keys and values."""
    group: Dim = 1
    for axis in reversed(range(heads.q.rank - 2)):
        if heads.keys.varies_along(axis) or heads.values.varies_along(axis):
            break
        group *= heads.q.shape[axis]
    return group
