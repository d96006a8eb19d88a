"""What each node of a model stands for, and the report of all that nnjit lacks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from nnjit import limits
from nnjit.errors import Error, ModelError, require
from nnjit.formats.model import CustomOp, Item, unsupported
from nnjit.formats.onnx import operators  # noqa: F401 - fills the registry
from nnjit.formats.onnx.registry import find_operator
from nnjit.formats.onnx.syntax import Body, Call, Reader
from nnjit.formats.onnx.tensors import Storage
from nnjit.graph import Value

# A file can describe nonsense in more ways than shape rules can name. NumPy or Python then objects.
_MALFORMED = (
    ArithmeticError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
    onnx.shape_inference.InferenceError,
)


@contextmanager
def blaming(call: Call) -> Iterator[None]:
    """Errors in this block name the node."""
    try:
        yield
    except Error as error:
        error.args = (f"node {call.name!r} ({call.full_op}): {error}",)
        raise
    except _MALFORMED as error:
        raise ModelError(f"node {call.name!r} ({call.full_op}) is malformed: {error}") from error


@dataclass(frozen=True)
class Library:
    """A node is the first of: a custom operator, the file's function, a built-in one, ONNX's function."""

    custom_ops: Mapping[str, CustomOp]
    functions: Mapping[tuple[str, str, str], Body]

    def custom(self, call: Call) -> CustomOp | None:
        return self.custom_ops.get(call.full_op) or self.custom_ops.get(call.op)

    def function(self, call: Call) -> Body | None:
        return self.functions.get((call.domain, call.op, call.overload))

    def check(self, body: Body, label: str) -> None:
        """Raise one error that lists all that `body` needs and nnjit lacks."""
        lacking: defaultdict[str, list[Call]] = defaultdict(list)
        sizes: dict[Body, int] = {}

        def survey(body: Body, depth: int) -> int:
            """The number of nodes after inlining. Recursion runs into the limit on nesting."""
            limits.NESTING.check(depth, label)
            if body not in sizes:
                total = 0
                for call in body.calls:
                    function = None if self.custom(call) else self.function(call)
                    with blaming(call):
                        for need in () if function or self.custom(call) else _needs(call):
                            lacking[need].append(call)
                    total += 1 + sum(survey(inner, depth + 1) for inner in [*call.bodies, function] if inner)
                sizes[body] = total
            return sizes[body]

        limits.NODES.check(survey(body, 0), label)
        if lacking:
            raise unsupported(label, {need: [c.name for c in calls] for need, calls in lacking.items()})


def standard_function(call: Call, inputs: Sequence[Item], attributes: Mapping[str, Any]) -> Body:
    """The body by which ONNX defines an operator, for these input types and attributes."""
    schema = _schema(call)
    require(schema.min_input <= len(inputs) <= schema.max_input, f"cannot take {len(inputs)} inputs")
    require(all(not isinstance(item, list) for item in inputs), "cannot take a sequence")
    require(all(inputs[: schema.min_input]), "an input is missing")
    if schema.has_function:
        version = schema.function_opset_versions[-1]
        source = schema.get_function_with_opset_version(version)
    else:
        settings = {
            name: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
            for name, value in attributes.items()
        }
        names = [name if item else "" for name, item in zip(call.inputs, inputs, strict=True)]
        node = helper.make_node(call.op, names, call.outputs, domain=call.domain, **settings)
        version = schema.context_dependent_function_opset_versions[-1]
        types = [_type_proto(item).SerializeToString() for item in inputs]
        source = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), types
        )
    require(source, "ONNX does not define it for these inputs and attributes")
    reader = Reader(Storage(), {call.domain: version})
    defaults = {name: a.default_value for name, a in schema.attributes.items() if a.default_value.name}
    function = onnx.FunctionProto.FromString(source)
    del function.output[len(call.outputs) :]  # It lists optional outputs that it does not compute.
    return replace(reader.function(function), defaults=reader.attributes(defaults.values()))


def _schema(call: Call) -> Any:
    """The operator's `OpSchema` if that has a function body, and else `None`."""
    version = min(max(call.version, 1), 2**31 - 1)
    if not onnx.defs.has(call.op, version, call.domain):
        return None
    schema: Any = onnx.defs.get_schema(call.op, version, call.domain)
    return schema if schema.has_function or schema.has_context_dependent_function else None


def _type_proto(item: Item) -> onnx.TypeProto:
    if not isinstance(item, Value):
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else None for size in item.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(item.dtype), shape)


def _needs(call: Call) -> list[str]:
    if operator := find_operator(call):
        settings = list(operator.unimplemented(call.attributes))
    elif schema := _schema(call):
        settings = [name for name in call.attributes if name not in schema.attributes]
    else:
        return [call.full_op]
    return [f"{call.full_op} with {setting}" for setting in settings]
