"""Gives independent loops a thread each, such as the two directions of a recurrent layer.

Their steps are too short to share well: at each one, threads wait for each other and trade the state. So a
*fork* step goes before the loops, and each of its tasks makes trips of one loop alone. The loops themselves
then make whatever trips are left: none as a rule, or all where the fork does not pay, or the one in which a
task met a status. A trip writes nothing that it reads, so it can be made again.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from nnjit.compiler import builtins
from nnjit.compiler.graph import Dim, Expr, Guard, Node, dims
from nnjit.compiler.ops.control import Loop
from nnjit.compiler.program import (
    SCRATCH_EACH,
    THREADS,
    Assign,
    Check,
    Instruction,
    Jump,
    Label,
    Program,
    Step,
    Strand,
)
from nnjit.compiler.scheduler import LEAST_SHARED_WORK, WORK_PER_CALL

_MOST_LOOPS, _NODES_SEARCHED = 8, 256
_WORK_PER_TASK = 1 << 29
"""A run pauses only between tasks."""


def in_groups(nodes: Sequence[Node]) -> Iterator[list[Node]]:
    """Yield the nodes in a running order, one at a time but for loops that do not need each other."""
    pending = [*reversed(nodes)]
    while pending:
        group = [pending.pop()]
        if _is_candidate(group[0]):
            ahead: list[Node] = []
            while pending and len(ahead) < _NODES_SEARCHED and not pending[-1].learns:
                ahead.append(pending.pop())
            group += _partners(group[0], ahead)
            needed = {x.producer for node in group for x in node.inputs}
            for node in reversed(ahead):
                if node in needed:
                    needed.update(x.producer for x in node.inputs)
            yield from ([node] for node in ahead if node in needed)
            pending += [node for node in reversed(ahead) if node not in needed and node not in group]
        yield group


def add_fork(program: Program, loops: Sequence[Loop], starts: Sequence[int]) -> None:
    """Put a fork before the loops that end the program, if a task can run each. They begin at `starts`."""
    ends = [*starts[1:], len(program.instructions)]
    bodies = [program.instructions[start:end] for start, end in zip(starts, ends, strict=True)]
    learnt = {name for body in bodies for x in body if isinstance(x, Check) for name in x.symbols}
    varying = learnt | {x.name for loop in loops for x in loop.carried}
    steps = [[x for x in body if isinstance(x, Step)] for body in bodies]
    works = [sum(_work_of(x) + WORK_PER_CALL for x in own) for own in steps]
    if not all(map(_runs_alone, bodies)) or varying & dims.symbols_in(works):
        return
    longest = functools.reduce(dims.maximum, [1, *works])
    left = functools.reduce(dims.maximum, [loop.condition for loop in loops])
    trips = dims.minimum(left, _WORK_PER_TASK // longest + 1)
    # Each side is the work that a trip of all loops takes of one thread, times the threads.
    forked = longest * dims.round_up(len(loops), THREADS)
    shared = sum(works) + THREADS * sum(_wait_for(step) for own in steps for step in own)

    sizes = [trips]
    for body in bodies:
        entry, is_paused = (dims.symbol(program.fresh_name(stem)) for stem in ("strand", "paused"))
        head, *_, after = body
        assert isinstance(head, Label) and isinstance(after, Label)
        program.strands.append(Strand(entry, head, after))
        sizes += [entry, is_paused]
    program.contended |= varying
    fork = Step(program.builtin(builtins.fork), (), sizes, len(loops), flops=trips * sum(works))
    again, done = program.label(), program.label()
    pays, goes_on = (shared - forked) * (THREADS - 1) - 1, sum(sizes[2::2]) - 1
    assert isinstance(pays, Expr) and isinstance(goes_on, Expr)
    exits = [Jump(done, unless=Guard(margin, ">=")) for margin in (pays, goes_on)]
    program.insert(starts[0], [exits[0], again, fork, exits[1], Jump(again), done])


def _is_candidate(node: Node) -> bool:
    """Later nodes may rely on the sizes that a loop learns, so such a loop keeps its place."""
    is_empty = all(0 in value.shape for value in node.outputs)
    return isinstance(node.op, Loop) and not (node.learns or any(node.op.grows) or is_empty)


def _partners(first: Node, ahead: Sequence[Node]) -> list[Node]:
    """Return the loops in `ahead` that need neither `first` nor each other."""
    found: list[Node] = []
    later: set[Node | None] = {first}
    for node in ahead:
        if any(x.producer in later for x in node.inputs):
            later.add(node)
        elif _is_candidate(node) and len(found) + 1 < _MOST_LOOPS:
            found.append(node)
            later.add(node)
    return found


def _runs_alone(body: Sequence[Instruction]) -> bool:
    """Return whether a loop's trips are short, and change nothing that other threads use."""
    seen: set[Label] = set()
    for instruction in body[1:]:
        match instruction:
            case Label():
                seen.add(instruction)
            case Jump(label) if label in seen:  # An inner loop may run for any time.
                return False
            case Assign(values) if str(SCRATCH_EACH) in values:
                return False
    return True


def _work_of(step: Step) -> Dim:
    """Return a step's work, as the scheduler counts it."""
    return step.flops + 8 * step.traffic


def _wait_for(step: Step) -> Dim:
    """Return the work that a thread loses to a step of which it should have had an even share."""
    return dims.minimum(_work_of(step), LEAST_SHARED_WORK)
