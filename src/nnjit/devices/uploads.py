"""Weights on a device."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from nnjit.compiler.graph import Array
from nnjit.plan.memory import address_of

Buffer = TypeVar("Buffer")


@dataclass(frozen=True, eq=False)
class Upload(Generic[Buffer]):
    blob: Array
    """Held, so that no other blob can come to lie at its address."""
    buffer: Buffer


class Uploads(Generic[Buffer]):
    """The variants of a network share their blobs, and so share these. One lasts while it is held."""

    def __init__(self, upload: Callable[[Array], Buffer]) -> None:
        self._upload = upload
        self._known = weakref.WeakValueDictionary[tuple[int, int], Upload[Buffer]]()

    def get(self, blob: Array) -> Upload[Buffer]:
        key = address_of(blob), blob.nbytes
        return self._known.get(key) or self._known.setdefault(key, Upload(blob, self._upload(blob)))
