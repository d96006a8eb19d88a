"""The graph that a user builds, held as ONNX."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from nnjit.builder.nodes import Value, declaration, infer, make_node, serialized
from nnjit.errors import ModelError, require
from nnjit.runtime.bindings import as_quantization
from nnjit.runtime.source import LoadOptions
from nnjit.types import Array, Quantization


class Graph:
    """A model under construction. A load takes a snapshot, so it can be changed and loaded again."""

    def __init__(self) -> None:
        self._proto = onnx.GraphProto(name="graph")
        self._identity = int.from_bytes(np.random.default_rng().bytes(8))
        self._values: dict[str, Value] = {}
        self._constants: dict[str, onnx.TensorProto] = {}
        self._outputs: dict[str, Value] = {}
        self._node_names: set[str] = set()
        self._hints: dict[str, str] = {}
        self._quantizations: dict[str, Quantization] = {}

    def input(self, name: str, shape: Sequence[int | None], dtype: Any, quantization: Any = None) -> Value:
        """`None` in `shape` leaves an axis open."""
        self._check_new(name)
        try:
            is_valid = all(n is None or (isinstance(n, int | np.integer) and n >= 0) for n in shape)
            require(is_valid, f"input {name!r} needs sizes of 0 or more, or None, got {shape}")
            value = Value(name, tuple(size and int(size) for size in shape), np.dtype(dtype), self._identity)
            declared, scaling = declaration(name, value), as_quantization(quantization)
        except (TypeError, KeyError, ValueError) as error:
            raise ModelError(f"input {name!r} cannot be declared: {error}") from error
        self._proto.input.append(declared)
        if scaling:
            self._quantizations[name] = scaling
        self._values[name] = value
        return value

    def constant(self, array: Any) -> Value:
        """Takes a copy of `array`."""
        name = self._fresh("constant")
        try:
            content: Array = np.asarray(array)
            self._constants[name] = onnx.numpy_helper.from_array(content, name)
        except (TypeError, ValueError, RuntimeError, NotImplementedError) as error:
            raise ModelError(f"a {type(array).__name__} cannot be a constant: {error}") from error
        self._values[name] = Value(name, content.shape, content.dtype, self._identity)
        return self._values[name]

    def op(
        self,
        op: str,
        *inputs: Value | None,
        name: str | None = None,
        backend: str | None = None,
        **attributes: Any,
    ) -> Any:
        """Add an ONNX operator, and return its value or a tuple of them. `None` skips an optional input."""
        require(isinstance(name, str | None), f"a node's name must be a string, got {name!r}")
        require(isinstance(backend, str | None), f"backend must be a name, got {backend!r}")
        require(name is None or name not in self._node_names, f"there is already a node named {name!r}")
        name = name or self._fresh(op)
        for value in inputs:
            if value is not None:
                self._check_own(value)
        node = make_node(op, name, inputs, attributes, self._unique)
        forms = infer(node, [value for value in dict.fromkeys(inputs) if value], self._constants)
        results = [Value(n, *form, self._identity) for n, form in zip(node.output, forms, strict=True)]
        self._proto.node.append(node)
        self._node_names.add(name)
        self._values |= {value.name: value for value in results}
        if backend is not None:
            self._hints[name] = backend
        return results[0] if len(results) == 1 else tuple(results)

    def output(self, name: str, value: Value) -> None:
        """Make `value` an output of the model, under `name`."""
        self._check_own(value)
        if name != value.name or name in self._outputs:
            self._check_new(name)
        self._outputs[name] = value

    def _snapshot(self, options: LoadOptions) -> tuple[bytes, LoadOptions]:
        """The graph as an ONNX file. A node's result takes the name of its first output."""
        require(self._outputs, "the graph has no output")
        graph = onnx.GraphProto()
        graph.CopyFrom(self._proto)
        graph.initializer.extend(self._constants.values())
        produced = {name for node in graph.node for name in node.output} - self._outputs.keys()
        renamed = {v.name: name for name, v in reversed(self._outputs.items()) if v.name in produced}
        for names in (names for node in graph.node for names in (node.input, node.output)):
            names[:] = [renamed.get(name, name) for name in names]
        for name, value in self._outputs.items():
            if (source := renamed.get(value.name, value.name)) != name:
                copy = onnx.helper.make_node("Identity", [source], [name], self._fresh(f"{name}/copy"))
                graph.node.append(copy)
            graph.output.append(declaration(name, value))
        hints = self._hints | dict(options.hints)
        return serialized(graph), options._replace(hints=hints, quantizations=dict(self._quantizations))

    def _fresh(self, stem: str) -> str:
        return self._unique(f"{stem}_{len(self._node_names) + len(self._constants)}")

    def _unique(self, name: str) -> str:
        while name in self._values or name in self._outputs or name in self._node_names:
            name += "_"
        return name

    def _check_new(self, name: str) -> None:
        require(isinstance(name, str) and name, f"a name must be a string that is not empty, got {name!r}")
        require(name not in self._values and name not in self._outputs, f"the name {name!r} is taken")

    def _check_own(self, value: object) -> None:
        is_own = isinstance(value, Value) and self._values.get(value.name) == value
        require(is_own, f"{value!r} is not a value of this graph; make arrays into values with constant")
