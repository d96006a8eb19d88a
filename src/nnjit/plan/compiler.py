"""The life of compiled code: partition -> program -> executable -> schedule -> launch.

Each arrow costs less and happens more often than the one before: once for a model, once for a process,
once for a set of sizes, and once for a set of working memory.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from nnjit.compiler.graph import Graph, Node
from nnjit.compiler.program import Program

Precision = Literal["float16", "bfloat16"]


@dataclass(frozen=True)
class Options:
    threads: int = 1
    precision: Precision | None = None


class Timing(NamedTuple):
    """One execution of `Program.steps[step]`, in nanoseconds on the clock of `time.perf_counter_ns`."""

    step: int
    start: int
    duration: int


@dataclass
class Control:
    """What a run may ask of a launch, beyond running."""

    deadline: float | None = None
    """Raise `TimeoutError` between steps once `time.monotonic()` is past this."""
    timings: list[Timing] | None = None
    """If a list, it receives the time of each step."""


Launch = Callable[[Sequence[int], Control | None], None]
"""Runs the steps, given the addresses of the inputs and then the outputs. Serves one run at a time.

Data that a kernel refuses, such as an index out of range, raises `InputError` with the node's name.
"""


class Schedule(Protocol):
    """A program's steps for concrete sizes. Immutable, and shared by concurrent runs."""

    scratch: int
    """The bytes that a launch needs beside the temporaries."""

    def launcher(self, arena: int, scratch: int) -> Launch:
        """`arena` is the address that the temporaries' offsets count from. Both are aligned to 64."""


class Executable(Protocol):
    """A linked program. It keeps its code and blobs alive, and frees the code when it is dropped."""

    def schedule(self, sizes: Mapping[str, int], offsets: Sequence[int]) -> Schedule:
        """`offsets` places each of the program's temporaries. Never compiles."""


class Compiler(Protocol):
    """The side of a backend that generates code."""

    @property
    def fingerprint(self) -> str:
        """All that a program depends on besides the graph and the options: the target, LLVM's version."""

    def unsupported_reason(self, node: Node) -> str | None:
        """The reason why `node` cannot be compiled, if there is one. Compiles and allocates nothing."""

    def compile(self, graph: Graph, options: Options) -> Program:
        """Called under the build's `Assumptions`, to which it may add guards. It may rewrite `graph`."""

    def link(self, program: Program, options: Options) -> Executable: ...

    def close(self) -> None: ...
