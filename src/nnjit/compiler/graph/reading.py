"""Reading a tensor's content while building: for the shapes, axes and conditions that a model computes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nnjit.compiler.graph import dims
from nnjit.compiler.graph.assumptions import (
    GUESSED_SIZE,
    Assumptions,
    depends_on_data,
    example_contents,
)
from nnjit.compiler.graph.dims import Dim
from nnjit.compiler.graph.op import Op, Sizes, has_known_sizes, known_sizes
from nnjit.compiler.graph.types import TensorType
from nnjit.compiler.graph.values import Node, Value
from nnjit.errors import require
from nnjit.types import Array, integer_range

LARGEST_SIZE = 1 << 40
"""Sizes are computed in 64 bits, so they must stay far from overflow."""
_LARGEST_FOLLOWED, _LONGEST_PATH = 16, 8


@dataclass(frozen=True)
class Read(Op):
    """Has no result: it gives a tensor's items to symbols, or else these `sizes`. Floats are read as bits."""

    sizes: tuple[Dim, ...] = ()

    def infer(self, *x: TensorType) -> tuple[TensorType, ...]:
        return ()

    def reference(self, *x: Array) -> tuple[Array, ...]:
        return ()

    def observe(
        self, inputs: Sequence[Array], outputs: Sequence[Array], sizes: Mapping[str, int]
    ) -> list[tuple[int, ...]]:
        if not inputs:
            return [tuple(dims.evaluate(size, sizes) for size in self.sizes)]
        (x,) = inputs
        return [
            tuple(
                map(int, (x if x.dtype.kind in "biu" and x.itemsize < 8 else x.view(f"i{x.itemsize}")).flat)
            )
        ]


def read_sizes(value: Value, *, saturate: bool = False) -> tuple[Dim, ...]:
    """Return the items of an integer tensor, flattened. Those that depend on data become symbols.

    With `saturate`, huge ones are clamped. Otherwise a run that meets one needs another build.
    """
    require(value.dtype.kind in "biu", f"needs integers, got {value}")
    items = _items(value, saturate, _LONGEST_PATH).flat
    return tuple(int(item) if isinstance(item, bool | np.bool_) else item for item in items)


def read_count(value: Value, most: Dim) -> Dim:
    """Return the one integer of a tensor, which is sure to lie between 0 and `most`."""
    return known_sizes(value).item() if has_known_sizes(value) else _read(value, ends=(0, most))[0]


def read_constant(value: Value) -> Array:
    """Return the content of a small tensor. This build then serves only runs in which it is the same."""
    if value.is_constant:
        return value.array
    shape = [int(size) for size in value.shape]
    if isinstance(value.op, Sizes):
        return np.array([int(item) for item in value.op.items]).astype(value.dtype).reshape(shape)
    (content,) = example_contents([value])
    for item in _read(value, content):
        int(item)
    return content


def named(size: Dim, lows: Sequence[Dim] = (), highs: Sequence[Dim] = (), guess: int = GUESSED_SIZE) -> Dim:
    """Return a symbol for an intricate size that data decides, which is sure to lie within these bounds."""
    atoms = [atom for atoms in size.terms for atom in atoms] if isinstance(size, dims.Expr) else []
    if not dims.is_data(size) or all(atom.kind == "symbol" for atom in atoms):
        return size
    assumptions = Assumptions.current()
    for scope in assumptions.scope.chain():
        if size in scope.memo:
            return scope.memo[size]  # type: ignore[no-any-return]
    node = Node(Read((size,)), [], [])
    node.learns = ((name := assumptions.fresh_name(node.name),),)
    actual = assumptions.example(size) if assumptions.scope.has_data else None
    assumptions.scope.memo[size] = result = assumptions.unknown(name, lows, highs, guess=guess, actual=actual)
    assumptions.scope.checks.append(node)
    return result


def _items(value: Value, saturate: bool, budget: int) -> Array:
    """Follow data movement and simple arithmetic back, so that items which are known stay so."""
    if value.is_constant or isinstance(value.op, Sizes):
        return known_sizes(value)
    node = value.producer
    if node and budget and not node.op.symbols() and all(map(_is_followed, (value, *node.inputs))):
        unknowns = sum(not has_known_sizes(x) for x in node.inputs)
        if node.op.moves_data or (unknowns == 1 and node.op.is_affine(node.inputs) and not saturate):
            items = node.op.fold_sizes(*(_items(x, saturate, budget - 1) for x in node.inputs))
            if items is not None:
                return items
    symbols = [_bounded(item, saturate) for item in _read(value)]
    return np.array(symbols, object).reshape([int(size) for size in value.shape])


def _is_followed(value: Value) -> bool:
    return value.dtype.kind in "biu" and value.type.is_static and value.size <= _LARGEST_FOLLOWED


def _bounded(item: Dim, saturate: bool) -> Dim:
    if saturate:
        clamped = dims.lesser_of(dims.greater_of(item, -LARGEST_SIZE), LARGEST_SIZE)
        return named(clamped, [-LARGEST_SIZE], [LARGEST_SIZE])
    return item if -LARGEST_SIZE <= item <= LARGEST_SIZE else int(item)


def _read(value: Value, content: Array | None = None, ends: Sequence[Dim] = ()) -> tuple[Dim, ...]:
    assumptions = Assumptions.current()
    for scope in assumptions.scope.chain():
        if value in scope.memo:
            return scope.memo[value]  # type: ignore[no-any-return]
    node, is_data = Node(Read(), [value], []), depends_on_data([value])
    actual: Sequence[int | None] = [None] * math.prod(map(int, value.shape))
    if content is None and (assumptions.scope.has_data or not is_data):
        (content,) = example_contents([value])
    if content is not None:
        (actual,) = node.op.observe([content], [], {})
    node.learns = (tuple(assumptions.fresh_name(node.name) for _ in actual),)
    is_narrow = value.dtype.kind in "iu" and value.dtype.itemsize < 8
    ends = ends or ([0, 1] if value.dtype == np.bool_ else integer_range(value.dtype) if is_narrow else [])
    assumptions.scope.checks.append(node)
    assumptions.scope.memo[value] = symbols = tuple(
        assumptions.unknown(name, ends[:1], ends[1:], actual=item, is_data=is_data)
        for name, item in zip(node.learns[0], actual, strict=True)
    )
    return symbols
