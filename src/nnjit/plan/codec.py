"""Plain data as JSON and blobs, and back. Decoding makes only nnjit's own frozen records."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nnjit.compiler.graph import Array, DType, Expr, Graph, Node, Value, constant, dims
from nnjit.compiler.ops.terms import Term


class NotPlain(Exception):
    """The data holds something that cannot be stored, such as a function."""


def encode(item: object) -> tuple[bytes, list[Array]]:
    """A document, and the bytes of the arrays in `item`."""
    encoder = _Encoder()
    return json.dumps(encoder.encode(item), separators=(",", ":")).encode(), encoder.blobs


def decode(document: bytes, blobs: Sequence[Array]) -> Any:
    """Arrays in the result are views of `blobs`."""
    made: list[Any] = []

    def revive(tagged: dict[str, Any]) -> Any:
        ((tag, parts),) = tagged.items()
        if tag == "@":
            return made[parts]
        if tag == "array":
            item = np.ndarray(parts[2], parts[1], blobs[parts[0]])
        else:
            item = (_MAKERS.get(tag) or _record_class(tag))(*parts)
        made.append(item)
        return item

    return json.loads(document, object_hook=revive)


def raw_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class _Encoder:
    """An object becomes `{tag: parts}` the first time, and `{"@": its number}` after that."""

    def __init__(self) -> None:
        self.blobs: list[Array] = []
        self._numbers: dict[object, int] = {}
        self._alive: list[object] = []

    def encode(self, item: Any) -> Any:
        if item is None or type(item) in (bool, int, float, str):
            return item
        if type(item) is list:
            return [self.encode(part) for part in item]
        identity = item if isinstance(item, Expr) else id(item)
        if identity in self._numbers:
            return {"@": self._numbers[identity]}
        tag, parts = self._take_apart(item)
        tagged = {tag: [self.encode(part) for part in parts]}
        self._numbers[identity] = len(self._alive)
        self._alive.append(item)
        return tagged

    def _take_apart(self, item: Any) -> tuple[str, Sequence[Any]]:
        match item:
            case tuple() if type(item) is tuple:
                return "()", item
            case Expr():
                return "dim", [dims.to_data(item)]
            case Mapping():
                return "{}", [list(pair) for pair in item.items()]
            case np.dtype():
                return "dtype", [item.str if item.type.__module__ == "numpy" else item.name]
            case np.ndarray() if item.dtype.hasobject:
                return "objects", [item.shape, *item.flat]
            case np.ndarray():
                self.blobs.append(raw_bytes(item))
                return "array", [len(self.blobs) - 1, item.dtype, item.shape]
            case np.generic():
                return "scalar", [item.dtype, item.item()]
            case bytes():
                return "bytes", [item.hex()]
            case Term():
                return "term", [item.function, item.dtype, item.args, item.value]
            case Graph():
                return "graph", _graph_parts(item)
        tag = f"{type(item).__module__}:{type(item).__qualname__}"
        if _record_class(tag) is not type(item):
            raise NotPlain(tag)
        if isinstance(item, tuple):
            return tag, item
        return tag, [getattr(item, field.name) for field in dataclasses.fields(item)]


@functools.cache
def _record_class(tag: str) -> Any:
    module, _, name = tag.partition(":")
    found: Any = getattr(importlib.import_module(module), name, None) if module.startswith("nnjit.") else None
    if isinstance(found, type) and issubclass(found, tuple) and hasattr(found, "_fields"):
        return found
    is_frozen = getattr(getattr(found, "__dataclass_params__", None), "frozen", False)
    if is_frozen and all(field.init and not field.kw_only for field in dataclasses.fields(found)):
        return found
    raise NotPlain(tag)


def _graph_parts(graph: Graph) -> list[Any]:
    """Values are numbered: the inputs, the constants, then each node's results."""
    nodes = graph.nodes
    read = [*(value for node in nodes for value in node.inputs), *graph.outputs]
    constants = list(dict.fromkeys(value for value in read if value.is_constant))
    values = [*graph.inputs, *constants, *(value for node in nodes for value in node.outputs)]
    number = {value: index for index, value in enumerate(values)}
    if graph.checks or not all(value in number for value in read):
        raise NotPlain("a graph that is not self-contained")
    return [
        [value.type for value in graph.inputs],
        [value.array for value in constants],
        [[n.op, n.origins, [number[v] for v in n.inputs], [v.type for v in n.outputs]] for n in nodes],
        [number[value] for value in graph.outputs],
    ]


def _make_graph(inputs: list[Any], constants: list[Array], nodes: list[Any], outputs: list[int]) -> Graph:
    values = [*map(Value, inputs), *map(constant, constants)]
    for op, origins, operands, types in nodes:
        node = Node(op, [values[index] for index in operands], types)
        node.origins = origins
        values += node.outputs
    return Graph(values[: len(inputs)], [values[index] for index in outputs])


def _make_dtype(name: str) -> DType:
    if name[0].isalpha():
        importlib.import_module("ml_dtypes")
    return np.dtype(name)


_MAKERS: dict[str, Callable[..., Any]] = {
    "()": lambda *parts: parts,
    "{}": lambda *pairs: dict(pairs),
    "bytes": bytes.fromhex,
    "dim": dims.from_data,
    "dtype": _make_dtype,
    "graph": _make_graph,
    "objects": lambda shape, *items: np.array(items, object).reshape(shape),
    "scalar": lambda dtype, value: dtype.type(value),
    "term": Term,
}
