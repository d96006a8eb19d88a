"""Build a graph's nodes, one ONNX node after another, inlining functions on the way."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

from nnjit import limits
from nnjit.compiler.formats.model import Item
from nnjit.compiler.formats.onnx.library import Library
from nnjit.compiler.formats.onnx.registry import find_operator
from nnjit.compiler.formats.onnx.subgraph import Subgraph
from nnjit.compiler.formats.onnx.syntax import Body, Call, Column, Reference
from nnjit.compiler.formats.onnx.widening import Widening, exactly_read
from nnjit.compiler.formats.probing import is_probing, probe
from nnjit.compiler.formats.reporting import naming_node, printable
from nnjit.compiler.graph import Assumptions, Origin, Value, originating_from
from nnjit.compiler.ops.custom import Custom
from nnjit.errors import UnsupportedError, require
from nnjit.lazy import importing
from nnjit.types import CustomOp, ModelNode


@dataclass(frozen=True)
class Emitter:
    """The place in a model at which nodes are being built."""

    library: Library
    origins: tuple[Origin, ...] = ()
    """The nodes whose graphs or functions enclose this place, innermost first."""
    arguments: Mapping[str, Any] | None = None
    """Inside a function: its caller's attributes."""
    depth: int = 0
    counter: Iterator[int] = field(default_factory=count)
    widening: Widening = field(default_factory=Widening)

    def emit(self, body: Body, given: Mapping[str, Item]) -> dict[str, Item]:
        """Every name in `body`, given its inputs and captures."""
        limits.NESTING.check(self.depth, "the model")
        items: dict[str, Item] = {**body.constants, **given, "": None}
        exact = exactly_read(body)
        for call in body.calls:
            limits.NODES.check(next(self.counter), "the model")
            is_users = self.arguments is None
            origins = (Origin(call.name, call.op), *self.origins) if is_users else self.origins
            inputs = [items[name] for name in call.inputs]
            shown = zip(call.inputs, inputs, strict=True) if is_users and not call.bodies else ()
            with naming_node(call.name, call.full_op, shown), originating_from(*origins):
                results = self._call(call, inputs, items, body, origins)
                require(len(results) >= len(call.outputs), f"cannot give {len(call.outputs)} outputs")
                for name, result in zip(call.outputs, results, strict=False):
                    if isinstance(result, Value) and name:
                        result.name = result.name or ("" if self.depth else name)
                        if name in exact:
                            self.widening.round(result)
                    items[name] = result if name else None
                if is_users and is_probing():
                    node = ModelNode(call.name, call.op, call.inputs, call.outputs)
                    probe(node, [items[name] for name in call.outputs], is_inner=self.depth > 0)
        return items

    def _call(
        self,
        call: Call,
        inputs: list[Item],
        items: Mapping[str, Item],
        body: Body,
        origins: tuple[Origin, ...],
    ) -> Sequence[Item]:
        attributes = self._resolve(call.attributes)
        if custom := self.library.custom(call):
            return _custom(custom, call, inputs, attributes, body)
        for name, value in attributes.items():
            if isinstance(value, Body):
                inner = replace(self, origins=origins, depth=self.depth + 1)
                attributes[name] = Subgraph(
                    value, {x: items[x] for x in value.captures}, inner._emit_subgraph
                )
        function = self.library.function(call)
        if function is None and (operator := find_operator(call)):
            if self.arguments is not None and (settings := list(operator.unimplemented(attributes))):
                raise UnsupportedError(f"{printable(', '.join(settings))} is not implemented")
            build = partial(self.widening.apply, operator, inputs, attributes, len(call.outputs))
            return build() if call.bodies else Assumptions.current().retrying(build)
        if function is None:
            with importing:
                from nnjit.compiler.formats.onnx import standard

            function = standard.function_of(call, inputs, attributes)
            self.library.check(function, "its definition")
        require(len(inputs) <= len(function.inputs), f"cannot take {len(inputs)} inputs")
        given = {**dict.fromkeys(function.inputs), **dict(zip(function.inputs, inputs, strict=False))}
        arguments = {**function.defaults, **attributes}
        inner = replace(self, origins=origins, arguments=arguments, depth=self.depth + 1)
        inside = inner.emit(function, given)
        return [inside[name] for name in function.outputs]

    def _emit_subgraph(self, body: Body, given: Mapping[str, Item]) -> dict[str, Item]:
        return replace(self, widening=Widening()).emit(body, given)

    def _resolve(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        arguments = self.arguments or {}
        return {
            name: arguments[value.name] if isinstance(value, Reference) else value
            for name, value in attributes.items()
            if not isinstance(value, Reference) or value.name in arguments
        }


def _custom(
    function: CustomOp, call: Call, inputs: Sequence[Item], attributes: Mapping[str, Any], body: Body
) -> Sequence[Value]:
    require(
        all(isinstance(item, Value | None) for item in inputs), "a custom operator cannot take a sequence"
    )
    values = [item for item in inputs if isinstance(item, Value)]
    types = tuple(body.declared[name] for name in call.outputs if name in body.declared)
    is_declared = len(types) == len(call.outputs) and all(value.type.is_static for value in values)
    settings = {
        name: value.tolist() if isinstance(value, Column) else list(value) if type(value) is tuple else value
        for name, value in attributes.items()
    }
    op = Custom(call.op, function, settings, len(call.outputs), types if is_declared else None)
    return op.apply(*values)
