"""Einstein summation, as transposes, sums and matmuls."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from nnjit.compiler.graph import Shape, Value, broadcast_shapes, equal, product
from nnjit.compiler.ops.elementwise import cast
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.movement import broadcast, narrow, reshape, transpose
from nnjit.compiler.ops.reduction import reduce
from nnjit.errors import require


class _Labelled(NamedTuple):
    value: Value
    labels: list[str]

    def arranged(self, *groups: list[str]) -> Value:
        """The value with one axis for each group of labels."""
        sizes = dict(zip(self.labels, self.value.shape, strict=True))
        ordered = transpose(self.value, [self.labels.index(label) for group in groups for label in group])
        return reshape(ordered, [product(sizes[label] for label in group) for group in groups])

    def keeping(self, needed: Sequence[str]) -> _Labelled:
        """Summed over every other label."""
        dropped = [axis for axis, label in enumerate(self.labels) if label not in needed]
        kept = [label for label in self.labels if label in needed]
        return _Labelled(reduce("sum", self.value, dropped, keep=False), kept)


def einsum(equation: str, operands: Sequence[Value]) -> Value:
    inputs, output = _parse(equation, operands)
    result, *rest = (_diagonal(_Labelled(*pair)) for pair in zip(operands, inputs, strict=True))
    while rest:
        following, *rest = rest
        result = _contract(result, following, [*output, *(label for x in rest for label in x.labels)])
    return result.keeping(output).arranged(*([label] for label in output))


def _parse(equation: str, operands: Sequence[Value]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand and of the result. An ellipsis's axes are numbered from the last."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms, problem = left.split(","), f"{equation!r} does not fit {[str(x.type) for x in operands]}"
    is_valid = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?", term) for term in [*terms, right])
    require(is_valid and len(terms) == len(operands), problem)

    def labels(term: str, hidden: int) -> list[str]:
        before, dots, after = term.partition("...")
        return [*before, *(str(i) for i in reversed(range(hidden if dots else 0))), *after]

    counts = [x.rank - len(term.replace("...", "")) for term, x in zip(terms, operands, strict=True)]
    inputs = list(map(labels, terms, counts))
    once = sorted(label for label, count in Counter(left).items() if label.isalpha() and count == 1)
    output = labels(right if arrow else "..." + "".join(once), max(counts))
    is_known = len(set(output)) == len(output) and set(output) <= set().union(*inputs)
    require(is_known and [*map(len, inputs)] == [x.rank for x in operands], problem)
    return inputs, output


def _diagonal(x: _Labelled) -> _Labelled:
    """Without repeated labels."""
    label = next((label for label in x.labels if x.labels.count(label) > 1), None)
    if label is None:
        return x
    first, second = [axis for axis, other in enumerate(x.labels) if other == label][:2]
    others, size = [axis for axis in range(x.value.rank) if axis not in (first, second)], x.value.shape[first]
    require(equal(size, x.value.shape[second]), f"the axes {label!r} of {x.value.type} differ in size")
    moved = transpose(x.value, [*others, first, second])
    diagonal = narrow(reshape(moved, (*moved.shape[:-2], size * size)), -1, 0, size, int(size) + 1)
    return _diagonal(_Labelled(diagonal, [*(x.labels[axis] for axis in others), label]))


def _contract(a: _Labelled, b: _Labelled, needed: list[str]) -> _Labelled:
    a, b = a.keeping([*needed, *b.labels]), b.keeping([*needed, *a.labels])
    shared = [label for label in a.labels if label in b.labels]
    summed = [label for label in shared if label not in needed]
    batch = [label for label in shared if label in needed]
    rows, columns = ([label for label in x.labels if label not in shared] for x in (a, b))

    def sizes(x: _Labelled, labels: list[str]) -> Shape:
        return tuple(x.value.shape[x.labels.index(label)] for label in labels)

    depths = dict(zip(summed, broadcast_shapes(sizes(a, summed), sizes(b, summed)), strict=True))
    a, b = (_Labelled(broadcast(x.value, map(depths.get, x.labels, x.value.shape)), x.labels) for x in (a, b))
    leading = [[label] for label in batch]
    result = MatMul.of(a.arranged(*leading, rows, summed), b.arranged(*leading, summed, columns))
    shape = (*result.shape[:-2], *sizes(a, rows), *sizes(b, columns))
    return _Labelled(reshape(cast(result, a.value.dtype), shape), [*batch, *rows, *columns])
