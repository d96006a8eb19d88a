"""Passes tensors, sequences and optionals into and out of branches and loops, which know only tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from nnjit.compiler.formats.model import Item
from nnjit.compiler.graph import Assumptions, Dim, Value
from nnjit.compiler.ops import branching, looping
from nnjit.compiler.ops.branching import Arm, Mismatch
from nnjit.compiler.ops.looping import Trip
from nnjit.compiler.ops.sequences import Dynamic, Layout, Packed, layout_of, pack

Step: TypeAlias = Callable[[Dim, list[Item]], tuple[Dim, Sequence[Item], Sequence[Value]]]
_Form: TypeAlias = "Layout | int | str"
"""How an item travels: packed, as a list of this many tensors, as a "tensor", or as "nothing"."""


class _Widened(Exception):
    """A trip gives a sequence that does not fit the form which the loop was built for."""


def branch(condition: Dim, then: Callable[[], list[Item]], otherwise: Callable[[], list[Item]]) -> list[Item]:
    def merge(condition: Dim, arms: Sequence[Arm[list[Item]]]) -> list[Item]:
        own = []
        for body, items in arms:
            with body.entered():
                own.append([(x, _layout_or_none(x)) for x in items])
        forms = [_common_form(a, b, arms[0].body.is_invariant) for a, b in zip(*own, strict=True)]
        flat: list[Arm[Sequence[Value]]] = []
        for body, items in arms:
            with body.entered():
                flat.append(Arm(body, _flatten(items, forms)))
        return _restore(branching.merge_tensors(condition, flat), forms)

    return branching.branch(condition, then, otherwise, merge)


def loop(
    step: Step, states: Sequence[Item], limit: Dim | None, begins: Dim
) -> tuple[list[Item], list[Value]]:
    """As `looping.loop`, for states of any kind."""
    assumptions = Assumptions.current()
    outer, undo = assumptions.scope, assumptions.checkpoint()

    def widened(old: Sequence[Item], new: Sequence[Item]) -> list[_Form]:
        pairs = zip(*([(x, _layout_or_none(x)) for x in side] for side in (old, new)), strict=True)
        return [_common_form(a, b, lambda size: assumptions.is_visible(size, outer)) for a, b in pairs]

    def trip(number: Dim, tensors: list[Value]) -> Trip:
        goes_on, following, items = step(number, given := _restore(tensors, forms))
        if (wider := widened(given, following)) != forms:
            raise _Widened(wider)
        return Trip(goes_on, _flatten(following, forms), items)

    forms = widened(states, states)
    while True:
        try:
            last, stacked = looping.loop(trip, _flatten(states, forms), limit, begins)
        except _Widened as widening:
            (forms,) = widening.args
            undo()
        else:
            return _restore(last, forms), stacked


def _layout_or_none(item: Item) -> Layout | None:
    """A list's is found only if it is needed, since its items may differ in rank."""
    return layout_of(item) if isinstance(item, Dynamic) else None


def _common_form(
    a: tuple[Item, Layout | None], b: tuple[Item, Layout | None], is_invariant: Callable[[Dim], bool]
) -> _Form:
    kinds = {"nothing" if x is None else "tensor" if isinstance(x, Value) else "sequence" for x, _ in (a, b)}
    if len(kinds) > 1:
        raise Mismatch
    if kinds != {"sequence"}:
        return kinds.pop()
    if isinstance(a[0], list) and isinstance(b[0], list) and len(a[0]) == len(b[0]):
        return len(a[0])
    layouts = [found for x, layout in (a, b) if (found := layout_of(x) if isinstance(x, list) else layout)]
    return (layouts[0] | layouts[-1]).where(is_invariant)


def _flatten(items: Sequence[Item], forms: Sequence[_Form]) -> list[Value]:
    tensors: list[Value] = []
    for item, form in zip(items, forms, strict=True):
        if isinstance(item, Value):
            tensors.append(item)
        elif item is not None:
            tensors += item if isinstance(item, list) and isinstance(form, int) else pack(item, form).tensors  # type: ignore[arg-type]
    return tensors


def _restore(tensors: Sequence[Value], forms: Sequence[_Form]) -> list[Item]:
    def restore(form: _Form, rest: Iterator[Value]) -> Item:
        if isinstance(form, Layout):
            return Packed(form, [next(rest) for _ in range(1 + (None in form.shape))])
        return (
            [next(rest) for _ in range(form)]
            if isinstance(form, int)
            else next(rest)
            if form == "tensor"
            else None
        )

    rest = iter(tensors)
    return [restore(form, rest) for form in forms]
