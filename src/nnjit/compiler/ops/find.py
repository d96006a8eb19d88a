"""Finding keys in a table."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnjit.compiler.graph import Array, Op, TensorType
from nnjit.errors import require


@dataclass(frozen=True)
class Find(Op):
    """The first position in the vector `keys` of each element of `wanted`, or -1."""

    def infer(self, keys: TensorType, wanted: TensorType) -> TensorType:
        require(keys.rank == 1 and keys.dtype == wanted.dtype, f"cannot find {wanted} among {keys}")
        return TensorType(np.dtype(np.int64), wanted.shape)

    def reference(self, keys: Array, wanted: Array) -> Array:
        places = dict(zip(_items(keys[::-1]), range(len(keys) - 1, -1, -1), strict=True))
        return np.array([places.get(item, -1) for item in _items(wanted)], np.int64).reshape(wanted.shape)


def _items(x: Array) -> list[object]:
    return [item.decode(errors="replace") if isinstance(item, bytes) else item for item in x.ravel().tolist()]
