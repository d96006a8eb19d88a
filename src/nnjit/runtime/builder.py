"""Build a model in code, from ONNX's operators."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from nnjit.errors import InputError, ModelError, UnsupportedError, require
from nnjit.formats import detect
from nnjit.formats.model import Quantization
from nnjit.formats.tracing import Example, trace
from nnjit.graph import Array, DType, NeedsInputs
from nnjit.runtime.boundary.bindings import as_quantization
from nnjit.runtime.loading.options import LoadOptions
from nnjit.runtime.variants.request import Pattern

if TYPE_CHECKING:
    import onnx

OPSET = 23
_IR_VERSION = 11
_PROBES = (96, 1)
"""Sizes to try for unknown axes. A call is bad only if it fails for each."""
_ALL_OUTPUTS = frozenset({"GRU", "LSTM", "RNN", "Unique"})
"""Other operators give only their required outputs."""


@dataclass(frozen=True)
class Value:
    """A reference to a tensor of a `Graph`. A size that is known only at run time is `None`."""

    name: str
    shape: Pattern | None
    dtype: DType
    _graph: int = field(repr=False)


class Graph:
    def __init__(self) -> None:
        import onnx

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
            is_valid = all(
                size is None or (isinstance(size, int | np.integer) and size >= 0) for size in shape
            )
            require(is_valid, f"input {name!r} needs sizes of 0 or more, or None, got {shape}")
            value = Value(name, tuple(size and int(size) for size in shape), np.dtype(dtype), self._identity)
            declared, scaling = _declaration(name, value), as_quantization(quantization)
        except (TypeError, KeyError, ValueError) as error:
            raise ModelError(f"input {name!r} cannot be declared: {error}") from error
        self._proto.input.append(declared)
        if scaling:
            self._quantizations[name] = scaling
        self._values[name] = value
        return value

    def constant(self, array: Any) -> Value:
        """Takes a copy of `array`."""
        import onnx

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
        node = self._node(op, name, inputs, attributes)
        forms = self._infer(node, [value for value in dict.fromkeys(inputs) if value])
        results = [Value(n, *form, self._identity) for n, form in zip(node.output, forms, strict=True)]
        self._proto.node.append(node)
        self._node_names.add(name)
        self._values |= {value.name: value for value in results}
        if backend is not None:
            self._hints[name] = backend
        return results[0] if len(results) == 1 else tuple(results)

    def output(self, name: str, value: Value) -> None:
        self._check_own(value)
        if name != value.name or name in self._outputs:
            self._check_new(name)
        self._outputs[name] = value

    def _snapshot(self, options: LoadOptions) -> tuple[bytes, LoadOptions]:
        """The graph as an ONNX file. A node's result takes the name of its first output."""
        import onnx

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
                graph.node.append(
                    onnx.helper.make_node("Identity", [source], [name], self._fresh(f"{name}/copy"))
                )
            graph.output.append(_declaration(name, value))
        hints = self._hints | dict(options.hints)
        return _serialized(graph), options._replace(hints=hints, quantizations=dict(self._quantizations))

    def _node(
        self, op: str, name: str, inputs: Sequence[Value | None], attributes: dict[str, Any]
    ) -> onnx.NodeProto:
        import onnx

        require(isinstance(op, str) and onnx.defs.has(op), f"ONNX has no operator named {op!r}")
        try:
            schema = onnx.defs.get_schema(op, OPSET)
            count = schema.max_output if op in _ALL_OUTPUTS else schema.min_output
            if op == "Split":
                sizes = inputs[1].shape if len(inputs) > 1 and inputs[1] else None
                count = attributes.get("num_outputs") or (sizes and sizes[0]) or 1
            outputs = [self._fresh(f"{name}:{slot}", is_exact=True) for slot in range(count)]
            node = onnx.helper.make_node(op, [value.name if value else "" for value in inputs], outputs, name)
            for key, given in attributes.items():
                require(key in schema.attributes, f"{op} node {name!r} has no attribute {key!r}")
                node.attribute.append(_attribute(key, given, schema.attributes[key].type))
            context = onnx.checker.C.CheckerContext()
            context.ir_version, context.opset_imports = _IR_VERSION, {"": OPSET}
            onnx.checker.check_node(node, context)
        except (
            TypeError,
            ValueError,
            IndexError,
            KeyError,
            onnx.checker.ValidationError,
            onnx.defs.SchemaError,
        ) as error:
            raise ModelError(f"{op} node {name!r}: {error}") from error
        return node

    def _infer(self, node: onnx.NodeProto, inputs: Sequence[Value]) -> list[tuple[Pattern | None, DType]]:
        """By importing the node alone; by ONNX's own rules if its shapes depend on data."""
        import onnx

        varying = [value for value in inputs if value.name not in self._constants]
        graph = onnx.GraphProto(name="node", node=[node], input=[_declaration(v.name, v) for v in varying])
        graph.initializer.extend(self._constants[v.name] for v in inputs if v.name in self._constants)
        try:
            typed = onnx.shape_inference.infer_shapes(_serialized(graph), check_type=True).graph.value_info
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise ModelError(f"{node.op_type} node {node.name!r}: {error}") from error
        known = {info.name: info for info in typed}
        graph.output.extend(
            known.get(name) or onnx.helper.make_tensor_value_info(name, 1, None) for name in node.output
        )
        model = detect.open_model(_serialized(graph))
        declared = [(info.shape, info.dtype) for info in model.outputs]
        if any(value.shape is None for value in varying):
            return declared
        for size in _PROBES:
            try:
                traced = trace(model.emit, {v.name: _example(v, size) for v in varying}, list(node.output))
            except NeedsInputs:
                return declared
            except (ModelError, InputError) as error:
                problem = error
                continue
            if traced.structure != (True,) * len(node.output):
                raise UnsupportedError(f"{node.op_type} node {node.name!r} gives more than plain tensors")
            if size != _PROBES[0] or any(guard.relation == "==" for guard in traced.assumptions.guards):
                return declared  # The result rests on the size that was tried.
            return [
                (tuple(n if isinstance(n, int) else None for n in v.shape), v.dtype)
                for v in traced.graph.outputs
            ]
        if any(None in (value.shape or ()) for value in varying) and _is_consistent(graph):
            return declared
        raise ModelError(str(problem)) from problem

    def _fresh(self, stem: str, *, is_exact: bool = False) -> str:
        number = len(self._node_names) + len(self._constants)
        name = stem if is_exact else f"{stem}_{number}"
        while name in self._values or name in self._outputs or name in self._node_names:
            name += "_"
        return name

    def _check_new(self, name: str) -> None:
        require(isinstance(name, str) and name, f"a name must be a string that is not empty, got {name!r}")
        require(name not in self._values and name not in self._outputs, f"the name {name!r} is taken")

    def _check_own(self, value: object) -> None:
        is_own = isinstance(value, Value) and self._values.get(value.name) == value
        require(is_own, f"{value!r} is not a value of this graph; make arrays into values with constant")


def _example(value: Value, size: int) -> Example:
    shape = value.shape or ()
    unknown = frozenset(axis for axis, n in enumerate(shape) if n is None)
    return Example(value.dtype, tuple(size if n is None else n for n in shape), unknown, unknown)


def _is_consistent(graph: onnx.GraphProto) -> bool:
    """Whether ONNX's own rules allow some sizes for the unknown axes."""
    import onnx

    try:
        onnx.shape_inference.infer_shapes(_serialized(graph), strict_mode=True)
    except onnx.shape_inference.InferenceError:
        return False
    return True


def _declaration(name: str, value: Value) -> onnx.ValueInfoProto:
    import onnx

    return onnx.helper.make_tensor_value_info(
        name, onnx.helper.np_dtype_to_tensor_dtype(value.dtype), value.shape
    )


def _attribute(name: str, given: Any, kind: Any) -> onnx.AttributeProto:
    """Takes NumPy's types and arrays where ONNX has its own, and integers for floats."""
    import onnx

    kind = int(kind)
    if kind == onnx.AttributeProto.TENSOR:
        given = onnx.numpy_helper.from_array(np.asarray(given))
    elif kind in (onnx.AttributeProto.FLOAT, onnx.AttributeProto.FLOATS):
        given = np.asarray(given, np.float64).tolist()
    elif isinstance(given, type | np.dtype):
        given = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(given))
    return onnx.helper.make_attribute(
        name, given.tolist() if isinstance(given, np.ndarray) else given, attr_type=kind
    )


def _serialized(graph: onnx.GraphProto) -> bytes:
    import onnx

    opsets = [onnx.helper.make_opsetid("", OPSET)]
    return bytes(
        onnx.helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION).SerializeToString()
    )
