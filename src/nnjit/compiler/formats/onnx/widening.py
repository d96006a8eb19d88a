"""16-bit floats are computed in float32, which is both faster and more exact on a CPU.

Every tensor keeps the file's type, but an operator reads its input from before that was rounded. Where the
last bits decide something, as in a cast or a comparison, the tensor is rounded, and then for all its readers.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnjit.compiler.formats.model import Item
from nnjit.compiler.formats.onnx.registry import Operator
from nnjit.compiler.formats.onnx.syntax import Body
from nnjit.compiler.graph import Value, is_float
from nnjit.compiler.ops.elementwise import cast

_EXACT_READERS = frozenset(
    [
        "Cast",
        "CastLike",
        "BitCast",
        "QuantizeLinear",
        "If",
        "Loop",
        "Scan",
        "Equal",
        "Less",
        "LessOrEqual",
        "Greater",
        "GreaterOrEqual",
        "IsInf",
        "Floor",
        "Ceil",
        "Round",
        "Sign",
        "Mod",
        "ArgMax",
        "ArgMin",
        "Hardmax",
        "TopK",
        "NonZero",
        "Unique",
        "Range",
    ]
)
_HALF_TYPES = (10, 16)
"""A cast of a 16-bit float to these is one that converters leave behind, and changes nothing."""


def exactly_read(body: Body) -> set[str]:
    """Return the names of the tensors that must be rounded to their own type."""
    names: set[str] = set()
    for call in body.calls:
        if call.op in _EXACT_READERS and call.attributes.get("to") not in _HALF_TYPES:
            names.update(call.inputs[:1] if call.op == "CastLike" else call.reads)
    return names


class Widening:
    """Remembers the float32 form of each 16-bit tensor of one graph."""

    def __init__(self) -> None:
        self._wide: dict[Value, Value] = {}

    def apply(
        self, operator: Operator, inputs: Sequence[Item], attributes: Mapping[str, Any], outputs: int
    ) -> Sequence[Item]:
        index = operator.typed_by
        model = inputs[index] if index is not None and index < len(inputs) else None
        if not isinstance(model, Value) or not _is_half(model):
            return operator(inputs, attributes, outputs)
        results = list(operator([*map(self._widened, inputs)], attributes, outputs))
        for position, result in enumerate(results):
            is_statistic = position in operator.statistics
            if isinstance(result, Value) and result.dtype == np.float32 and not is_statistic:
                results[position] = rounded = cast(result, model.dtype)
                self._wide[rounded] = result
        return results

    def round(self, x: Value) -> None:
        """Make all later readers of `x` see it as rounded."""
        self._wide.pop(x, None)

    def _widened(self, item: Item) -> Item:
        if not isinstance(item, Value) or not _is_half(item):
            return item
        if item not in self._wide:
            self._wide[item] = cast(item, np.float32)
        return self._wide[item]


def _is_half(x: Value) -> bool:
    return x.dtype.itemsize == 2 and is_float(x.dtype)
