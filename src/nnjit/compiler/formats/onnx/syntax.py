"""A file's graphs and functions as plain objects: decoded once, and sorted by dependency."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from nnjit import limits
from nnjit.compiler.formats.onnx.schema import AttributeType
from nnjit.compiler.formats.onnx.tensors import Storage, element_type
from nnjit.compiler.formats.onnx.upgrades import upgrade_attributes
from nnjit.compiler.graph import TensorType, Value, constant
from nnjit.errors import ModelError, UnsupportedError, require
from nnjit.lazy import cached_property
from nnjit.types import TensorInfo

if TYPE_CHECKING:
    import onnx


@dataclass(frozen=True)
class Reference:
    """In a function, an attribute that the caller gives under `name`."""

    name: str


class Column(np.ndarray[Any, Any]):
    """A list of numbers with an item for each node of a tree ensemble. Millions are too many for a tuple."""


@dataclass(frozen=True, eq=False)
class Call:
    """A node. An input or output that is left out has the name ""."""

    name: str
    domain: str
    op: str
    overload: str
    version: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]

    @property
    def full_op(self) -> str:
        return f"{self.domain}.{self.op}" if self.domain else self.op

    @cached_property
    def bodies(self) -> list[Body]:
        return [value for value in self.attributes.values() if isinstance(value, Body)]

    @property
    def reads(self) -> list[str]:
        return [*filter(None, self.inputs), *(name for body in self.bodies for name in body.captures)]


@dataclass(frozen=True, eq=False)
class Body:
    """A graph, or a function."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    calls: tuple[Call, ...]
    captures: tuple[str, ...]
    """The names that it reads from the graphs around it."""
    constants: Mapping[str, Value] = field(default_factory=dict)
    declared: Mapping[str, TensorType] = field(default_factory=dict)
    """The static types that the file records. Tools leave stale ones, so they are a last resort."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """A function's attributes that have a default."""
    when_empty: Mapping[str, TensorType] = field(default_factory=dict)
    """The recorded type of each output, with 0 for a dynamic dimension: for a loop that makes no trip."""

    def walk(self) -> Iterator[Call]:
        """Its nodes, and those of the graphs inside them."""
        for call in self.calls:
            yield call
            for body in call.bodies:
                yield from body.walk()


def text(string: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return string if isinstance(string, str) else string.decode(errors="replace")


def domain_name(domain: str) -> str:
    return "" if domain == "ai.onnx" else text(domain)


def versions(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_name(entry.domain): entry.version for entry in imports}


def tensor_info(name: str, type: onnx.TypeProto, *, is_output: bool = False) -> TensorInfo:
    """An output need not have a type: the import finds it."""
    name, optional = text(name), type.HasField("optional_type")
    type = type.optional_type.elem_type if optional else type
    is_sequence = type.HasField("sequence_type")
    type = type.sequence_type.elem_type if is_sequence else type
    if type.map_type.value_type.HasField("tensor_type"):
        return _map_info(name, type.map_type, is_sequence, optional)
    if kind := next((field.name for field, _ in type.ListFields() if field.name != "tensor_type"), None):
        raise UnsupportedError(f"{name!r} holds a {kind.replace('_', ' ')}, which nnjit does not implement")
    tensor = type.tensor_type
    require(tensor.elem_type or is_output, f"input {name!r} has no element type")
    dtype, dims = element_type(tensor.elem_type or 1), tensor.shape.dim
    shape = tuple(d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None for d in dims)
    limits.check_tensor(shape, dtype.itemsize, repr(name))
    return TensorInfo(
        name,
        shape if tensor.HasField("shape") else None,
        dtype,
        dim_names=tuple(text(d.dim_param) or None for d in dims),
        kind="sequence" if is_sequence else "tensor",
        optional=optional,
    )


def _map_info(name: str, map: onnx.TypeProto.Map, is_sequence: bool, optional: bool) -> TensorInfo:
    types = element_type(map.key_type), element_type(map.value_type.tensor_type.elem_type)
    info = TensorInfo(name, (), np.dtype(object), kind="map", optional=optional, map_types=types)
    return replace(info, shape=(None,), dim_names=(None,), kind="map sequence") if is_sequence else info


@dataclass(frozen=True)
class Reader:
    storage: Storage
    versions: Mapping[str, int]

    def graph(self, graph: onnx.GraphProto) -> Body:
        arrays = {text(tensor.name): self.storage.dense(tensor) for tensor in graph.initializer}
        arrays |= {
            text(tensor.values.name): self.storage.sparse(tensor) for tensor in graph.sparse_initializer
        }
        inputs, outputs = (tuple(text(info.name) for info in part) for part in (graph.input, graph.output))
        calls, captures = _sort(self._calls(graph.node), [*inputs, *arrays], outputs)
        constants = {name: constant(array, name=name) for name, array in arrays.items()}
        shaped = (
            info for info in [*graph.value_info, *graph.output] if info.type.tensor_type.HasField("shape")
        )
        declared = {name: type for name, type in _recorded_types(shaped) if type.size}
        when_empty = dict(_recorded_types(graph.output))
        return Body(inputs, outputs, calls, captures, constants, declared, when_empty=when_empty)

    def function(self, function: onnx.FunctionProto) -> Body:
        reader = Reader(self.storage, {**self.versions, **versions(function.opset_import)})
        inputs, outputs = tuple(map(text, function.input)), tuple(map(text, function.output))
        calls, captures = _sort(reader._calls(function.node), inputs, outputs)
        require(not captures, f"function {function.name!r} reads {list(captures)}, which nothing defines")
        return Body(inputs, outputs, calls, (), defaults=reader.attributes(function.attribute_proto))

    def attributes(self, attributes: Iterable[onnx.AttributeProto], op: str = "") -> dict[str, Any]:
        read = self._column if op.startswith("TreeEnsemble") else self._attribute
        return {text(attribute.name): read(attribute) for attribute in attributes}

    def _calls(self, nodes: Sequence[onnx.NodeProto]) -> list[Call]:
        calls: dict[str, Call] = {}
        for index, node in enumerate(nodes):
            domain, op = domain_name(node.domain), text(node.op_type)
            name = text(node.name) or f"{op}_{index}"
            while name in calls:
                name = f"{name}_{index}"
            inputs, outputs = _trimmed(node.input), _trimmed(node.output)
            version, attributes = self.versions.get(domain, 1), self.attributes(node.attribute, op)
            attributes = attributes if domain else upgrade_attributes(op, version, attributes)
            calls[name] = Call(name, domain, op, text(node.overload), version, inputs, outputs, attributes)
        return list(calls.values())

    def _column(self, attribute: onnx.AttributeProto) -> Any:
        if attribute.ints:
            return np.array(attribute.ints, np.int64).view(Column)
        if attribute.floats:
            return np.array(attribute.floats, np.float32).view(Column)
        if attribute.strings:
            return tuple(map(functools.cache(text), attribute.strings))
        return self._attribute(attribute)

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        if attribute.ref_attr_name:
            return Reference(text(attribute.ref_attr_name))
        match attribute.type:
            case AttributeType.INT:
                return attribute.i
            case AttributeType.INTS:
                return tuple(attribute.ints)
            case AttributeType.FLOAT:
                return attribute.f
            case AttributeType.FLOATS:
                return tuple(attribute.floats)
            case AttributeType.STRING:
                return text(attribute.s)
            case AttributeType.STRINGS:
                return tuple(map(text, attribute.strings))
            case AttributeType.TENSOR:
                return self.storage.dense(attribute.t)
            case AttributeType.TENSORS:
                return tuple(map(self.storage.dense, attribute.tensors))
            case AttributeType.SPARSE_TENSOR:
                return self.storage.sparse(attribute.sparse_tensor)
            case AttributeType.GRAPH:
                return self.graph(attribute.g)
            case AttributeType.TYPE_PROTO:
                return tensor_info("", attribute.tp, is_output=True)
        raise ModelError(f"attribute {attribute.name!r} is of the unknown kind {attribute.type}")


def _trimmed(names: Iterable[str]) -> tuple[str, ...]:
    kept = list(map(text, names))
    while kept and not kept[-1]:
        kept.pop()
    return tuple(kept)


def _recorded_types(infos: Iterable[onnx.ValueInfoProto]) -> Iterator[tuple[str, TensorType]]:
    """The tensors that have an element type, with 0 for each dynamic dimension."""
    for info in infos:
        tensor = info.type.tensor_type
        if tensor.elem_type:
            with suppress(ModelError, UnsupportedError):
                shape = tuple(max(dim.dim_value, 0) for dim in tensor.shape.dim)
                yield text(info.name), TensorType(element_type(tensor.elem_type), shape)


def _sort(
    calls: Sequence[Call], given: Iterable[str], outputs: Iterable[str]
) -> tuple[tuple[Call, ...], tuple[str, ...]]:
    """The nodes, each after those that it reads and else in the file's order, and the names from outside."""
    producers: dict[str, Call | None] = dict.fromkeys(given)
    for call in calls:
        for name in filter(None, call.outputs):
            require(name not in producers, f"tensor {name!r} is defined twice, last by node {call.name!r}")
            producers[name] = call
    reads = {call: call.reads for call in calls}
    order: dict[Call, None] = {}
    path: dict[Call, Iterator[str]] = {}
    for root in calls:
        if root not in order:
            path[root] = iter(reads[root])
        while path:
            call = next(reversed(path))
            needed = next((p for name in path[call] if (p := producers.get(name)) and p not in order), None)
            if needed is None:
                order[path.popitem()[0]] = None
            else:
                require(needed not in path, f"node {needed.name!r} depends on its own result")
                path[needed] = iter(reads[needed])
    wanted = [*(name for names in reads.values() for name in names), *outputs]
    return tuple(order), tuple(dict.fromkeys(name for name in wanted if name not in producers))
