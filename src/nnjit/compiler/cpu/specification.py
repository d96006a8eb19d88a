"""All that a kernel's code depends on, as a hashable value, so that equal layers are tiled and generated
once.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from nnjit.compiler.graph import Dim, Expr, Origin, dims
from nnjit.compiler.ops.terms import Term
from nnjit.compiler.views import Storage, View
from nnjit.host import Target

_PLAIN = frozenset({int, bool, str, type(None), type, Expr, Term, Target})


class Specification:
    """The structure of some objects, with numbers in place of their storages and origins.

    It follows every attribute, so whatever a generator can read is in `key`. Only where a storage's first
    view starts is left out, since that reaches a kernel as an address.
    """

    def __init__(self, *objects: object, near_bytes: int) -> None:
        """A storage counts as far if it is typically larger than `near_bytes`."""
        self.storages: dict[Storage, tuple[int, Dim]] = {}
        """Each storage's number, and the byte at which its first view starts."""
        self.origins: dict[Origin, int] = {}
        self._near_bytes = near_bytes
        self.key = self._freeze(objects)

    def _freeze(self, item: Any) -> Any:
        kind = type(item)
        if kind in _PLAIN or isinstance(item, np.dtype):
            return item
        if kind is View:
            return self._freeze_view(item)
        if kind is Origin:
            return self.origins.setdefault(item, len(self.origins))
        if isinstance(item, (tuple, list)):
            return tuple(map(self._freeze, item))
        if isinstance(item, (float, np.generic)):
            return kind, repr(item)  # It tells -0.0 from 0.0.
        if kind is np.ndarray:
            return item.dtype, item.shape, item.tobytes()
        if kind is dict:
            return self._freeze([*item.items()])
        if kind.__module__.startswith("nnjit.") and hasattr(item, "__dict__") and kind is not Storage:
            return kind, *vars(item), self._freeze([*vars(item).values()])
        return item

    def _freeze_view(self, view: View) -> Hashable:
        storage, offset = view.storage, view.offset * view.dtype.itemsize
        number, start = self.storages.setdefault(storage, (len(self.storages), offset))
        where = offset if storage.space == "counting" else (number, offset - start)
        is_far = dims.example(storage.nbytes) > self._near_bytes
        return where, is_far, view.dtype, view.shape, view.strides, self._freeze(view.lookups)
