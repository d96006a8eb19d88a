"""The operators that ONNX defines by a function body. Only a model with one of them imports this module."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from nnjit.compiler.formats.model import Item
from nnjit.compiler.formats.onnx import schema
from nnjit.compiler.formats.onnx.syntax import Body, Call, Reader
from nnjit.compiler.formats.onnx.tensors import Storage
from nnjit.compiler.graph import Value
from nnjit.errors import ModelError, require


def definition_of(call: Call) -> Any:
    """The operator's `OpSchema` if that has a function body, and else `None`."""
    version = min(max(call.version, 1), 2**31 - 1)
    if not onnx.defs.has(call.op, version, call.domain):
        return None
    definition: Any = onnx.defs.get_schema(call.op, version, call.domain)
    return definition if definition.has_function or definition.has_context_dependent_function else None


def function_of(call: Call, inputs: Sequence[Item], attributes: Mapping[str, Any]) -> Body:
    """The operator's body for these input types and attributes."""
    definition = definition_of(call)
    require(definition.min_input <= len(inputs) <= definition.max_input, f"cannot take {len(inputs)} inputs")
    require(all(isinstance(item, Value | None) for item in inputs), "cannot take a sequence")
    require(all(inputs[: definition.min_input]), "an input is missing")
    if definition.has_function:
        version = definition.function_opset_versions[-1]
        source = definition.get_function_with_opset_version(version)
    else:
        version = definition.context_dependent_function_opset_versions[-1]
        node, types = _node(call, inputs, attributes), [*map(_type, inputs)]
        try:
            source = definition.get_context_dependent_function_with_opset_version(version, node, types)
        except onnx.shape_inference.InferenceError as error:
            raise ModelError(f"ONNX refuses its inputs or attributes: {error}") from error
    require(source, "ONNX does not define it for these inputs and attributes")
    reader, function = Reader(Storage(), {call.domain: version}), schema.Function.FromString(source)
    del function.output[len(call.outputs) :]  # It lists optional outputs that it does not compute.
    defaults = [a.default_value for a in definition.attributes.values() if a.default_value.name]
    return replace(reader.function(function), defaults=reader.attributes(defaults))


def _node(call: Call, inputs: Sequence[Item], attributes: Mapping[str, Any]) -> bytes:
    settings = {
        name: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        for name, value in attributes.items()
    }
    names = [name if item else "" for name, item in zip(call.inputs, inputs, strict=True)]
    return bytes(
        helper.make_node(call.op, names, call.outputs, domain=call.domain, **settings).SerializeToString()
    )


def _type(item: Item) -> bytes:
    if not isinstance(item, Value):
        return b""
    shape = [size if isinstance(size, int) else None for size in item.shape]
    type = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(item.dtype), shape)
    return bytes(type.SerializeToString())
