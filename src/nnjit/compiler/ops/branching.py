"""Builds an `If` from the functions that build its two arms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from nnjit.compiler.graph import (
    Assumptions,
    Dim,
    NeedsInputs,
    Value,
    dims,
    has_known_sizes,
    known_sizes,
    size_tensor,
)
from nnjit.compiler.ops.bodies import Body
from nnjit.compiler.ops.control import If
from nnjit.errors import InputError, ModelError

T = TypeVar("T")


class Mismatch(Exception):
    """The arms of a branch, or the trips of a loop, give results that no one type describes."""


class Arm(NamedTuple, Generic[T]):
    body: Body
    result: T


def branch(
    condition: Dim,
    then: Callable[[], T],
    otherwise: Callable[[], T],
    merge: Callable[[Dim, Sequence[Arm[T]]], T],
) -> T:
    """Return `then()` in runs where the flag `condition` is 1, and `otherwise()` in the others.

    If data decides and both can be built, `merge` makes one result of theirs. Otherwise a guard picks one.
    """
    assumptions, builders = Assumptions.current(), (then, otherwise)
    if dims.is_data(condition):
        undo, arms = assumptions.checkpoint(), []
        for build, is_taken in zip(builders, (1, 0), strict=True):
            has_data = assumptions.scope.has_data and dims.example(condition) == is_taken
            with suppress(ModelError, InputError, *[NeedsInputs] * assumptions.scope.has_data):
                with (body := Body(is_loop=False, has_data=has_data)).entered():
                    result = build()
                arms.append(Arm(body, result))
                possible = is_taken
        with suppress(Mismatch):
            if len(arms) == len(builders):
                return merge(condition, arms)
        undo()
        if len(arms) == 1 and assumptions.rests_on_guess([condition]):
            assumptions.assume(condition - possible, "==")
            return builders[1 - possible]()
    return then() if int(condition) else otherwise()


def merge_tensors(condition: Dim, arms: Sequence[Arm[Sequence[Value]]]) -> list[Value]:
    """Return the results of an `If`.

    Each size, and each integer scalar, in which the arms differ is learnt.
    """
    assumptions, (first, second) = Assumptions.current(), (arm.result for arm in arms)
    if [(x.dtype, x.rank) for x in first] != [(x.dtype, x.rank) for x in second]:
        raise Mismatch
    pairs = [*zip(first, second, strict=True)]
    tensors = [
        i
        for i, (a, b) in enumerate(pairs)
        if a is not b and not (is_scalar_size(a) and is_scalar_size(b) and a.shape == b.shape)
    ]
    sizes = [
        [*zip(*(x.shape if i in tensors else known_sizes(x).flat for x in (a, b)), strict=True)]
        if a is not b
        else []
        for i, (a, b) in enumerate(pairs)
    ]
    lows = {
        pair: None
        for i, row in enumerate(sizes)
        for pair in row
        if pair[0] != pair[1] or not arms[0].body.is_invariant(pair[0])
    }
    guesses: list[tuple[int, int | None]] = []
    for pair in lows:
        is_extent = any(pair in sizes[i] for i in tensors)
        guesses.append(
            (max(map(dims.example, pair)), min(map(assumptions.least, pair)) if is_extent else None)
        )
    given = tuple(tuple(pair[side] + 0 for pair in lows) for side in (0, 1))
    read = [
        arm.body.collect([], [arm.result[i] for i in tensors], own)
        for arm, own in zip(arms, given, strict=True)
    ]
    shared = [*dict.fromkeys([*read[0], *read[1]])]
    names = tuple(assumptions.fresh_name("If") for _ in lows)
    op = If(condition, (arms[0].body.close(shared), arms[1].body.close(shared)), names, given)
    symbols, examples = op.learn(shared, guesses)
    learnt = dict(zip(lows, symbols, strict=True))
    merged = [[learnt.get(pair, pair[0]) for pair in row] for row in sizes]
    node = op.node(shared, [first[i].type.with_shape(merged[i]) for i in tensors], examples)
    results = dict(zip(tensors, node.outputs, strict=True))
    return [
        results.get(i)
        or (a if a is b else size_tensor(np.array(merged[i], object).reshape(known_sizes(a).shape), a.dtype))
        for i, (a, b) in enumerate(pairs)
    ]


def is_scalar_size(value: Value) -> bool:
    """Whether `value` is one integer or flag that can travel as a dimension."""
    is_wide = value.dtype == np.bool_ or (value.dtype.kind == "i" and value.dtype.itemsize >= 4)
    if not (is_wide and value.size == 1 and has_known_sizes(value)):
        return False
    item = known_sizes(value).item()
    return not isinstance(item, int) or abs(item) < 2**31
