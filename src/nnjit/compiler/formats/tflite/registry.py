"""The table of operators: each is a function from its inputs, in order, and its options, as keywords."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeAlias, TypeVar

from nnjit.compiler.formats.tflite.records import File, Operator
from nnjit.compiler.graph import Value
from nnjit.errors import require
from nnjit.lazy import cached_property, importing

F = TypeVar("F", bound=Callable[..., Any])
Lacks: TypeAlias = "Callable[[Operator, File], str | None]"
"""Names what a node needs and nnjit lacks, where no single option says so."""


class Domain(Enum):
    """What a function receives for a quantised input."""

    REAL = auto()
    """The real numbers. Its results are quantised for it."""
    OUTPUT = auto()
    """Integers on the scale of its output, which suits whatever only selects among its inputs."""
    STORED = auto()
    """The integers as they are."""


@dataclass(frozen=True)
class Definition:
    function: Callable[..., Any]
    domain: Domain
    only: Mapping[str, Sequence[int]]
    """The values that nnjit implements, for the options that have others too."""
    lacks: Lacks | None = None

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    def check_inputs(self, inputs: Sequence[Value | None]) -> None:
        """An input may be absent only if its parameter allows `None`."""
        slots = [p for p in self.parameters.values() if p.kind != p.KEYWORD_ONLY]
        if slots and slots[-1].kind == inspect.Parameter.VAR_POSITIONAL:
            slots += slots[-1:] * (len(inputs) - len(slots))
        require(len(inputs) <= len(slots), f"takes at most {len(slots)} inputs, got {len(inputs)}")
        for index, slot in enumerate(slots):
            is_given = index < len(inputs) and inputs[index] is not None
            is_optional = slot.default is None or (index < len(inputs) and "None" in slot.annotation)
            require(is_given or is_optional, f"input {index} ({slot.name}) is missing")


BUILTINS: dict[str, Definition] = {}
CUSTOMS: dict[str, Definition] = {}


def builtin(
    name: str, domain: Domain = Domain.REAL, *, lacks: Lacks | None = None, **only: Sequence[int]
) -> Callable[[F], F]:
    """The emitter applies a fused activation itself. A keyword `node` receives the `Call`."""
    return _registrar(BUILTINS, name, domain, only, lacks)


def custom(name: str, domain: Domain = Domain.REAL) -> Callable[[F], F]:
    """The keywords come from the operator's FlexBuffer map, converted to their annotated types."""
    return _registrar(CUSTOMS, name, domain, {}, None)


def supported_operators() -> dict[str, list[str]]:
    """The operators' names by kind, for the documentation."""
    with importing:
        from nnjit.compiler.formats.tflite import schema

    circle = BUILTINS.keys() - schema.OPERATORS.values()
    return {"builtin": sorted(BUILTINS.keys() - circle), "circle": sorted(circle), "custom": sorted(CUSTOMS)}


def _registrar(
    table: dict[str, Definition],
    name: str,
    domain: Domain,
    only: Mapping[str, Sequence[int]],
    lacks: Lacks | None,
) -> Callable[[F], F]:
    def register(function: F) -> F:
        table[name] = Definition(function, domain, only, lacks)
        return function

    return register
