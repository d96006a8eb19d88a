"""Writing a group of `Map` nodes as one term."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from nnjit.compiler.graph import Node, Value, integer_range
from nnjit.compiler.graph.values import dependency_order
from nnjit.compiler.ops.elementwise import Map
from nnjit.compiler.ops.terms import Term, call, input_term, literal
from nnjit.compiler.optimize.matching import is_literal, is_plain_map, operations

_MOST_OPERATIONS = 64
_MOST_INPUTS = 10


def term_of(node: Node) -> Term:
    assert isinstance(node.op, Map)
    return node.op.term


def is_widening(node: Node) -> bool:
    """Whether `node` is a conversion such as `Dequantize`, which is cheaper to repeat than to store."""
    if not is_plain_map(node) or node.inputs[0].dtype.itemsize >= node.output.dtype.itemsize:
        return False
    steps = operations(term_of(node))
    is_short = len(steps) <= 3 and {"cast", "add", "sub", "mul"}.issuperset(steps)
    return is_short and all(x.is_constant or x.size == 1 for x in node.inputs[1:])


class Group:
    """`Map` nodes that are to become one term, within bounds that keep kernels small."""

    def __init__(self, read: Iterable[Value] = (), size: int = 0) -> None:
        self.members: dict[Node, None] = {}
        self.leaves = dict.fromkeys(x for x in read if not is_literal(x))
        """What the members read from outside, apart from literals."""
        self._size = size

    def try_add(self, node: Node) -> bool:
        size = self._size + len(operations(term_of(node)))
        read = [x for x in node.inputs if not is_literal(x) and x.producer not in self.members]
        leaves = dict.fromkeys(x for x in (*self.leaves, *read) if x.producer is not node)
        if self._size and (size > _MOST_OPERATIONS or len(leaves) > _MOST_INPUTS):
            return False
        self.members[node], self.leaves, self._size = None, leaves, size
        return True


def compose(
    term: Term, inputs: Sequence[Value], members: Collection[Node], first: Sequence[Value] = ()
) -> tuple[Term, list[Value]]:
    """`term` of `inputs`, with `members` and literals written out. The new inputs begin with `first`."""
    leaves = list(first)
    terms = {x: input_term(index, x.dtype) for index, x in enumerate(first)}

    def substitute(term: Term, inputs: Sequence[Value]) -> Term:
        for x in inputs:
            if x in terms:
                continue
            if is_literal(x):
                terms[x] = literal(x.array, x.dtype)
            else:
                terms[x] = input_term(len(leaves), x.dtype)
                leaves.append(x)
        return term.rewrite(lambda t: terms[inputs[t.value]] if t.function == "input" else _simplify(t))

    roots = [x.producer for x in inputs if x.producer and x.producer in members]
    for node in dependency_order(roots, lambda x: x.producer not in members):
        terms[node.output] = substitute(term_of(node), node.inputs)
    return substitute(term, inputs), leaves


def _simplify(term: Term) -> Term:
    """A `Dequantize` straight after a `Quantize` keeps the rounding, but needs no integers."""
    if term.function == "cast" and (narrow := term.args[0]).function == "cast" and narrow.dtype.kind in "iu":
        steps = narrow.args[0]
        if steps.dtype == term.dtype and (found := _clamped_steps(steps)):
            least, greatest = integer_range(narrow.dtype)
            return steps if least <= found[2] <= found[3] <= greatest else term
    if term.function == "sub" and (found := _clamped_steps(term.args[0])):
        rounded, zero_point, low, high = found
        if term.args[1] is literal(zero_point, term.dtype):
            return call("min", call("max", rounded, low - zero_point), high - zero_point)
    return term


def _clamped_steps(term: Term) -> tuple[Term, float, float, float] | None:
    """The parts of `min(max(round(v) + zero_point, low), high)`, where all three are small integers."""
    numbers = []
    for function in ("min", "max", "add"):
        if term.function == function and term.args[1].function == "literal":
            term, number = term.args[0], term.args[1].value
        elif function == "add":
            number = 0
        else:
            return None
        numbers.append(number)
    if term.function != "round" or term.dtype != np.float32:
        return None
    high, low, zero_point = numbers
    return (term, zero_point, low, high) if all(abs(n) <= 1 << 16 and n == int(n) for n in numbers) else None
