"""One way to run a model, as frozen, plain data. Tasks refer to tensors by their position in the plan."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from nnjit.compiler.edges import Edge
from nnjit.compiler.graph import Array, Guard, Op, Origin, TensorType
from nnjit.compiler.placement import Placement
from nnjit.compiler.program import Program


class Tensor(NamedTuple):
    name: str
    type: TensorType
    memory: str


class Call(NamedTuple):
    """Run one partition."""

    backend: str
    program: Program
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Move(NamedTuple):
    """Make a tensor available in another memory: by `mechanism` with no bytes moved, or else by a copy."""

    source: int
    target: int
    mechanism: str | None


class Check(NamedTuple):
    """A node that learns symbols from data, and the guards that can be judged once it has run."""

    op: Op
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    learns: tuple[tuple[str, ...], ...]
    origins: tuple[Origin, ...]
    guards: tuple[Guard, ...]


class Stage(NamedTuple):
    """Tasks whose sizes are all known when the first begins. Nothing stays in the arenas after the last."""

    tasks: tuple[Call | Move, ...]
    lasting: tuple[int, ...]
    """The tensors that it writes outside the arenas: outputs, what later stages read, and strings."""
    check: Check | None


class Plan(NamedTuple):
    tensors: tuple[Tensor, ...]
    """The inputs come first."""
    constants: Mapping[int, Array]
    stages: tuple[Stage, ...]
    outputs: tuple[int, ...]
    guards: tuple[Guard, ...]
    """Those that the inputs' sizes decide."""
    pinned: Mapping[int, Array]
    """The content that each of these inputs must have."""
    edges: tuple[Edge, ...]
    placement: tuple[Placement, ...]
    warnings: tuple[str, ...]
