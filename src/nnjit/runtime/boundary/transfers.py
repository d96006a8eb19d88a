"""How each input of an execution's last run reached the backends, and how each output left them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from nnjit.compiler.edges import Strategy
from nnjit.plan.memory import HOST
from nnjit.plan.plan import Move, Plan
from nnjit.runtime.variants.request import flat_names
from nnjit.runtime.variants.variant import Variant

Direction: TypeAlias = Literal["input", "output"]
_Verdict: TypeAlias = tuple[Strategy, str]


@dataclass(frozen=True)
class Transfer:
    key: str
    direction: Direction
    strategy: Strategy
    reason: str = ""


class Copies(NamedTuple):
    """Why bindings copied in one run, by name; empty where they did not."""

    inputs: dict[str, str]
    outputs: dict[str, str]
    misaligned: set[tuple[Direction, str]]
    """The device tensors that their backend takes as they are, and then copies for itself."""


def transfers_of(outputs: Sequence[str], copies: Copies, variant: Variant | None) -> tuple[Transfer, ...]:
    """`variant` is `None` if no plan ran."""
    planned = _planned(variant) if variant else {}

    def transfer(direction: Direction, name: str, reason: str) -> Transfer:
        if reason:
            return Transfer(name, direction, "copy", reason)
        strategy, reason = planned.get((direction, name), ("direct", ""))
        if strategy != "copy" and (direction, name) in copies.misaligned:
            return Transfer(name, direction, "copy", "it is misaligned")
        return Transfer(name, direction, strategy, reason)

    return (
        *(transfer("input", name, reason) for name, reason in copies.inputs.items()),
        *(transfer("output", name, copies.outputs.get(name, "")) for name in outputs),
    )


def _planned(variant: Variant) -> dict[tuple[Direction, str], _Verdict]:
    """What the plan does with each input and output. A sequence goes by its first item."""
    request = variant.request
    verdicts: dict[tuple[Direction, str], _Verdict] = {}
    for position, name in enumerate(flat_names(request.inputs, request.structure)):
        verdicts.setdefault(("input", name), _of_input(variant, position))
    for position, name in enumerate(flat_names(request.outputs, variant.build.structure)):
        verdicts.setdefault(("output", name), _of_output(variant, position, name))
    return verdicts


def _of_input(variant: Variant, position: int) -> _Verdict:
    plan = variant.plan
    if position in dict(variant.request.resident_inputs) and plan.tensors[position].memory == HOST:
        return "copy", "the host reads it"
    return _of_moves(plan, [(move.target, move) for move in _moves(plan) if move.source == position])


def _of_output(variant: Variant, position: int, name: str) -> _Verdict:
    plan, index = variant.plan, variant.plan.outputs[position]
    wanted = dict(variant.request.resident_outputs).get(name, HOST)
    if wanted != plan.tensors[index].memory:
        return "copy", f"the plan cannot write it in memory {wanted!r}"
    if position in variant.copied:
        return "copy", "it is also an input, a constant, another output or a data-dependent result"
    return _of_moves(plan, [(move.source, move) for move in _moves(plan) if move.target == index])


def _of_moves(plan: Plan, moves: Sequence[tuple[int, Move]]) -> _Verdict:
    """Each move comes with the tensor at the backend's end of it."""
    for tensor, move in moves:
        if not move.mechanism:
            return "copy", f"a backend uses it in memory {plan.tensors[tensor].memory!r}"
    return "export" if moves else "direct", ""


def _moves(plan: Plan) -> Iterable[Move]:
    return (task for stage in plan.stages for task in stage.tasks if isinstance(task, Move))
