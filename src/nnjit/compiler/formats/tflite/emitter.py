"""Walk a subgraph and call each operator's function, converting quantised tensors on the way."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from nnjit import limits
from nnjit.compiler.formats.probing import is_probing, probe
from nnjit.compiler.formats.reporting import naming_node
from nnjit.compiler.formats.tflite import flexbuffer
from nnjit.compiler.formats.tflite.quantization import dequantize, dequantize_blocks, requantize, stored_as
from nnjit.compiler.formats.tflite.records import File, Operator, Subgraph
from nnjit.compiler.formats.tflite.registry import BUILTINS, CUSTOMS, Definition, Domain
from nnjit.compiler.formats.tflite.tensors import Tensor
from nnjit.compiler.graph import Array, Assumptions, Origin, Value, constant, is_float, originating_from
from nnjit.compiler.ops.complex import complex_of, is_complex, parts
from nnjit.compiler.ops.custom import Custom
from nnjit.compiler.ops.elementwise import apply, cast, clip
from nnjit.errors import ModelError, UnsupportedError, require
from nnjit.types import CustomOp, ModelNode

_BOUNDS = {"NONE": (None, None), "RELU": (0, None), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}
_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "bool": bool,
    "int": int,
    "float": float,
    "str": str,
    "Sequence[int]": lambda items: [int(item) for item in items],
}


def activate(x: Value, activation: str, tensor: Tensor | None = None) -> Value:
    """A fused activation, of real numbers or of the integers that `tensor` stores."""
    is_stored = tensor is not None and tensor.is_quantized and not is_float(x.dtype)
    if activation == "TANH":
        return apply("tanh", dequantize(x, tensor.quantization) if tensor and is_stored else x)
    if activation == "SIGN_BIT":
        return cast((x < 0) | (1 / x < 0), x.dtype)
    if tensor is None or not is_stored:
        return clip(x, *_BOUNDS[activation])
    low, high = (n if n is None else stored_as(tensor, constant(n, np.float32)) for n in _BOUNDS[activation])
    return clip(x, low, high)


@dataclass(frozen=True)
class Call:
    """One use of an operator, for the functions that need more than their inputs and options."""

    emitter: Emitter
    operator: Operator
    values: dict[Tensor, Value]

    @property
    def inputs(self) -> tuple[Tensor | None, ...]:
        return self.operator.inputs

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.operator.outputs

    @property
    def output(self) -> Tensor:
        require(len(self.outputs) == 1, f"needs one output, got {len(self.outputs)}")
        return self.outputs[0]

    def has(self, slot: int) -> bool:
        return slot < len(self.inputs) and self.inputs[slot] is not None

    def tensor(self, slot: int) -> Tensor:
        tensor = self.inputs[slot] if slot < len(self.inputs) else None
        if tensor is None:
            raise ModelError(f"input {slot} is missing")
        return tensor

    def read(self, tensor: Tensor) -> Value:
        """Return the stored content of any tensor of this subgraph."""
        return self.emitter.read(tensor, self.values)

    def real(self, slot: int) -> Value:
        """Return the real numbers that input `slot` stands for."""
        tensor = self.tensor(slot)
        if blocks := tensor.blocks:
            zero_points = self.read(blocks.zero_points) if blocks.zero_points else None
            return dequantize_blocks(self.read(tensor), blocks.shape, self.read(blocks.scales), zero_points)
        return dequantize(self.read(tensor), tensor.quantization)

    def update(self, slot: int, content: Value) -> None:
        """Overwrite the variable that is input `slot`."""
        tensor = self.tensor(slot)
        self.values[tensor] = stored_as(tensor, content)
        if tensor.is_variable and tensor.name in self.emitter.variables:
            self.emitter.variables[tensor.name] = self.values[tensor]


@dataclass
class Tally:
    nodes: int = 0


@dataclass(frozen=True)
class Emitter:
    file: File
    custom_ops: Mapping[str, CustomOp]
    variables: dict[str, Value]
    """The content of each variable at this point of the run."""
    declares_variables: bool = False
    """Whether an assignment may add to `variables`, as it does while they get their initial content."""
    tally: Tally = field(default_factory=Tally)
    tables: dict[str, tuple[Array, Array]] = field(default_factory=dict)
    """The keys and the values of each hash table that has been filled."""

    def call(self, index: int, inputs: Sequence[Value]) -> list[Value]:
        """Inline a subgraph that an operator names."""
        subgraph = self.file.subgraphs[index]
        expected, given = [tensor.dtype for tensor in subgraph.inputs], [x.dtype for x in inputs]
        require(expected == given, f"subgraph {index} takes {_listed(expected)}, got {_listed(given)}")
        values = self.emit(subgraph, dict(zip(subgraph.inputs, inputs, strict=True)))
        return [values[tensor] for tensor in subgraph.outputs]

    def emit(self, subgraph: Subgraph, inputs: Mapping[Tensor, Value]) -> dict[Tensor, Value]:
        values = dict(inputs)
        self.tally.nodes += len(subgraph.operators)
        limits.NODES.check(self.tally.nodes, "the model")
        for operator in subgraph.operators:
            with (
                naming_node(operator.name, operator.op),
                originating_from(Origin(operator.name, operator.op)),
            ):
                self._emit_operator(Call(self, operator, values))
        for tensor in subgraph.outputs:
            self.read(tensor, values)
        return values

    def _emit_operator(self, call: Call) -> None:
        operator = call.operator
        inputs = [self.read(tensor, call.values) if tensor else None for tensor in operator.inputs]
        if operator.op in self.custom_ops:
            results = _call_user(self.custom_ops[operator.op], call, inputs)
        else:
            build = partial(_call_definition, definition_of(operator), call, inputs)
            results = build() if operator.subgraphs else Assumptions.current().retrying(build)
        for tensor, result in zip(operator.outputs, results, strict=True):
            result.name = result.name or tensor.name
            call.values[tensor] = result
        if is_probing():
            probe(model_node(operator), results)

    def read(self, tensor: Tensor, values: dict[Tensor, Value]) -> Value:
        if tensor not in values:
            if tensor.is_variable:
                if tensor.name not in self.variables:
                    raise UnsupportedError(f"the variable {tensor.name!r} lies in an inner subgraph")
                values[tensor] = self.variables[tensor.name]
            else:
                has_content = tensor.is_constant or 0 in tensor.shape
                require(has_content, f"tensor {tensor.name!r} is read before anything writes it")
                values[tensor] = constant(tensor.content, name=tensor.name)
        return values[tensor]


def model_node(operator: Operator) -> ModelNode:
    inputs = tuple(tensor.name if tensor else "" for tensor in operator.inputs)
    return ModelNode(operator.name, operator.op, inputs, tuple(tensor.name for tensor in operator.outputs))


def definition_of(operator: Operator) -> Definition:
    return (BUILTINS if operator.custom_options is None else CUSTOMS)[operator.op]


def _call_definition(definition: Definition, call: Call, stored: list[Value | None]) -> Sequence[Value]:
    definition.check_inputs(stored)
    inputs = [x and _convert(x, slot, definition.domain, call) for slot, x in enumerate(stored)]
    options = {name: option for name, option in call.operator.options.items() if name != "activation"}
    if call.operator.custom_options is not None:
        options = _custom_options(definition, call.operator.custom_options)
    if "node" in definition.parameters:
        options["node"] = call

    def results_for(operands: Sequence[Value | None]) -> Sequence[Value]:
        returned = definition.function(*operands, **options)
        return [returned] if isinstance(returned, Value) else list(returned)

    if _moves_complex_numbers(definition, call):
        split = [parts(x) if x and is_complex(x.dtype) else (x, x) for x in inputs]
        results = [*map(complex_of, *map(results_for, zip(*split, strict=True)))]
    else:
        results = [*results_for(inputs)]
    count = len(call.outputs)
    require(len(results) == count, f"gives {len(results)} outputs, but the file lists {count}")
    activation = call.operator.options.get("activation", "NONE")
    return [stored_as(t, activate(x, activation, t)) for t, x in zip(call.outputs, results, strict=True)]


def _convert(x: Value, slot: int, domain: Domain, call: Call) -> Value:
    tensor = call.tensor(slot)
    if domain == Domain.STORED or not (tensor.is_quantized or tensor.blocks):
        return x
    return requantize(x, tensor, call.output) if domain == Domain.OUTPUT else call.real(slot)


def _moves_complex_numbers(definition: Definition, call: Call) -> bool:
    """Whether it only rearranges complex numbers, so that it can take their parts one at a time."""
    takes_them = any(tensor and is_complex(tensor.dtype) for tensor in call.inputs)
    gives_them = bool(call.outputs) and all(is_complex(tensor.dtype) for tensor in call.outputs)
    return takes_them and gives_them and definition.domain != Domain.REAL and not call.operator.subgraphs


def _custom_options(definition: Definition, data: memoryview) -> dict[str, Any]:
    wanted = [p for p in definition.parameters.values() if p.annotation in _CONVERTERS]
    found = flexbuffer.read_map(data) if wanted else {}
    for parameter in wanted:
        is_required = parameter.default is parameter.empty
        require(parameter.name in found or not is_required, f"the option {parameter.name!r} is missing")
    return {p.name: _CONVERTERS[p.annotation](found[p.name]) for p in wanted if p.name in found}


def _call_user(function: CustomOp, call: Call, inputs: Sequence[Value | None]) -> Sequence[Value]:
    """The recorded output shapes cannot be trusted, so a first run reveals them."""
    operator, options = call.operator, dict(call.operator.options)
    if operator.custom_options:
        try:
            options = flexbuffer.read_map(operator.custom_options)
        except ModelError:
            options = {"custom_options": bytes(operator.custom_options)}
    results = Custom(operator.op, function, options, len(operator.outputs)).apply(*filter(None, inputs))
    return [cast(result, tensor.dtype) for result, tensor in zip(results, operator.outputs, strict=True)]


def _listed(dtypes: Sequence[np.dtype[Any]]) -> str:
    return f"({', '.join(dtype.name for dtype in dtypes)})"
