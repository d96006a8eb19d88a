"""What a run asks for, apart from the sizes and contents of its inputs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

Structure: TypeAlias = tuple[int | bool, ...]
"""For each input or output: `True` for a tensor, `False` for an empty optional, or a sequence's length."""
Pattern: TypeAlias = tuple[int | None, ...]
"""A shape in which `None` stands for any size."""

T = TypeVar("T")


class Request(NamedTuple):
    inputs: tuple[str, ...]
    """The model's inputs, then any initializers that are fed, then the variables."""
    structure: Structure
    outputs: tuple[str, ...]
    debugged: int | None = None
    """If set, the graph stays as it was imported, and it may lack any of this many last outputs."""
    resident_inputs: tuple[tuple[int, str], ...] = ()
    """The flat position and the memory of each input that lies on a device."""
    resident_outputs: tuple[tuple[str, str], ...] = ()


class Family(NamedTuple):
    """The variants that differ only in their guards."""

    request: Request
    patterns: tuple[Pattern, ...]


def nest(structure: Structure, flat: Iterable[T]) -> list[T | list[T] | None]:
    items = iter(flat)
    return [
        next(items) if form is True else None if form is False else [next(items) for _ in range(form)]
        for form in structure
    ]


def flat_names(names: Sequence[str], structure: Structure) -> Iterator[str]:
    """The name of the input or output that each flat tensor belongs to."""
    return (name for name, form in zip(names, structure, strict=True) for _ in range(form))


def fits(shape: Sequence[int], pattern: Pattern | None) -> bool:
    if pattern is None:
        return True
    return len(shape) == len(pattern) and all(n in (None, shape[axis]) for axis, n in enumerate(pattern))
