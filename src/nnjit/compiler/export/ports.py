"""Sorts a program's ports into those that a C program sees, and the state that its context keeps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nnjit.errors import InputError, UnsupportedError
from nnjit.runtime.steps import Port
from nnjit.types import Array, Description, Request, TensorInfo


class Visible(NamedTuple):
    info: TensorInfo
    position: int
    """Among the program's inputs, or among its outputs."""


class State(NamedTuple):
    """A variable, or a carried tensor."""

    input: int
    output: int
    shape: tuple[int, ...]
    """Before the first run."""
    largest: tuple[int, ...]
    axis: int | None = None
    """The one along which it grows."""
    is_shared: bool = False
    """Whether a run changes it in place."""
    content: Array | None = None
    """Before the first run, unless that is zeros."""


def visible_ports(description: Description, request: Request) -> list[list[Visible]]:
    """Return the inputs and the outputs that are not carried."""
    results, given = ({pair[side] for pair in request.carried} for side in (0, 1))
    return [
        [Visible(info, position) for position, info in enumerate(infos) if info.name not in carried]
        for infos, carried in [(description.inputs, given), (description.outputs, results)]
    ]


def states_of(
    description: Description,
    program: Mapping[str, Any],
    examples: Sequence[Sequence[int]],
    capacity: int | None,
) -> list[State]:
    """Return the states. A dynamic dimension that does not grow has the size of the build's `examples`."""
    states = []
    for number, (name, content) in enumerate(description.variables.items()):
        position = len(description.outputs) + number
        if tuple(program["output_patterns"][position]) != content.shape:
            raise UnsupportedError(f"a C library cannot keep the variable {name!r}, whose shape changes")
        states.append(
            State(len(description.inputs) + number, position, content.shape, content.shape, content=content)
        )
    has_late_output = any(Port.of(port).is_late for port in program["outputs"])
    for plan in program["carried"]:
        name, axis, sizes = description.inputs[plan["input"]].name, plan["axis"], [*examples[plan["input"]]]
        shape = largest = tuple(sizes)
        if Port.of(program["outputs"][plan["output"]]).is_late or (axis is not None and has_late_output):
            raise UnsupportedError(f"a C library cannot carry {name!r} beside a size that data decides")
        if axis is not None:
            if plan["start"].count(0) != 1:
                raise UnsupportedError(f"a C library cannot carry {name!r}, which changes on several axes")
            if capacity is None:
                raise InputError(f"{name!r} grows along axis {axis}: give the library a capacity for it")
            shape, largest = ((*sizes[:axis], length, *sizes[axis + 1 :]) for length in (0, capacity))
        states.append(State(plan["input"], plan["output"], shape, largest, axis, plan["is_shared"]))
    return states
