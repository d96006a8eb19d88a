"""Finding elements among constant keys, as encoders and vocabularies do."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat

import numpy as np

from nnjit.compiler.graph import Array, Op, TensorType, Value, constant, is_float
from nnjit.compiler.ops.elementwise import apply, cast, where
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.movement import unsqueeze
from nnjit.compiler.ops.reduction import reduce
from nnjit.compiler.ops.text import decoded, require_strings
from nnjit.errors import InputError, require

_FAN_OUT = 32


@dataclass(frozen=True)
class FindStrings(Op):
    """The index of each string among `keys`. One that is absent gives their number, or an error."""

    keys: str
    """A list in JSON, which is quick to store, compare and hash however long a vocabulary is."""
    must_exist: bool

    def infer(self, x: TensorType) -> TensorType:
        require_strings(x)
        return TensorType(np.dtype(np.int64), x.shape)

    def reference(self, x: Array) -> Array:
        count, indices = self.table
        places = [*map(indices.get, x.ravel().tolist(), repeat(count))]
        if count in places:  # Only now is it worth looking for bytes.
            places = [*map(indices.get, strings := decoded(x), repeat(count))]
            if self.must_exist and count in places:
                raise InputError(f"{strings[places.index(count)]!r} is none of the model's categories")
        return np.fromiter(places, np.int64, x.size).reshape(x.shape)

    @cached_property
    def table(self) -> tuple[int, dict[str, int]]:
        """The number of keys, and the index of each."""
        keys = json.loads(self.keys)
        return len(keys), {key: index for index, key in enumerate(keys)}


def look_up(x: Value, keys: Array, values: Array, default: object = None) -> Value:
    """The value of each element's key, or else `default`. With no default, an unknown key fails the run.

    The last of equal keys counts, and a NaN finds a NaN.
    """
    require(0 < len(keys) == len(values), f"{len(keys)} keys do not fit {len(values)} values")
    require(keys.dtype == x.dtype, f"cannot find {x.type} among keys of {keys.dtype}")
    keys, last = np.unique(keys[::-1], return_index=True)
    values = values[::-1][last]
    if x.dtype.hasobject:
        places = FindStrings.of(x, keys=json.dumps(decoded(keys)), must_exist=default is None)
    else:
        places = _find_numbers(x, keys)
    table = values if default is None else np.append(values, np.array(default, values.dtype))
    return gather(constant(table), places, 0)


def _find_numbers(x: Value, keys: Array) -> Value:
    """As `FindStrings`, by a search in a tree whose nodes each compare with a row of keys at once."""
    count, has_nan = len(keys), is_float(x.dtype) and bool(np.isnan(keys[-1]))
    ordered = keys[: max(count - has_nan, 1)]
    levels = [ordered]
    while len(levels[0]) > _FAN_OUT:
        levels.insert(0, levels[0][::_FAN_OUT])
    place = constant(0, np.int32)
    for level in levels:
        width = min(len(level), _FAN_OUT)
        rows = np.pad(level, (0, -len(level) % width), "edge").reshape(-1, width)
        is_passed = gather(constant(rows), place, 0) <= unsqueeze(x, -1)
        passed = reduce("sum", cast(is_passed, np.int32), [-1], keep=False)
        place = apply("min", place * width + apply("max", passed - 1, 0), len(level) - 1)
    place = where(apply("eq", gather(constant(ordered), place, 0), x), place, count)
    return where(apply("ne", x, x), count - 1, place) if has_nan else place
