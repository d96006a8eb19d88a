"""Generates the functions that are a program's own: one computes its sizes, and the others order its steps.

Steps are data, which the scheduler walks. So the code here grows only with the distinct sizes and the
branches.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from nnjit.abi import Slot, Status, Word
from nnjit.compiler.graph import Dim, Expr, Guard, dims
from nnjit.compiler.llvm.builder import IRBuilder
from nnjit.compiler.llvm.function import Register
from nnjit.compiler.llvm.index import (
    Condition,
    Index,
    Size,
    differs,
    equals,
    less,
    of_atom,
    register_of,
)
from nnjit.compiler.llvm.memory import Pointer, Words
from nnjit.compiler.program import (
    SCRATCH,
    SCRATCH_EACH,
    THREAD_COUNTS,
    Address,
    Assign,
    Check,
    Instruction,
    Jump,
    Label,
    Load,
    Step,
    Strand,
    Swap,
)
from nnjit.compiler.scheduler import Private, run_alone
from nnjit.compiler.words import WordTable

_LARGEST_TERM = 1 << 44
"""No sum of as many such terms as a program can have overflows."""


def emit_body(
    table: WordTable,
    instructions: Sequence[Instruction],
    needs: Sequence[Sequence[Dim]],
    guards: Mapping[int, Sequence[Guard]],
) -> IRBuilder:
    """Return `body(words)`, given the sizes that each step needs and the guards of each `Check`."""
    k = IRBuilder(table.program.target, 1, is_hot=False)
    words, first, end, blocks = Words(k.parameter(0)), 0, 0, 0
    k.jump("resume")
    k.label("start")
    for position, instruction in enumerate([*instructions, Label("end")]):
        if isinstance(instruction, Step):
            end += 1
            continue
        if first < end or (isinstance(instruction, Jump) and not instruction.unless):
            k.label(f"block{(blocks := blocks + 1)}")
            words[Private.BLOCK] = blocks  # A run resumes here, so all of the block can be repeated.
            _emit_sizes(k, table, range(first, end), needs)
            status = k.call(words[Word.CODE] + words[Private.STEPS], words.address, first, end)
            k.leave_if(differs(status, 0), status)
            first = end
        _emit_control(k, table, instruction, position, guards.get(position), end - 1)
    k.leave_if(True, Status.DONE)
    k.label("resume")
    k.switch(words[Private.BLOCK], {block: f"block{block}" for block in range(1, blocks + 1)})
    k.jump("start")
    return k


def emit_strand(
    table: WordTable,
    instructions: Sequence[Instruction],
    strand: Strand,
    needs: Sequence[Sequence[Dim]],
    guards: Mapping[int, Sequence[Guard]],
) -> IRBuilder:
    """Return `strand(words, trips, scratch)`, which runs a loop on one thread and pauses after `trips`."""
    k = IRBuilder(table.program.target, 3, is_hot=False)
    start, stop = instructions.index(strand.head), instructions.index(strand.after)
    (left := k.stack(8)).set_word(k.parameter(1))
    first = end = sum(isinstance(x, Step) for x in instructions[:start])
    for position, instruction in enumerate(instructions[start : stop + 1], start):
        if isinstance(instruction, Step):
            end += 1
            continue
        if first < end:
            k.label(f"steps{first}")
            _emit_sizes(k, table, range(first, end), needs)
            run_alone(k, Words(k.parameter(0)), range(first, end), k.parameter(2))
            first = end
        if instruction == Jump(strand.head):
            left.set_word(trips := left.word() - 1)
            k.leave_if(less(trips, 1), Status.PAUSED)
        _emit_control(k, table, instruction, position, guards.get(position), end - 1)
    return k


def emit_prepare(table: WordTable, guards: Sequence[Guard]) -> IRBuilder:
    """Return `prepare(words)`. Call it last, once all words are known."""
    program = table.program
    k = IRBuilder(program.target, 1, is_hot=False)
    words, sizes = Words(k.parameter(0)), _Sizes(k, table)
    scratch = table.scratch_each()
    if program.tuned:
        column = sum(k.select(less(count, words[Word.THREADS]), 1, 0) for count in THREAD_COUNTS[:-1])
        for values, name in program.tuned.items():
            sizes.set(dims.symbol(name), words[table.append(*values) + column])
    for size, symbol in table.definitions.items():
        sizes.set(symbol, sizes.of(size))
    sizes.set(SCRATCH, sizes.of(table.arenas[program.host_arena]))
    words[table.number(SCRATCH_EACH)] = sizes.of(scratch)
    for size, word in table.early.items():
        words[word] = sizes.of(size, is_checked=size in table.exact)
    sizes.check(guards, 0)
    words[Word.IS_PREPARED] = 1
    return k


def place_guards(
    guards: Iterable[Guard], instructions: Sequence[Instruction], early: set[str]
) -> tuple[list[Guard], dict[int, list[Guard]]]:
    """Return the guards on early sizes, and the others by the position at which their symbols are all known.

    A guard on symbols that the program never learns belongs to a node that was dropped.
    """
    known_at = dict.fromkeys(early, -1)
    for position, instruction in enumerate(instructions):
        if isinstance(instruction, Check):
            known_at |= dict.fromkeys(instruction.symbols, position)
    placed: dict[int, list[Guard]] = defaultdict(list)
    for guard in guards:
        if guard.symbols <= known_at.keys():
            placed[max(known_at[name] for name in guard.symbols)].append(guard)
    return placed.pop(-1, []), dict(placed)


def _emit_control(
    k: IRBuilder,
    table: WordTable,
    instruction: Instruction,
    position: int,
    guards: Sequence[Guard] | None,
    last_step: int,
) -> None:
    words, sizes = Words(k.parameter(0)), _Sizes(k, table)
    match instruction:
        case Label(name):
            k.label(name)
        case Jump(label, unless):
            k.jump(label.name, sizes.fails(unless) if unless else True)
        case Check() if guards:
            words[Word.CHECK] = position
            sizes.check(guards, last_step)
        case Assign(values):
            computed = [sizes.of(value) for value in values.values()]
            sizes.check([], last_step)
            for name, value in zip(values, computed, strict=True):
                words[table.number(dims.symbol(name))] = value
        case Load(name, address, dtype):
            base, offset = table.locate(address)
            item = Pointer.to(k.variable(words[base] + sizes.of(offset))).load(dtype, 1)
            words[table.number(dims.symbol(name))] = item.lane(0)
        case Swap(a, b):
            one, other = (table.locate(Address(storage))[0] for storage in (a, b))
            for field in range(Slot.SIZE):
                words[one + field], words[other + field] = words[other + field], words[one + field]


def _emit_sizes(k: IRBuilder, table: WordTable, steps: range, needs: Sequence[Sequence[Dim]]) -> None:
    """Compute the late sizes of these steps."""
    words, sizes = Words(k.parameter(0)), _Sizes(k, table)
    for size in dict.fromkeys(size for step in steps for size in needs[step]):
        if isinstance(size, Expr) and not size.is_symbol and not size.symbols <= table.program.early:
            words[table.number(size)] = sizes.of(size, is_checked=size in table.exact)
    sizes.check([], steps.start)


class _Sizes:
    """Evaluates sizes in one stretch of code during which no symbol changes, and notices overflow."""

    def __init__(self, k: IRBuilder, table: WordTable) -> None:
        self._k, self._table, self._words = k, table, Words(k.parameter(0))
        self._products: dict[tuple[dims.Atom, ...], Size] = {(): 1}
        self._overflows: dict[tuple[dims.Atom, ...], Register] = {}
        self._factors: dict[tuple[dims.Atom, ...], int] = {}
        """The largest factor with which each product of atoms has been used."""

    def of(self, size: Dim, *, is_checked: bool = True) -> Size:
        if not isinstance(size, Expr):
            return int(size)
        total: Size = 0
        for atoms, factor in size.terms.items():
            total += self._product(atoms) * factor
            if is_checked and (len(atoms) > 1 or (atoms and abs(factor) > 1)):
                self._factors[atoms] = max(self._factors.get(atoms, 1), abs(factor))
        return total

    def set(self, symbol: Expr, value: Size) -> None:
        self._words[self._table.number(symbol)] = value

    def fails(self, guard: Guard) -> Condition:
        difference = self.of(guard.difference)
        return {">=": less, "==": differs, "!=": equals}[guard.relation](difference, 0)

    def check(self, guards: Sequence[Guard], step: int) -> None:
        """Return from the function if a guard fails, or if a size so far is too large."""
        k, failures = self._k, [*map(self.fails, guards)]
        if failures:
            k.leave_if(self._any(failures), Status.GUARD)
        excesses = [less(_LARGEST_TERM // n, abs(self._product(atoms))) for atoms, n in self._factors.items()]
        excesses += [
            flag
            for atoms in self._factors
            for n in range(len(atoms))
            if (flag := self._overflows.get(atoms[: n + 1]))
        ]
        if excesses:
            with k.when(self._any(excesses)):
                self._words[Word.STEP] = max(step, 0)
                k.leave_if(True, Status.BAD_SIZE)

    def _any(self, conditions: Sequence[Condition]) -> Condition:
        result: Condition = True in conditions
        for flag in conditions if not result else ():
            if not isinstance(flag, bool):
                result = (
                    flag if isinstance(result, bool) else self._k.emit(f"or i1 {result.text}, {flag.text}")
                )
        return result

    def _product(self, atoms: tuple[dims.Atom, ...]) -> Size:
        if atoms not in self._products:
            self._products[atoms] = self._atom(atoms[0]) if len(atoms) == 1 else self._multiply(atoms)
        return self._products[atoms]

    def _multiply(self, atoms: tuple[dims.Atom, ...]) -> Size:
        k, pair = self._k, "{i64, i1}"
        operands = [("i64", register_of(self._product(part)).text) for part in (atoms[:-1], atoms[-1:])]
        result = k.emit(k.intrinsic("smul.with.overflow.i64", pair, *operands))
        self._overflows[atoms] = k.emit(f"extractvalue {pair} {result.text}, 1")
        return Index.of(k, k.emit(f"extractvalue {pair} {result.text}, 0"))

    def _atom(self, atom: dims.Atom) -> Size:
        if atom.kind == "symbol":
            return self._words[self._table.number(dims.symbol(atom.text))]
        a, b = map(self.of, atom.operands)
        return of_atom(atom.kind, a, b)
