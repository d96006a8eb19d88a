"""Orders partitions so that independent ones on different backends run at the same time.

The thread that calls a run executes the CPU's and NumPy's partitions. Any other can run in the *background*,
from its place in the order until the first partition that needs its results or its backend.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate, takewhile

from nnjit.compiler.graph import Node
from nnjit.compiler.placement import Choice, work_of

_LEAST_WORK = 1 << 15
"""Less than this beside another partition does not pay for cutting one in two."""


def expose(groups: Sequence[list[Node]], choices: Mapping[Node, Choice]) -> list[list[Node]]:
    """Return the groups in a new running order, with neighbours cut where their parts are independent."""
    result = [*groups[:1]]
    for following in groups[1:]:
        earlier = result.pop()
        is_first, is_second = (_can_overlap(group, choices) for group in (earlier, following))
        is_possible = (is_first or is_second) and _compiler(earlier, choices) is not _compiler(
            following, choices
        )
        tail, head = _independent_ends(earlier, following) if is_possible else (set(), set())
        middle = [[x for x in earlier if x in tail], [x for x in following if x in head]]
        parts = [
            [x for x in earlier if x not in tail],
            *(middle if is_first else reversed(middle)),
            [x for x in following if x not in head],
        ]
        result += filter(None, parts)
    return result


def joins(groups: Sequence[list[Node]], choices: Mapping[Node, Choice]) -> dict[int, int]:
    """Return each group that runs in the background, with the first group that must wait for it."""
    found = {}
    for index, group in enumerate(groups):
        if _can_overlap(group, choices):
            readers = {reader for node in group for value in node.outputs for reader in value.uses}
            compiler, end = _compiler(group, choices), index + 1
            while (
                end < len(groups)
                and readers.isdisjoint(groups[end])
                and _compiler(groups[end], choices) is not compiler
            ):
                end += 1
            if end > index + 1:
                found[index] = end
    return found


def _compiler(group: Sequence[Node], choices: Mapping[Node, Choice]) -> object:
    return choices[group[0]].compiler


def _can_overlap(group: Sequence[Node], choices: Mapping[Node, Choice]) -> bool:
    """Later steps need the sizes that a node learns, so such a node cannot be left to run."""
    compiler = choices[group[0]].compiler
    return bool(compiler and compiler.can_overlap) and not any(node.learns for node in group)


def _independent_ends(earlier: Sequence[Node], following: Sequence[Node]) -> tuple[set[Node], set[Node]]:
    """Return the last nodes of one group and the first of the next that have most work to do side by side.

    None of the latter needs one of the former, and none passes a node that learns sizes.
    """
    # A node's mask has a bit for each node of the earlier group that must run before it.
    masks: dict[Node | None, int] = {}
    always = 0
    for position, node in enumerate(earlier):
        always = (2 << position) - 1 if node.learns else always
        masks[node] = _needed(node, masks) | 1 << position
    free = [*takewhile(lambda node: not node.learns, following)]
    for node in free:
        masks[node] = _needed(node, masks) | always
    free.sort(key=lambda node: masks[node].bit_count())

    works = [*map(work_of, earlier)]
    needed, left, best = 0, sum(works), (_LEAST_WORK, 0, -1)
    for count, (node, done) in enumerate(zip(free, accumulate(map(work_of, free)), strict=True), 1):
        fresh, needed = masks[node] & ~needed, needed | masks[node]
        while fresh:
            left -= works[position := fresh.bit_length() - 1]
            fresh ^= 1 << position
        best = max(best, (min(left, done), count, needed))
    _, count, needed = best
    return {node for position, node in enumerate(earlier) if not needed >> position & 1}, {*free[:count]}


def _needed(node: Node, masks: Mapping[Node | None, int]) -> int:
    mask = 0
    for value in node.inputs:
        mask |= masks.get(value.producer, 0)
    return mask
