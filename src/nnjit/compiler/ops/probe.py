"""The operator through which the debug callback sees a tensor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from nnjit.compiler.graph import Array, Op, TensorType
from nnjit.runtime.probes import sightings
from nnjit.types import ModelNode, read_only


@dataclass(frozen=True)
class Probe(Op):
    """Copies one output of a model's node for the callback, and gives a flag that nothing reads.

    The probe without a node begins a run. It drops what an earlier attempt at that run has seen.
    """

    node: tuple[Any, ...] = ()
    """The fields of a `ModelNode`."""
    slot: int = 0
    form: Literal["tensor", "items", "array of items"] = "tensor"

    is_deterministic = False
    has_effect = True

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(np.dtype(np.bool_), ())

    def reference(self, *inputs: Array) -> Array:
        found = sightings.get()
        if found is not None and self.node:
            copies = [
                read_only(np.array(x)) for x in (inputs[0] if self.form == "array of items" else inputs)
            ]
            found.append((ModelNode(*self.node), self.slot, copies[0] if self.form == "tensor" else copies))
        elif found:
            found.clear()
        return np.array(True)
