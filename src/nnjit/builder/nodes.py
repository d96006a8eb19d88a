"""One call of an operator as a checked ONNX node, and the types of its results."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from nnjit.compiler.formats import detect
from nnjit.compiler.formats.tracing import Example, trace
from nnjit.compiler.graph import NeedsInputs
from nnjit.errors import InputError, ModelError, UnsupportedError, require
from nnjit.types import DType, Pattern

_OPSET = 23
_IR_VERSION = 11
_PROBES = (96, 1)
"""Sizes to try for unknown axes. A call is bad only if it fails for each."""
_ALL_OUTPUTS = frozenset({"GRU", "LSTM", "RNN", "Unique"})
"""Other operators give only their required outputs."""
_REFUSALS = (TypeError, ValueError, LookupError, onnx.checker.ValidationError, onnx.defs.SchemaError)


@dataclass(frozen=True)
class Value:
    """A reference to a tensor of a `Graph`. A size that is known only at run time is `None`."""

    name: str
    shape: Pattern | None
    dtype: DType
    _graph: int = field(repr=False)


def make_node(
    op: str,
    name: str,
    inputs: Sequence[Value | None],
    attributes: Mapping[str, Any],
    fresh: Callable[[str], str],
) -> onnx.NodeProto:
    """`fresh` makes a name unique."""
    require(isinstance(op, str) and onnx.defs.has(op), f"ONNX has no operator named {op!r}")
    try:
        schema = onnx.defs.get_schema(op, _OPSET)
        count = schema.max_output if op in _ALL_OUTPUTS else schema.min_output
        if op == "Split":
            sizes = inputs[1].shape if len(inputs) > 1 and inputs[1] else None
            count = attributes.get("num_outputs") or (sizes and sizes[0]) or 1
        outputs = [fresh(f"{name}:{slot}") for slot in range(count)]
        node = onnx.helper.make_node(op, [value.name if value else "" for value in inputs], outputs, name)
        for key, given in attributes.items():
            require(key in schema.attributes, f"{op} node {name!r} has no attribute {key!r}")
            node.attribute.append(_attribute(key, given, schema.attributes[key].type))
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = _IR_VERSION, {"": _OPSET}
        onnx.checker.check_node(node, context)
    except _REFUSALS as error:
        raise ModelError(f"{op} node {name!r}: {error}") from error
    return node


def infer(
    node: onnx.NodeProto, inputs: Sequence[Value], constants: Mapping[str, onnx.TensorProto]
) -> list[tuple[Pattern | None, DType]]:
    """The results' shapes and types: by importing the node alone, or by ONNX's rules if data decides them."""
    varying = [value for value in inputs if value.name not in constants]
    graph = onnx.GraphProto(name="node", node=[node], input=[declaration(v.name, v) for v in varying])
    graph.initializer.extend(constants[v.name] for v in inputs if v.name in constants)
    try:
        typed = onnx.shape_inference.infer_shapes(serialized(graph), check_type=True).graph.value_info
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise ModelError(f"{node.op_type} node {node.name!r}: {error}") from error
    known = {info.name: info for info in typed}
    graph.output.extend(
        known.get(name) or onnx.helper.make_tensor_value_info(name, 1, None) for name in node.output
    )
    model = detect.open_model(serialized(graph))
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
            (tuple(n if isinstance(n, int) else None for n in v.shape), v.dtype) for v in traced.graph.outputs
        ]
    if any(None in (value.shape or ()) for value in varying) and _is_consistent(graph):
        return declared
    raise ModelError(str(problem)) from problem


def _example(value: Value, size: int) -> Example:
    shape = value.shape or ()
    unknown = frozenset(axis for axis, n in enumerate(shape) if n is None)
    return Example(value.dtype, tuple(size if n is None else n for n in shape), unknown, unknown)


def _is_consistent(graph: onnx.GraphProto) -> bool:
    """Whether ONNX's own rules allow some sizes for the unknown axes."""
    try:
        onnx.shape_inference.infer_shapes(serialized(graph), strict_mode=True)
    except onnx.shape_inference.InferenceError:
        return False
    return True


def declaration(name: str, value: Value) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(
        name, onnx.helper.np_dtype_to_tensor_dtype(value.dtype), value.shape
    )


def _attribute(name: str, given: Any, kind: Any) -> onnx.AttributeProto:
    """Takes NumPy's types and arrays where ONNX has its own, and integers for floats."""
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


def serialized(graph: onnx.GraphProto) -> bytes:
    opsets = [onnx.helper.make_opsetid("", _OPSET)]
    return bytes(
        onnx.helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION).SerializeToString()
    )
