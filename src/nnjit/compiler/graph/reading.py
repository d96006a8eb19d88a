"""Reading a tensor's content while building: for shapes, axes and branches that a model computes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from nnjit.compiler.graph.assumptions import Assumptions, example_contents
from nnjit.compiler.graph.dims import Dim
from nnjit.compiler.graph.op import Op, Sizes, known_sizes
from nnjit.compiler.graph.types import TensorType
from nnjit.compiler.graph.values import Node, Value, dependency_order, inputs_behind
from nnjit.errors import require
from nnjit.types import Array

_LARGEST_SETTING = 16
_LARGEST_SIZE = 1 << 40


@dataclass(frozen=True)
class Read(Op):
    """Has no result: it gives a tensor's items to symbols. Floats are read as their bits."""

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        return ()

    def reference(self, x: Array) -> tuple[Array, ...]:
        return ()

    def observe(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> list[tuple[int, ...]]:
        (x,) = inputs
        return [tuple(map(int, (x if x.dtype.kind in "biu" else x.view(f"i{x.itemsize}")).flat))]


def read_sizes(value: Value) -> tuple[Dim, ...]:
    """The items of an integer tensor, flattened. Those that depend on data become symbols."""
    require(value.dtype.kind in "biu", f"needs integers, got {value}")
    if value.is_constant or isinstance(value.op, Sizes):
        return tuple(int(item) if isinstance(item, bool) else item for item in known_sizes(value).flat)
    return _read(value)


def read_constant(value: Value) -> Array:
    """The content of a small tensor. This build then serves only runs in which it is the same."""
    if value.is_constant:
        return value.array
    (content,) = example_contents([value])
    pinned = value.op.items if isinstance(value.op, Sizes) else _read(value)
    for item in (*value.shape, *pinned):
        int(item)
    return content


def is_setting(value: Value) -> bool:
    """Whether `value` follows from a few small inputs alone, as a sample rate or a list of axes does."""
    nodes = dependency_order([value.producer] if value.producer else [], lambda v: v.is_constant)
    return all(n.op.is_deterministic and not n.learns and not n.op.symbols() for n in nodes) and all(
        leaf.type.is_static and leaf.size <= _LARGEST_SETTING for leaf in inputs_behind([value])
    )


def _read(value: Value) -> tuple[Dim, ...]:
    assumptions = Assumptions.current()
    node = Node(Read(), [value], [])
    (items,) = node.op.observe(example_contents([value]), [])
    node.learns = (tuple(assumptions.fresh_name(node.name) for _ in items),)
    assumptions.checks.append(node)
    symbols = tuple(map(assumptions.integer, node.learns[0], items))
    # Sizes are computed in 64 bits, so one that is far beyond any tensor's becomes a constant.
    return tuple(size if -_LARGEST_SIZE <= size <= _LARGEST_SIZE else int(size) for size in symbols)
