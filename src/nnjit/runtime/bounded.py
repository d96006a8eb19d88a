"""A dictionary that cannot grow without bound."""

from __future__ import annotations

from typing import TypeVar

SHAPES_KEPT = 64
"""The most sets of input shapes for which a network keeps what it has worked out."""

Key = TypeVar("Key")
Item = TypeVar("Item")


class Bounded(dict[Key, Item]):
    """Forgets its oldest items. Reading costs what a `dict` does, and threads may share it with no lock."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity

    def put(self, key: Key, item: Item) -> Item:
        self[key] = item
        for oldest in list(self)[: -self._capacity]:
            self.pop(oldest, None)
        return item
