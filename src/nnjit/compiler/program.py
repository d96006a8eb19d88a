"""What a compiling backend makes of a partition: frozen, plain data that can be cached and mapped."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from nnjit.compiler.graph import Array, Dim, Origin


@dataclass(frozen=True)
class Address:
    """A byte offset into one of the partition's inputs or outputs, a temporary, or a blob."""

    space: Literal["input", "output", "temporary", "blob"]
    index: int
    offset: Dim = 0


@dataclass(frozen=True)
class Step:
    """One call of a kernel, split into `tasks` that may run in any order."""

    kernel: str
    addresses: tuple[Address, ...]
    sizes: tuple[Dim, ...]
    tasks: Dim
    label: str
    origins: tuple[Origin, ...]
    flops: Dim = 0
    """The arithmetic that the operators define, however the kernel gets there."""
    traffic: Dim = 0
    """The bytes that must be read and written at least."""
    scratch: Dim = 0
    """The bytes that each thread needs for itself."""


@dataclass(frozen=True)
class Repeat:
    """The steps `first` to `last`, run `count` times with the symbol `counter` counting from 0."""

    first: int
    last: int
    counter: str
    count: Dim


@dataclass(frozen=True)
class Temporary:
    """Working memory that lives from step `first` to step `last`."""

    nbytes: Dim
    first: int
    last: int


@dataclass(frozen=True)
class Program:
    """Inputs and outputs are dense and distinct from each other, and a program never writes to an input."""

    steps: tuple[Step, ...]
    temporaries: tuple[Temporary, ...]
    blobs: tuple[Array, ...]
    """Packed weights and machine code: read-only bytes, each aligned to 64."""
    details: Mapping[str, Any]
    """Whatever else the backend needs in order to link, as JSON."""
    repeats: tuple[Repeat, ...] = ()
