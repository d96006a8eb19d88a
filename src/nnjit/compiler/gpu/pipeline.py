"""The parts of a warp-specialised kernel, which compute capability 9.0 runs best.

One *producer* thread has the copy engine (TMA) fill a ring of tiles, and *consumer* warp groups multiply
them. The groups are persistent: there is one for each unit, and it takes one item of work after another.
"""

from __future__ import annotations

from collections.abc import Callable

from nnjit.compiler.gpu.index import Code, Index
from nnjit.compiler.gpu.kernel import THREAD, Kernel
from nnjit.compiler.graph import Dim
from nnjit.devices.device import WARP

WARP_GROUP = 4 * WARP
BARRIER_BYTES = 512
"""Enough shared memory for all of a kernel's barriers. They come after its tiles, which must be aligned."""
_REGISTERS_PER_LANE = 512
"""A unit's registers, for each thread of a warp group."""


def _barriers(k: Kernel, count: int, arrivals: int) -> str:
    barriers = k.shared("u64", 8 * count)
    with k.when("THREAD == 0"), k.loop(count) as i:
        k.line(f"init_barrier({barriers} + {i}, {arrivals});")
    return barriers


class Ring:
    """The barriers by which slots pass from the producer to the consumers' `warps`, and back.

    Both sides count the fills since the kernel began. A fill's slot and phase follow from that `count`.
    """

    def __init__(self, k: Kernel, slots: int, warps: int) -> None:
        self.k, self.slots = k, slots
        self._filled, self._emptied = _barriers(k, slots, 1), _barriers(k, slots, warps * k.cluster)

    def slot(self, count: Index) -> Index:
        return count % self.slots

    def barrier(self, count: Index) -> str:
        """Return the barrier at which a fill's copies arrive."""
        return f"{self._filled} + {self.slot(count)}"

    def await_room(self, count: Index) -> None:
        """Wait until the slot is free in the whole cluster."""
        self.k.line(f"await_barrier({self._emptied} + {self.slot(count)}, {(count // self.slots + 1) % 2});")

    def expect(self, count: Index, nbytes: int) -> None:
        self.k.line(f"expect_bytes({self.barrier(count)}, {nbytes});")

    def receive(self, count: Index) -> None:
        self.k.line(f"await_barrier({self.barrier(count)}, {count // self.slots % 2});")

    def release(self, count: Index) -> None:
        self.k.line(f"arrive<{self.k.cluster}>({self._emptied} + {self.slot(count)});")


class Turns:
    """Lets `teams` of consumers start their products in turn, so that one's other work hides behind them."""

    def __init__(self, k: Kernel, teams: int, warps: int) -> None:
        self.k, self._teams = k, teams
        self._barriers = _barriers(k, teams, warps) if teams > 1 else ""

    def take(self, team: Index, count: Index) -> None:
        """Wait for the team's turn, which it has had `count` times. The first team begins."""
        if self._barriers:
            self.k.line(f"await_barrier({self._barriers} + {team}, ({count} + ({team} == 0)) & 1);")

    def hand_over(self, team: Index) -> None:
        if self._barriers:
            self.k.line(f"arrive<1>({self._barriers} + {(team + 1) % self._teams});")


def consumer_registers(consumers: int, producer_registers: int = 24) -> int:
    """Return how many a consumer's thread gets, of those that the kernel starts with."""
    total = _REGISTERS_PER_LANE // (consumers + 1) // 8 * 8 * (consumers + 1)
    return (total - producer_registers) // consumers // 8 * 8


def specialize(
    k: Kernel,
    consumers: int,
    produce: Callable[[], None],
    consume: Callable[[Index], None],
    producer_registers: int = 24,
) -> None:
    """Give the warp groups their roles, once all barriers are made. One warp runs `produce`.

    The producer's warp group needs few registers, and leaves the rest to the consumers.
    """
    k.threads = (consumers + 1) * WARP_GROUP
    k.line(*(f"prefetch_map(m{i});" for i in range(len(k.maps))), f"publish_barriers<{k.cluster}>();")
    warp = k.index(Code(f"uniform({THREAD // WARP})"), "warp")
    with k.when(f"{warp} >= {4 * consumers}"):
        k.line(f"give_registers<{producer_registers}>();")
        with k.when(f"{warp} == {4 * consumers}"):
            produce()
        k.line("await_inputs();", *["sync_cluster();"] * (k.cluster > 1))
    with k.block("else"):
        k.line(f"take_registers<{consumer_registers(consumers, producer_registers)}>();")
        k.line("await_inputs();")
        consume(warp // 4)
        k.line(*["sync_cluster();"] * (k.cluster > 1))  # A group must outlive the signals that it is sent.


def in_bands(k: Kernel, item: Index, rows: Dim, columns: Dim, height: int) -> tuple[Index, Index]:
    """Return an item's row and column, in an order that crosses bands of `height` rows, column by column.

    Items that run at the same time then share most of their operands, which stay in the L2 cache.
    """
    if isinstance(rows, int) and rows <= height:
        return k.index(item % rows), k.index(item // rows)
    area = k.size(columns * height)
    top, within = k.index(item // area * height), k.index(item % area)
    own = height if rows % height == 0 else k.index(Code(f"min({height}, {k.size(rows)} - {top})"))
    return k.index(top + within % own), k.index(within // own)
