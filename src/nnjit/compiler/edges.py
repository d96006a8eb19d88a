"""Choose the memory of a tensor, and how each of its readers gets at it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nnjit.runtime.memory import Memory
from nnjit.types import Strategy


class Link(NamedTuple):
    target: str
    strategy: Strategy
    mechanism: str | None = None


class Route(NamedTuple):
    home: str
    links: list[Link]
    """One for each reader."""


def route(homes: Sequence[Memory], readers: Sequence[Sequence[Memory]], kept_in: str | None = None) -> Route:
    """The home with the fewest copies, then the most direct edges, then the earliest.

    `kept_in` is a memory that needs the tensor in storage of its own, as the caller of a run does.
    """

    def cost(option: Route) -> tuple[int, int]:
        copies = {link.target for link in option.links if link.strategy == "copy"} | {kept_in}
        direct = sum(link.strategy == "direct" for link in option.links) + (kept_in == option.home)
        return len(copies - {None, option.home}), -direct

    return min((Route(home.name, _links(home, readers, kept_in)) for home in homes), key=cost)


def _links(home: Memory, readers: Sequence[Sequence[Memory]], kept_in: str | None) -> list[Link]:
    links = [_without_copy(home, usable) for usable in readers]
    waiting = {i: [memory.name for memory in readers[i]] for i, link in enumerate(links) if link is None}
    while waiting:
        # Each copy goes where it is needed anyway, or else where it serves the most readers.
        wanted = [name for usable in waiting.values() for name in usable]
        target = kept_in if kept_in is not None and kept_in in wanted else max(wanted, key=wanted.count)
        for index in [i for i, usable in waiting.items() if target in usable]:
            links[index] = Link(target, "copy")
            del waiting[index]
    return [link for link in links if link is not None]


def _without_copy(home: Memory, usable: Sequence[Memory]) -> Link | None:
    if any(memory.name == home.name for memory in usable):
        return Link(home.name, "direct")
    for memory in usable:
        if shared := set(home.exports) & set(memory.imports):
            return Link(memory.name, "export", min(shared))
    return None
