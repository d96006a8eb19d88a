"""What each node of a model stands for, and the report of all that nnjit lacks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from nnjit import limits
from nnjit.compiler.formats.onnx import operators  # noqa: F401 - fills the registry
from nnjit.compiler.formats.onnx.registry import find_operator
from nnjit.compiler.formats.onnx.syntax import Body, Call
from nnjit.compiler.formats.reporting import naming_node, unsupported
from nnjit.lazy import importing
from nnjit.types import CustomOp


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
                    with naming_node(call.name, call.full_op):
                        for need in () if function or self.custom(call) else _needs(call):
                            lacking[need].append(call)
                    total += 1 + sum(survey(inner, depth + 1) for inner in [*call.bodies, function] if inner)
                sizes[body] = total
            return sizes[body]

        limits.NODES.check(survey(body, 0), label)
        if lacking:
            raise unsupported(label, {need: [c.name for c in calls] for need, calls in lacking.items()})


def _needs(call: Call) -> list[str]:
    if operator := find_operator(call):
        settings = list(operator.unimplemented(call.attributes))
    else:
        with importing:
            from nnjit.compiler.formats.onnx import standard

        if not (definition := standard.definition_of(call)):
            return [call.full_op]
        settings = [name for name in call.attributes if name not in definition.attributes]
    return [f"{call.full_op} with {setting}" for setting in settings]
