"""Operators that call subgraphs, and resource variables, which pass through those as further results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from nnjit.compiler.formats.tflite.emitter import Call
from nnjit.compiler.formats.tflite.registry import Domain, builtin
from nnjit.compiler.graph import Dim, Value, constant, dims, read_sizes, same_shape
from nnjit.compiler.ops import branching
from nnjit.compiler.ops.looping import Trip, attempt, loop, unroll
from nnjit.compiler.ops.movement import reshape
from nnjit.errors import UnsupportedError, require


@builtin("STABLEHLO_COMPOSITE", Domain.STORED)
def composite(*inputs: Value, decomposition_subgraph: int, node: Call) -> list[Value]:
    return node.emitter.call(decomposition_subgraph, inputs)


@builtin("IF", Domain.STORED)
def branch(
    condition: Value, *inputs: Value, then_subgraph: int, else_subgraph: int, node: Call
) -> list[Value]:
    return _choose(node, 1 - _flag([condition]), [then_subgraph, else_subgraph], inputs)


@builtin("STABLEHLO_CASE", Domain.STORED)
def case(index: Value, *inputs: Value, branch_subgraphs: Sequence[int] | None, node: Call) -> list[Value]:
    require(branch_subgraphs, "has no branch")
    return _choose(node, read_sizes(reshape(index, ()))[0], branch_subgraphs or (), inputs)


@builtin("WHILE", Domain.STORED)
def while_loop(*states: Value, cond_subgraph: int, body_subgraph: int, node: Call) -> Sequence[Value]:
    def test(given: list[Value]) -> Trip:
        results = _call(node, cond_subgraph, given)
        count = len(results) - len(node.emitter.variables)
        return Trip(_flag(results[:count]), [*given[: len(states)], *results[count:]])

    def step(_: Dim, given: list[Value]) -> Trip:
        following = _call(node, body_subgraph, given)
        keeps = [x.dtype for x in following] == [x.dtype for x in given]
        require(keeps, f"its body turns {given} into {following}")
        return test(following)

    begins, first, _ = test([*states, *node.emitter.variables.values()])
    results = attempt(lambda: loop(step, first, None, begins)) or unroll(step, first, None, begins)
    return _assign(node, results[0])


def _choose(node: Call, index: Dim, subgraphs: Sequence[int], inputs: Sequence[Value]) -> list[Value]:
    """Run one of the subgraphs. An index out of range takes the last."""
    given = [*inputs, *node.emitter.variables.values()]

    def choose(number: int) -> Sequence[Value]:
        call = partial(_call, node, subgraphs[number], given)
        if number == len(subgraphs) - 1:
            return call()
        is_chosen = dims.at_least(index, number) * dims.at_least(number, index)
        return branching.branch(is_chosen, call, partial(choose, number + 1), branching.merge_tensors)

    return _assign(node, choose(0))


def _call(node: Call, subgraph: int, given: Sequence[Value]) -> list[Value]:
    """Inline a subgraph. The variables follow its inputs in `given`, and its outputs in the result."""
    count = len(given) - len(node.emitter.variables)
    emitter = replace(node.emitter, variables=dict(zip(node.emitter.variables, given[count:], strict=True)))
    return [
        *emitter.call(subgraph, given[:count]),
        *map(emitter.variables.__getitem__, node.emitter.variables),
    ]


def _assign(node: Call, results: Sequence[Value]) -> list[Value]:
    """Give the variables the last of `results`, and return the others."""
    count = len(results) - len(node.emitter.variables)
    node.emitter.variables.update(zip([*node.emitter.variables], results[count:], strict=True))
    return [*results[:count]]


def _flag(values: Sequence[Value]) -> Dim:
    fits = len(values) == 1 and values[0].dtype == np.bool_ and same_shape([values[0].size], [1])
    require(fits, f"the condition must be one boolean, got {list(values)}")
    return read_sizes(reshape(values[0], ()))[0]


@builtin("CALL_ONCE")
def call_once(*, init_subgraph: int) -> list[Value]:
    """Its subgraph gave the variables their initial content when the file was parsed."""
    return []


@builtin("VAR_HANDLE")
def variable_handle(*, container: str, shared_name: str) -> Value:
    return constant(f"resource {container}/{shared_name}", object)


@builtin("READ_VARIABLE", Domain.STORED)
def read_variable(handle: Value, *, node: Call) -> Value:
    return node.emitter.variables[_known_variable(handle, node)]


@builtin("ASSIGN_VARIABLE", Domain.STORED)
def assign_variable(handle: Value, content: Value, *, node: Call) -> list[Value]:
    variables = node.emitter.variables
    if node.emitter.declares_variables and handle.is_constant:
        variables[str(handle.array.item())] = content
    name = _known_variable(handle, node)
    if content.dtype != variables[name].dtype or not same_shape(content.shape, variables[name].shape):
        raise UnsupportedError(f"a variable cannot change from {variables[name].type} to {content.type}")
    variables[name] = content
    return []


def _known_variable(handle: Value, node: Call) -> str:
    name = str(handle.array.item()) if handle.is_constant else None
    if name is None or name not in node.emitter.variables:
        raise UnsupportedError("a variable needs an initial content")
    return name
