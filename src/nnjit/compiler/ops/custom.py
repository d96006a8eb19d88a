"""The operators that a user supplies with `custom_ops`: Python functions and native libraries."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nnjit.compiler.graph import Array, Dim, Op, TensorType, Value
from nnjit.errors import BackendError, Error, UnsupportedError
from nnjit.runtime import native
from nnjit.types import CustomOp

_LARGEST_SHOWN = 1024
"""Larger constants are not computed just for a native plug-in to look at."""
_FIRST_DYNAMIC, _DYNAMIC_STEP = -1_000_000_007, -1_000_003
"""Dynamic dimensions are so far apart that a plug-in which computes with one hardly hits another."""


@dataclass(frozen=True)
class Custom(Op):
    """Calls `function(inputs, attributes)` for `count` results.

    `types` are the results' static types where the file declares them. Otherwise a run reveals them.
    """

    label: str
    function: CustomOp | native.NativeLibrary
    attributes: Mapping[str, Any] = field(default_factory=dict, compare=False)
    count: int = 1
    types: tuple[TensorType, ...] | None = None

    is_deterministic = False

    @property
    def name(self) -> str:
        return self.label

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...] | None:
        return self.types

    def apply(self, *inputs: Value) -> tuple[Value, ...]:
        if not isinstance(library := self.function, native.NativeLibrary):
            return super().apply(*inputs)
        if odd := [x for x in inputs if x.dtype.name not in native.TYPES]:
            raise UnsupportedError(f"a native plug-in cannot take {odd[0].type}")
        types = self._inferred(library, inputs, is_exact=False) or self._inferred(
            library, inputs, is_exact=True
        )
        if types is None:
            raise BackendError(f"the plug-in {library.name!r} gave an output a negative size")
        return NativeCall(self.label, library, types, self.attributes).apply(*inputs)

    def _inferred(
        self, library: native.NativeLibrary, inputs: Sequence[Value], *, is_exact: bool
    ) -> tuple[TensorType, ...] | None:
        """Return the results' types, or `None` if the library leaves a size unknown."""
        tensors, dynamic = describe(inputs, is_exact=is_exact)
        outputs = [native.Tensor(0, ())] * self.count
        found = library.infer(
            native.Node(self.label, tensors, outputs, native.attributes_of(self.attributes))
        )
        if any(size < 0 and size not in dynamic for _, shape in found for size in shape):
            return None
        return tuple(TensorType(dtype, tuple(dynamic.get(n, n) for n in shape)) for dtype, shape in found)

    def reference(self, *inputs: Array) -> list[Array]:
        assert callable(self.function)
        try:
            returned = self.function([*map(_read_only, inputs)], dict(self.attributes))
            results = [np.array(r) for r in ([returned] if isinstance(returned, np.ndarray) else returned)]
        except (Error, TimeoutError):
            raise
        except Exception as error:
            raise BackendError(f"the custom operator {self.label!r} failed: {error!r}") from error
        shapes = [result.shape for result in results]
        if len(results) != self.count or (self.types and shapes != [type.shape for type in self.types]):
            needed = ", ".join(map(str, self.types)) if self.types else f"{self.count} arrays"
            raise BackendError(
                f"the custom operator {self.label!r} must return {needed}, got shapes {shapes}"
            )
        return results


@dataclass(frozen=True)
class NativeCall(Op):
    """A custom operator that a native library computes."""

    label: str
    library: native.NativeLibrary
    types: tuple[TensorType, ...]
    attributes: Mapping[str, Any] = field(compare=False)

    is_deterministic = False

    @property
    def name(self) -> str:
        return self.label

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return self.types

    def reference(self, *inputs: Array) -> list[Array]:
        results = [np.empty([*map(int, type.shape)], type.dtype) for type in self.types]
        given, outputs = ([*map(native.Tensor.of, arrays)] for arrays in (inputs, results))
        self.library.run(native.Node(self.label, given, outputs, native.attributes_of(self.attributes)))
        return results


def describe(
    values: Sequence[Value], *, is_exact: bool = False
) -> tuple[list[native.Tensor], dict[int, Dim]]:
    """Return values as a native plug-in sees them before a run, and the size behind each negative number.

    With `is_exact` there are none, and the program serves only the example's sizes.
    """
    numbers: dict[Dim, int] = {}

    def number(size: Dim) -> int:
        if is_exact or isinstance(size, int):
            return int(size)
        return numbers.setdefault(size, _FIRST_DYNAMIC + len(numbers) * _DYNAMIC_STEP)

    tensors = [
        native.Tensor.of(x.array, is_constant=True)
        if x.is_constant and x.size <= _LARGEST_SHOWN
        else native.Tensor(native.TYPES[x.dtype.name], [*map(number, x.shape)], None, x.is_constant)
        for x in values
    ]
    return tensors, {number: size for size, number in numbers.items()}


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view
