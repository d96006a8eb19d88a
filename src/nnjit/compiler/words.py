"""Numbers the words of a program's runs, and gives each storage its base word and its offset from that."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from nnjit.abi import Slot, Word
from nnjit.compiler import arena
from nnjit.compiler.graph import Dim, Expr, dims
from nnjit.compiler.program import SCRATCH, SCRATCH_EACH, SCRATCH_GAP, THREADS, Address, Program
from nnjit.compiler.scheduler import Private
from nnjit.compiler.views import Storage
from nnjit.runtime.memory import ALIGNMENT, Memory

_LINE_WORDS = 8
"""A word that a strand writes has so many unused ones on each side, to keep its cache line its own."""


class WordTable:
    """Each distinct constant, symbol and expression has one word."""

    def __init__(self, program: Program, memories: Mapping[str, Memory]) -> None:
        self.program, self.initial = program, [0] * Private.END
        self.definitions: dict[Expr, Expr] = {}
        """The early symbols that stand for expressions, in the order in which they can be computed."""
        self.early: dict[Expr, int] = {}
        """The expressions that `prepare` computes."""
        self.exact: set[Dim] = set()
        """The sizes that must not overflow, unlike the flops and bytes that only steer and report."""
        self.slots: dict[int, str] = {}
        """The memory of each buffer, by its base word. A memory's arena is its first."""
        self.arenas: dict[Storage, Dim] = {}
        self.weights: dict[tuple[int, str], int] = {}
        """The base word of each blob in each memory."""
        self._numbers: dict[Dim, int] = {
            0: Word.ZERO,
            THREADS: Word.THREADS,
            SCRATCH: Private.SCRATCH,
            SCRATCH_EACH: Private.SCRATCH_EACH,
        }
        self._places: dict[Storage, tuple[int, Dim]] = {}
        self._place_temporaries(memories)

    def number(self, size: Dim) -> int:
        """Return the word that holds `size`. A late expression must be computed before each use."""
        if size not in self._numbers:
            is_contended = isinstance(size, Expr) and not size.symbols.isdisjoint(self.program.contended)
            gap = [0] * _LINE_WORDS * is_contended
            word = self.append(*gap, 0 if isinstance(size, Expr) else int(size), *gap) + len(gap)
            self._numbers[size] = word
            if isinstance(size, Expr) and not size.is_symbol and size.symbols <= self.program.early:
                self.early[size] = word
        return self._numbers[size]

    def append(self, *values: int) -> int:
        self.initial += values
        return len(self.initial) - len(values)

    def locate(self, address: Address) -> tuple[int, Dim]:
        """Return the base word of an address, and its offset from that."""
        root = address.storage.root
        if root not in self._places:
            is_new = root.space != "blob" or (root.index, root.memory) not in self.weights
            base = self.append(0) if is_new else self.weights[root.index, root.memory]
            if root.space == "blob":
                self.weights[root.index, root.memory] = base
            self._places[root] = base, 0
        base, offset = self._places[root]
        return base, offset + address.offset

    def define(self, size: Dim) -> Dim:
        if not isinstance(size, Expr) or size.is_symbol:
            return size
        if size not in self.definitions:
            self.definitions[size] = dims.symbol(self.program.fresh_name("bytes"))
            self.program.early |= self.definitions[size].symbols
        return self.definitions[size]

    def scratch_each(self) -> Dim:
        """Return the bytes of the arena that each thread needs for itself, unless data asks for more."""
        most = arena.largest(
            (self.define(dims.maximum(n, 0)) for n in self.program.early_scratch), self.define
        )
        return most + SCRATCH_GAP * (most != 0)

    def fixed_arena_bytes(self) -> int | None:
        """Return all the working memory of a run on one thread, if neither shapes nor data can change it."""
        sizes = {name: values[0] for values, name in self.program.tuned.items()} | {str(THREADS): 1}
        total = self.arenas[self.program.host_arena] + self.scratch_each()
        for size, symbol in self.definitions.items():
            if size.symbols <= sizes.keys():
                sizes[str(symbol)] = int(dims.evaluate(size, sizes))
        is_fixed = len(self.slots) == 1 and not self.program.has_late_scratch
        return (
            int(dims.evaluate(total, sizes))
            if is_fixed and dims.symbols_in([total]) <= sizes.keys()
            else None
        )

    def _place_temporaries(self, memories: Mapping[str, Memory]) -> None:
        program = self.program
        groups: dict[tuple[str, str, bool], list[Storage]] = defaultdict(list)
        for storage, life in program.lifetimes.items():
            groups[storage.memory, life.lane, program.is_late(storage)].append(storage)
        for (memory, lane), whole in program.arenas.items():
            slot, early, late = (
                self._new_slot(memory),
                groups[memory, lane, False],
                groups[memory, lane, True],
            )
            alignment = max(memories[memory].alignment, ALIGNMENT)
            offsets, nbytes = arena.arrange([*map(self._block, early)], alignment, self.define)
            self._places |= {
                x: (slot, offset) for x, offset in zip([whole, *early], [0, *offsets], strict=True)
            }
            self.arenas[whole] = nbytes + ALIGNMENT * bool(early)
            numbers = arena.share_buffers([*map(self._block, late)])
            slots = [self._new_slot(memory) for _ in set(numbers)]
            self._places |= {x: (slots[number], 0) for x, number in zip(late, numbers, strict=True)}
        self.initial[Private.ARENA] = self._places[program.host_arena][0]

    def _new_slot(self, memory: str) -> int:
        slot = self.append(*[0] * Slot.SIZE)
        self.slots[slot] = memory
        return slot

    def _block(self, storage: Storage) -> arena.Block:
        life = self.program.lifetimes[storage]
        return arena.Block(storage.nbytes, dims.example(storage.nbytes), life.first, life.last)
