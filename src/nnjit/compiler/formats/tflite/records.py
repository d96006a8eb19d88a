"""Parse a TFLite or Circle file into plain records whose indices are all in range."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from nnjit import limits
from nnjit.compiler.formats.tflite import schema
from nnjit.compiler.formats.tflite.flatbuffer import FlatBuffer, Table
from nnjit.compiler.formats.tflite.sparse import Level, Sparsity
from nnjit.compiler.formats.tflite.tensors import Blocks, Tensor
from nnjit.compiler.graph import Array
from nnjit.errors import ModelError, require
from nnjit.types import Quantization

T = TypeVar("T")

_BLOCKWISE = "blockwise quantisation"
_DETAILS = {2: _BLOCKWISE, 3: "multi-axis quantisation"}
_CIRCLE_DETAILS = {2: "MX quantisation"}


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    op: str
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    options: Mapping[str, Any]
    custom_options: memoryview | None
    """`None` for a builtin."""
    intermediates: tuple[Tensor, ...] = ()
    """They hold only the quantisation of a fused operator's inner results."""

    @property
    def subgraphs(self) -> list[int]:
        """The indices of the subgraphs that its options name."""
        single = [index for option, index in self.options.items() if option.endswith("_subgraph")]
        return [*single, *(self.options.get("branch_subgraphs") or ())]


@dataclass(frozen=True, eq=False)
class Subgraph:
    index: int
    tensors: tuple[Tensor, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    operators: tuple[Operator, ...]
    is_channels_first: bool


@dataclass(frozen=True)
class Signature:
    subgraph: Subgraph
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]


class File:
    """The numbers that it passes to a `Table` are the slots of the schema's fields."""

    def __init__(self, data: bytes | memoryview, node_prefix: str = "") -> None:
        self._file, self._node_prefix = FlatBuffer(data), node_prefix
        self.is_circle = bytes(self._file.span(4, 4)) == b"CIR0"
        model = self._file.root
        self.version: int = model.scalar(0, "I")
        self.description = model.string(3)
        self._codes = [self._code(table) for table in model.tables(1)]
        self._buffers = [self._bytes(table, inline=0, outside=1) for table in model.tables(4)]
        self.subgraphs = [self._subgraph(*entry) for entry in enumerate(model.tables(2))]
        require(self.subgraphs, "it has no subgraph")
        self.signatures = {table.string(2): self._signature(table) for table in model.tables(7)}
        self.metadata = {
            t.string(0): pick(self._buffers, t.scalar(1, "I"), "buffer") for t in model.tables(6)
        }

    def _code(self, table: Table) -> tuple[str, bool]:
        """An operator's name, and whether it is custom. Old files have only the byte, which is signed."""
        code = table.scalar(3, "i") or table.scalar(0, "b")
        name = (schema.CIRCLE_OPERATORS if self.is_circle else schema.OPERATORS).get(code, f"builtin {code}")
        return (table.string(1) or name, True) if name == "CUSTOM" else (name, False)

    def _bytes(self, table: Table, inline: int, outside: int) -> memoryview:
        """Bytes that a large file stores after the FlatBuffer. An offset of 0 or 1 says that it does not."""
        offset = table.scalar(outside, "Q")
        return self._file.span(offset, table.scalar(outside + 1, "Q")) if offset > 1 else table.blob(inline)

    def _subgraph(self, index: int, table: Table) -> Subgraph:
        entries, inputs, outputs = table.tables(0), table.items(1), table.items(2)
        names = _unique_names([entry.string(3) for entry in entries], first=[*inputs, *outputs])
        plain = [self._tensor(i, names[i], entry) for i, entry in enumerate(entries)]
        tensors = tuple(
            _with_blocks(tensor, entry.table(4), plain) if tensor.encoding == _BLOCKWISE else tensor
            for tensor, entry in zip(plain, entries, strict=True)
        )
        prefix = self._node_prefix + (f"subgraph_{index}/" if index else "")
        return Subgraph(
            index,
            tensors,
            tuple(pick(tensors, i, "tensor") for i in inputs),
            tuple(pick(tensors, i, "tensor") for i in outputs),
            tuple(self._operator(prefix, i, entry, tensors) for i, entry in enumerate(table.tables(3))),
            is_channels_first=self.is_circle and table.scalar(5, "b") == 1,
        )

    def _tensor(self, index: int, name: str, table: Table) -> Tensor:
        shape, signature, code = table.items(0), table.items(7), table.scalar(1, "b")
        limits.RANK.check(len(shape), f"tensor {name!r}")
        parameters, sparsity, buffer = table.table(4), table.table(6), table.scalar(2, "I")
        encoding = None
        if parameters and (details := parameters.scalar(4, "B")):
            encoding = (_CIRCLE_DETAILS if self.is_circle else _DETAILS).get(details, "custom quantisation")
        elif table.scalar(10, "b" if self.is_circle else "I"):
            encoding = "compressed tensors" if self.is_circle else "weights in an external file"
        return Tensor(
            index,
            name,
            (schema.CIRCLE_TYPES if self.is_circle else schema.TYPES).get(code, f"number {code}"),
            shape,
            signature if len(signature) == len(shape) else shape,
            has_rank=bool(shape or table.scalar(8, "?")),
            quantization=_quantization(parameters, len(shape), name) if parameters else None,
            is_variable=bool(table.scalar(5, "?")),
            data=pick(self._buffers, buffer, "buffer") if buffer else memoryview(b""),
            sparsity=_sparsity(sparsity) if sparsity else None,
            encoding=encoding,
        )

    def _operator(self, prefix: str, index: int, table: Table, tensors: Sequence[Tensor]) -> Operator:
        op, is_custom = pick(self._codes, table.scalar(0, "I"), "operator code")
        return Operator(
            f"{prefix}{op}_{index}",
            op,
            tuple(None if i == -1 else pick(tensors, i, "tensor") for i in table.items(1)),
            tuple(pick(tensors, i, "tensor") for i in table.items(2)),
            _options(table, schema.OPTIONS[op]) if op in schema.OPTIONS and not is_custom else {},
            self._bytes(table, inline=5, outside=9) if is_custom else None,
            tuple(pick(tensors, i, "tensor") for i in table.items(8)),
        )

    def _signature(self, table: Table) -> Signature:
        subgraph = pick(self.subgraphs, table.scalar(4, "I"), "subgraph")
        inputs, outputs = (
            {entry.string(0): pick(subgraph.tensors, entry.scalar(1, "I"), "tensor") for entry in entries}
            for entries in (table.tables(0), table.tables(1))
        )
        return Signature(subgraph, inputs, outputs)


def pick(items: Sequence[T], index: int, kind: str) -> T:
    require(0 <= index < len(items), f"it refers to {kind} {index}, but has {len(items)}")
    return items[index]


def _unique_names(names: Sequence[str], first: Sequence[int]) -> dict[int, str]:
    """Files leave names out and repeat them. The tensors `first` have the first claim to theirs."""
    unique: dict[int, str] = {}
    taken: set[str] = set()
    for index in dict.fromkeys([*first, *range(len(names))]):
        name = pick(names, index, "tensor") or f"tensor_{index}"
        while name in taken:
            name = f"{name}#{index}"
        unique[index] = name
        taken.add(name)
    return unique


def _quantization(table: Table, rank: int, name: str) -> Quantization | None:
    scales, zero_points = table.array(2, "f"), table.array(3, "q")
    if len(scales) <= 1 and not scales.any():
        return None
    require(np.isfinite(scales).all() and scales.min() >= 0, f"tensor {name!r} has an invalid scale")
    fits = len(zero_points) in (0, 1, len(scales))
    require(fits, f"tensor {name!r} has {len(scales)} scales, but {len(zero_points)} zero points")
    zero_points = np.broadcast_to(zero_points if len(zero_points) else 0, scales.shape)
    if len(scales) == 1:
        return Quantization(float(scales[0]), int(zero_points[0]))
    # Some converters give a bias the quantised axis of its weights.
    return Quantization(scales.copy(), zero_points.copy(), 0 if rank == 1 else table.scalar(6, "i"))


def _with_blocks(tensor: Tensor, parameters: Table | None, tensors: Sequence[Tensor]) -> Tensor:
    """Return `tensor` with its blockwise quantisation.

    The older form has no block shape: its blocks lie along the last axis, and its zero points are all 0.
    """
    details = parameters.table(5) if parameters else None
    if details is None:
        raise ModelError(f"tensor {tensor.name!r} lacks the details of its blocks")
    shape, zero_points = details.items(3), details.scalar(1, "i")
    blocks = Blocks(
        shape or (*[1] * (len(tensor.shape) - 1), details.scalar(2, "i")),
        pick(tensors, details.scalar(0, "i"), "tensor"),
        pick(tensors, zero_points, "tensor") if shape and zero_points >= 0 else None,
    )
    return replace(tensor, quantization=None, encoding=None, blocks=blocks)


def _sparsity(table: Table) -> Sparsity:
    def vector(level: Table, slot: int) -> Array | None:
        holder, code = level.table(slot + 1), {1: "i", 2: "H", 3: "B"}.get(level.scalar(slot, "B"))
        return holder.array(0, code) if holder and code and level.scalar(0, "b") else None

    levels = (Level(level.scalar(1, "i"), vector(level, 2), vector(level, 4)) for level in table.tables(2))
    return Sparsity(table.items(0), table.items(1), tuple(levels))


def _options(operator: Table, layout: schema.Options) -> dict[str, Any]:
    """A table that is absent, or another operator's, gives the defaults."""
    union, tag = divmod(layout.tag, schema.SECOND_UNION)
    tag_slot = 11 if union else 3
    table = operator.table(tag_slot + 1) if operator.scalar(tag_slot, "B") == tag else None
    options: dict[str, Any] = {}
    for name, slot, code, default in layout.fields:
        if code.startswith("["):
            options[name] = table.items(slot, code[1]) if table and table.has(slot) else None
        elif code == "s":
            options[name] = table.string(slot) if table else ""
        else:
            number = table.scalar(slot, code, default) if table else default
            options[name] = pick(schema.ENUMS[name], number, name) if name in schema.ENUMS else number
    return options
