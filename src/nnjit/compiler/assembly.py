"""Turns a finished program into its part of an image: code, the table of steps, the words, and a manifest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from nnjit.compiler import entry, python_call, scheduler
from nnjit.compiler.graph import Dim, Guard, dims
from nnjit.compiler.llvm import link
from nnjit.compiler.llvm.builder import IRBuilder
from nnjit.compiler.llvm.library import Library
from nnjit.compiler.program import Address, Operand, Program, Step, Word
from nnjit.compiler.scheduler import Private, StepWord
from nnjit.compiler.views import Storage
from nnjit.compiler.words import WordTable
from nnjit.host import Target
from nnjit.runtime.memory import Memory
from nnjit.types import name_of

_SUPPORT: dict[str, tuple[Callable[[IRBuilder], None], int, bool]] = {
    "work": (scheduler.work, 2, True),
    "stop": (scheduler.stop, 2, True),
    "prepare": (scheduler.prepare, 2, True),
    "run": (scheduler.run, 2, True),
    "call": (python_call.call, 3, True),
    "run_steps": (scheduler.run_steps, 3, False),
}
"""The functions in every image, with their number of parameters, and whether the system calls them."""
_HOT = ("work", "run_steps")


def add_support(library: Library, target: Target, system: str) -> dict[str, str]:
    """Have the functions that every image holds compiled, and return their keys by name."""
    return {name: library.add(_support_function(name, target, system)) for name in _SUPPORT}


@functools.cache
def _support_function(name: str, target: Target, system: str) -> IRBuilder:
    generate, parameters, is_exported = _SUPPORT[name]
    generate(k := IRBuilder(target, parameters, system, is_exported=is_exported, is_hot=name in _HOT))
    return k


class Assembler:
    """Assembles one program. `encode` its inputs and outputs, then call `finish`."""

    def __init__(self, program: Program, memories: Mapping[str, Memory]) -> None:
        self._program, self._table = program, WordTable(program, memories)
        opening = [program.reserve_arena(*pair) for pair in self._table.arenas.items()]
        self._instructions = [*opening, *program.instructions]
        if not isinstance(self._instructions[-1], Step):
            # The outputs' sizes are computed with the last step's.
            self._instructions.append(Step(opening[0].kernel, tasks=0))
        self.steps = [step for step in self._instructions if isinstance(step, Step)]
        self.checks: dict[str, list[list[Any]]] = {}
        """For each place where guards on data may fail, the symbols in them and their words."""
        self._needs: list[Dim] = []
        """The sizes that have been given words since this was last emptied."""

    def encode(self, item: Any) -> Any:
        """Return `item` with a port for each `Operand` in it, and a number for each `Word`."""
        match item:
            case Operand(type, address):
                base, offset = self._address(address)
                shape, is_late = [*map(self._word, type.shape)], self._program.is_late(address.storage)
                memory = address.storage.root.memory
                return [memory, name_of(type.dtype), shape, base, offset, self._word(type.nbytes), is_late]
            case Word(Storage() as storage):
                return self._address(Address(storage))[0]
            case Word(size):
                return self._word(size)  # type: ignore[arg-type]
            case dict():
                return {key: value if key == "op" else self.encode(value) for key, value in item.items()}
            case list():
                return [*map(self.encode, item)]
        return item

    def finish(self, guards: Iterable[Guard], support: Mapping[str, str]) -> dict[str, Any]:
        """Return the fields of the manifest that running needs."""
        program, table, writer = self._program, self._table, self._program.writer
        last_needs, rows, arguments, host_steps, needs = self._needs, [], list[int](), [], []
        for number, step in enumerate(self.steps):
            self._needs = []
            arguments += map(self._word, reversed(step.sizes))
            rows.append([0, 8 * len(arguments), self._word(step.tasks), 0, 0])
            arguments += [word for address in step.addresses for word in self._address(address)]
            if step.action:
                host_steps.append((number, self.encode(step.action)))
            table.exact.update(self._needs)
            rows[-1][StepWord.FLOPS :] = self._word(step.flops), self._word(step.traffic)
            needs.append(self._needs)
        needs[-1] += last_needs
        table.exact.update(last_needs)
        extras = self.encode({"overlaps": program.overlaps, "plugin_calls": program.plugin_calls})

        early_guards, late_guards = entry.place_guards(guards, self._instructions, program.early)
        self.checks = {
            str(position): [
                [name, table.number(dims.symbol(name))]
                for name in sorted(dims.symbols_in(x.difference for x in own))
            ]
            for position, own in late_guards.items()
        }
        own = [
            entry.emit_body(table, self._instructions, needs, late_guards),
            *(entry.emit_strand(table, self._instructions, x, needs, late_guards) for x in program.strands),
            entry.emit_prepare(table, early_guards),
        ]
        body, *strands, prepare = map(program.library.add, own)
        callers = [action for _, action in host_steps if "entry" in action]
        kernels = [*filter(None, (x.kernel for x in self.steps)), *(action["entry"] for action in callers)]
        keys = list(dict.fromkeys([*support.values(), body, *strands, prepare, *kernels]))
        functions = program.library.code_of(keys)
        code, offsets = link.join([*functions, b""])
        start, table_start = dict(zip(keys, offsets, strict=False)), offsets[-1]
        for action in callers:
            action["entry"] = start[action["entry"]]
        for strand, key in zip(program.strands, strands, strict=True):
            table.initial[table.number(strand.entry)] = start[key]
        for row, step in zip(rows, self.steps, strict=True):
            row[StepWord.KERNEL] = start[step.kernel] if step.kernel else StepWord.HOST
            row[StepWord.ARGUMENTS] += table_start + 8 * StepWord.SIZE * len(rows)
        code += np.array([*(word for row in rows for word in row), *arguments], "<i8").tobytes()
        entries = {name: start[key] for name, key in support.items()}
        places = start[prepare], start[body], entries.pop("run_steps"), table_start, entries["run"]
        table.initial[Private.PREPARE : Private.RUN + 1] = places
        return {
            "target": program.target.name,
            "architecture": program.target.architecture,
            "features": sorted(program.target.features),
            "code": writer.add(code),
            "worker": writer.add(code[: entries["prepare"]]),  # It outlives the image that starts a pool.
            "entries": entries,
            "words": writer.add(np.array(table.initial, "<i8")),
            "weights": [[base, blob, memory] for (blob, memory), base in table.weights.items()],
            "buffers": [*table.slots.items()],
            "arenas": [table.locate(Address(arena))[0] for arena in table.arenas],
            "arena_bytes": table.fixed_arena_bytes(),
            "objects": np.fromiter(program.objects, object, len(program.objects)),
            "steps": len(rows),
            "host_steps": host_steps,
            **extras,
        }

    def _word(self, size: Dim) -> int:
        self._needs.append(size)
        return self._table.number(size)

    def _address(self, address: Address) -> Sequence[int]:
        base, offset = self._table.locate(address)
        return base, self._word(offset)
