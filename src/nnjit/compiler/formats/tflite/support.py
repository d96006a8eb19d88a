"""Find, before anything is built, all that a file needs and nnjit lacks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator

from nnjit import limits
from nnjit.compiler.formats.reporting import unsupported
from nnjit.compiler.formats.tflite.emitter import definition_of
from nnjit.compiler.formats.tflite.records import File, Operator, Subgraph, pick
from nnjit.compiler.formats.tflite.tensors import Tensor, dtype_named
from nnjit.errors import UnsupportedError, require


def check_support(file: File, main: Subgraph, custom_ops: Container[str], label: str) -> None:
    users: dict[str, list[str]] = defaultdict(list)
    for subgraph in reachable(file, main):
        if subgraph.is_channels_first:
            users["the data format CHANNELS_FIRST"].append(f"subgraph {subgraph.index}")
        for operator in subgraph.operators:
            tensors = [*filter(None, operator.inputs), *operator.outputs]
            needs = [need for tensor in tensors for need in _lacking_for_tensor(tensor)]
            if subgraph is not main and any(x.is_variable and x not in subgraph.inputs for x in tensors):
                needs.append("a variable tensor in an inner subgraph")
            needs += [] if operator.op in custom_ops else _lacking_for_operator(operator, file)
            for need in dict.fromkeys(needs):
                users[need].append(operator.name)
        for tensor in (*subgraph.inputs, *subgraph.outputs):
            for need in _lacking_for_tensor(tensor):
                users.setdefault(need, [tensor.name])
    if users:
        raise unsupported(label, users)


def reachable(file: File, main: Subgraph) -> list[Subgraph]:
    """`main` and the subgraphs that it calls, checked against cycles and the limits."""
    measures: dict[Subgraph, tuple[int, int]] = {}

    def measure(subgraph: Subgraph, callers: tuple[Subgraph, ...]) -> tuple[int, int]:
        """The number of nodes once all is inlined, and the depth of nesting."""
        require(subgraph not in callers, f"subgraph {subgraph.index} calls itself")
        limits.NESTING.check(len(callers), "the model")
        if subgraph not in measures:
            inner = [
                measure(pick(file.subgraphs, index, "subgraph"), (*callers, subgraph))
                for operator in subgraph.operators
                for index in operator.subgraphs
            ]
            nodes = len(subgraph.operators) + sum(count for count, _ in inner)
            measures[subgraph] = nodes, max((depth + 1 for _, depth in inner), default=0)
        return measures[subgraph]

    nodes, depth = measure(main, ())
    limits.NODES.check(nodes, "the model")
    limits.NESTING.check(depth, "the model")
    return sorted(measures, key=lambda subgraph: subgraph.index)


def _lacking_for_operator(operator: Operator, file: File) -> list[str]:
    try:
        definition = definition_of(operator)
    except KeyError:
        return [operator.op]
    only, options = definition.only, operator.options
    needs = [f"{option}={options[option]}" for option in only if options[option] not in only[option]]
    if definition.lacks and (need := definition.lacks(operator, file)):
        needs.append(need)
    return [f"{operator.op} with {need}" for need in needs]


def _lacking_for_tensor(tensor: Tensor) -> Iterator[str]:
    if tensor.encoding:
        yield tensor.encoding
    try:
        dtype_named(tensor.type_name)
    except UnsupportedError as error:
        yield str(error)
