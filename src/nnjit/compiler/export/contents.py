"""A library's constants: the programs' code end to end, and their weights and tables as read-only data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnjit.abi import Word
from nnjit.compiler.export.ports import states_of, visible_ports
from nnjit.host import TARGETS
from nnjit.runtime.image import Image
from nnjit.runtime.memory import ALIGNMENT
from nnjit.runtime.saved import Stored
from nnjit.runtime.steps import Port
from nnjit.types import Array, Description, Request

_NEVER_NS = 1 << 62


class ProgramWord:
    """A row of the table of programs. All but the counts are offsets into the code or the data."""

    CODE, PREPARE, RUN, WORK, STOP = range(5)
    WORDS, WORD_COUNT = 5, 6
    WEIGHTS, WEIGHT_COUNT = 7, 8
    """The numbers of the words that hold an offset into the data, and must become an address."""
    SLOTS, SLOT_COUNT = 9, 10
    CALLS, CALL_COUNT = 11, 12
    """For each call of a native plug-in: its number, and the words for its address and the state."""
    PORTS = 13
    SIZE = 14


class PortWord:
    """A row of a program's table of ports: inputs, states, outputs, and the states again."""

    BASE, OFFSET, NBYTES, IS_LATE, RANK, AXES = range(6)


class Section:
    """Aligned blobs, each stored once."""

    def __init__(self) -> None:
        self.parts: dict[int, Array] = {}
        """By offset."""
        self.nbytes = 0
        self._offsets: dict[tuple[int, bytes], list[int]] = {}

    def add(self, content: Array | bytes) -> int:
        """Return the offset of `content`."""
        dense = (
            np.frombuffer(content, np.uint8) if isinstance(content, bytes) else np.ascontiguousarray(content)
        )
        blob = dense.reshape(-1).view(np.uint8)
        similar = self._offsets.setdefault((blob.nbytes, blob[:: blob.nbytes // 64 + 1].tobytes()), [])
        for offset in similar:
            if np.array_equal(self.parts[offset], blob):
                return offset
        similar.append(offset := self.nbytes)
        self.parts[offset] = blob
        self.nbytes += -(-max(blob.nbytes, 1) // ALIGNMENT) * ALIGNMENT
        return offset

    def add_words(self, words: Any) -> int:
        return self.add(np.array(words, "<i8"))


class Choice(NamedTuple):
    """The programs of one target."""

    features: frozenset[str]
    rows: int
    """The offset of their table."""
    programs: int


class Sizes(NamedTuple):
    """What the caller has said about the dimensions that a model leaves dynamic."""

    capacity: int | None
    """Of each state that grows."""
    examples: Sequence[Sequence[int]] | None
    """The shapes of a run's inputs."""


class Contents:
    """What the library's functions know of the model. Its programs agree on the ports' types and ranks."""

    def __init__(self, description: Description, programs: Sequence[Stored], sizes: Sizes) -> None:
        self.code, self.data, self._capacity = Section(), Section(), sizes.capacity
        manifests = [program for _, program in programs]
        image, first = programs[0]
        examples = sizes.examples or image.document(first["report"])["example_shapes"]
        self.architecture: str = first["architecture"]
        self.inputs, self.outputs = visible_ports(description, Request.of(first["request"]))
        self.states = states_of(description, first, examples, sizes.capacity)
        self.ports = self._ports_of(first)
        self.input_count, self.output_count = len(self.inputs), len(self.outputs)
        self.first_output = self.input_count + len(self.states)
        self.input_patterns = [first["patterns"][x.position] for x in self.inputs]
        self.output_patterns = [
            [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*patterns, strict=True)]
            for patterns in (
                [program["output_patterns"][x.position] for program in manifests] for x in self.outputs
            )
        ]
        self.example_shapes = [examples[x.position] for x in self.inputs]
        self.most_axes = max([1, *(len(port.shape) for port in self.ports)])
        self.most_words = max(image.blobs[x["words"]].nbytes // 8 for image, x in programs)
        self.most_slots = max(len(x["buffers"]) for x in manifests)
        self.plugins = sorted({name for x in manifests for name, *_ in x.get("plugin_calls", ())})
        self.target_names = [name for name in TARGETS if any(x["target"] == name for x in manifests)]
        self.choices = [
            self._add_target([x for x in programs if x[1]["target"] == name]) for name in self.target_names
        ]
        """Best first."""
        arenas = [x["arena_bytes"] for x in manifests]
        self.arena_bytes: int | None = None if None in arenas else max(arenas)

    def default_shapes(self) -> list[list[int]]:
        """Return the shapes that a context starts with. -1 is a size that the caller must set."""
        shapes = []
        for (info, _), pattern in zip(self.inputs, self.input_patterns, strict=True):
            stored = info.default_shape or [1, *[-1] * len(pattern)]
            shapes.append([stored[axis] if size is None else size for axis, size in enumerate(pattern)])
        return shapes

    def padded(self, sizes: Sequence[int | None]) -> list[int]:
        """Return a row of `most_axes` words, with -1 for `None`."""
        return [-1 if size is None else size for size in sizes] + [0] * (self.most_axes - len(sizes))

    def _ports_of(self, program: Mapping[str, Any]) -> list[Port]:
        inputs = [*(x.position for x in self.inputs), *(x.input for x in self.states)]
        outputs = [*(x.position for x in self.outputs), *(x.output for x in self.states)]
        return [
            *map(
                Port.of, [*(program["inputs"][i] for i in inputs), *(program["outputs"][i] for i in outputs)]
            )
        ]

    def _add_target(self, programs: Sequence[Stored]) -> Choice:
        rows = [self._add_program(*stored) for stored in programs]
        return Choice(frozenset(programs[0][1]["features"]), self.data.add_words(rows), len(rows))

    def _add_program(self, image: Image, program: Mapping[str, Any]) -> list[int]:
        code, words = (
            self.code.add(image.blobs[program["code"]]),
            image.blobs[program["words"]].view("<i8").copy(),
        )
        words[Word.PAUSE] = _NEVER_NS
        for plan in program["carried"]:
            if plan["capacity"] is not None:
                words[plan["capacity"]] = self._capacity
        for base, blob, _ in program["weights"]:
            words[base] = self.data.add(image.blobs[blob])
        ports = [
            [port.base, port.offset, port.nbytes, port.is_late, len(port.shape), *self.padded(port.shape)]
            for port in self._ports_of(program)
        ]
        row = [code, *(code + program["entries"][name] for name in ("prepare", "run", "work", "stop"))]
        for table in (
            words,
            [base for base, *_ in program["weights"]],
            [slot for slot, _ in program["buffers"]],
            [[self.plugins.index(name), *call] for name, *call in program.get("plugin_calls", ())],
        ):
            row += self.data.add_words(table), len(table)
        return [*row, self.data.add_words(ports)]
