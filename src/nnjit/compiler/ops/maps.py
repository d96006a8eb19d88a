"""Operators on maps, which are dicts in an array of objects: a scalar is one map, and a vector a sequence."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from nnjit.compiler.graph import UNKNOWN, Array, DType, Op, TensorType, equal
from nnjit.errors import InputError, require

_OBJECT = np.dtype(object)
_PYTHON_TYPES: dict[str, tuple[type, str]] = {"O": (str, "strings"), "f": (Real, "numbers")}


@dataclass(frozen=True)
class DeclareMaps(Op):
    """Its input, unchanged. A tensor's type does not say what its dicts hold, so readers ask this node."""

    keys: DType
    values: DType

    def infer(self, maps: TensorType) -> TensorType:
        return maps

    def reference(self, maps: Array) -> Array:
        return maps


@dataclass(frozen=True)
class MakeMaps(Op):
    """A map for each row of `values`, from `keys`."""

    def infer(self, keys: TensorType, values: TensorType) -> TensorType:
        fits = keys.rank == 1 and values.rank == 2 and equal(keys.size, values.shape[1])
        require(fits, f"{keys.size} labels do not fit {values}")
        return TensorType(_OBJECT, values.shape[:1])

    def reference(self, keys: Array, values: Array) -> Array:
        labels = keys.tolist()
        maps = (dict(zip(labels, row)) for row in values.tolist())  # noqa: B905 - a keyword is slow
        return np.fromiter(maps, object, len(values))


@dataclass(frozen=True)
class Entries(Op):
    """The value of each of `keys` in one map, or else `fill`. Without those two, all values by key."""

    key_type: DType
    value_type: DType

    def infer(self, map: TensorType, *keys_and_fill: TensorType) -> TensorType:
        require(map.dtype == _OBJECT and map.rank == 0, f"needs one map, got {map}")
        return TensorType(self.value_type, keys_and_fill[0].shape if keys_and_fill else (UNKNOWN,))

    def reference(self, map: Array, keys: Array | None = None, fill: Array | None = None) -> Array:
        entries, default = map.item(), None if fill is None else fill.item()
        if not isinstance(entries, dict):
            raise InputError(f"needs a dict, got {type(entries).__name__}")
        _check("keys", entries, self.key_type)
        _check("values", entries.values(), self.value_type)
        values = [entries.get(key, default) for key in (sorted(entries) if keys is None else keys.tolist())]
        try:
            return np.array(values, self.value_type)
        except OverflowError as error:
            raise InputError(f"a value of the map does not fit {self.value_type}: {error}") from error


def _check(part: str, items: Iterable[object], dtype: DType) -> None:
    wanted, name = _PYTHON_TYPES.get(dtype.kind, (Integral, "integers"))
    if wrong := [found.__name__ for found in {*map(type, items)} if not issubclass(found, wanted)]:
        raise InputError(f"the map's {part} must be {name}, got {min(wrong)}")
