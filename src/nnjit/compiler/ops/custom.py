"""An operator that Python code computes: a user's `custom_ops` function."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nnjit.compiler.graph import Array, Op, TensorType
from nnjit.errors import BackendError, Error


@dataclass(frozen=True)
class Custom(Op):
    """Calls `function(inputs, attributes)` for `count` results.

    `types` are the results' static types where the file declares them. Otherwise a run reveals them.
    """

    label: str
    function: Callable[[list[Array], dict[str, Any]], Sequence[Array]]
    attributes: Mapping[str, Any] = field(default_factory=dict, compare=False)
    count: int = 1
    types: tuple[TensorType, ...] | None = None

    is_deterministic = False

    @property
    def name(self) -> str:
        return self.label

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...] | None:
        return self.types

    def reference(self, *inputs: Array) -> list[Array]:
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


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view
