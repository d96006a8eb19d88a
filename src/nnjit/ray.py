"""Batch inference on Ray. It needs the `ray` extra."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import ray

import nnjit
from nnjit.types import Array

__all__ = ["Predictor"]


class Predictor:
    """A class for `Dataset.map_batches`. Each actor loads one network, and maps its weights from the cache.

    `columns` maps an input's name to the column that feeds it, where they differ. The other keywords go to
    `nnjit.load`. A result has the model's outputs, and the columns that fed no input.
    """

    def __init__(self, model: Any, *, columns: Mapping[str, str] | None = None, **options: Any) -> None:
        options.setdefault("threads", _threads_of_actor())
        self._network = nnjit.load(model, **options)
        self._columns = {info.name: info.name for info in self._network.inputs}
        if unknown := (columns or {}).keys() - self._columns.keys():
            raise nnjit.InputError(f"the model has no input {min(unknown)!r}; it has {list(self._columns)}")
        self._columns |= columns or {}
        first_sizes = (info.shape[0] for info in self._network.inputs if info.shape)
        self._fixed_batch = next(filter(None, first_sizes), None)

    def __call__(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        if missing := [column for column in self._columns.values() if column not in batch]:
            raise nnjit.InputError(f"the dataset has no column {missing[0]!r}; it has {list(batch)}")
        inputs = {name: np.asarray(batch[column]) for name, column in self._columns.items()}
        rows = len(next(iter(inputs.values())))
        size = self._fixed_batch or rows
        parts = [self._run(inputs, slice(start, start + size), size) for start in range(0, rows, size or 1)]
        result = {name: column for name, column in batch.items() if name not in self._columns.values()}
        for name in parts[0] if parts else ():
            result[name] = np.concatenate([part[name] for part in parts])[:rows]
        return result

    def _run(self, inputs: Mapping[str, Array], rows: slice, size: int) -> dict[str, Array]:
        """A model with a fixed batch size gets its last batch filled up with repeated rows."""
        chosen = {name: array[rows] for name, array in inputs.items()}
        full = {
            name: a if len(a) == size else np.resize(a, (size, *a.shape[1:])) for name, a in chosen.items()
        }
        results: dict[str, Array] = self._network.run(full)
        for name, result in results.items():
            if np.shape(result)[:1] != (size,):
                raise nnjit.InputError(
                    f"output {name!r} is {list(np.shape(result))}, not a row for each of {size}"
                )
        return results


def _threads_of_actor() -> int | None:
    """The CPUs that Ray reserved for this actor. Outside an actor, the default."""
    if not ray.is_initialized() or not (context := ray.get_runtime_context()).get_actor_id():
        return None
    return max(1, int(context.get_assigned_resources().get("CPU", 1)))
