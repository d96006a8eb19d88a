"""Made-up inputs for a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnjit import InputError, TensorInfo
from nnjit.limits import check_tensor
from nnjit.types import Array, is_float

_OPEN_SIZE = 64
_PLACEHOLDERS = {"O": "text", "f": 1.0}


def sample_shape(info: TensorInfo, wanted: Sequence[int] | None = None) -> tuple[int, ...]:
    """Return `wanted`, or the declared shape with sizes filled in. Refuse one that is too large."""
    shape = _filled_shape(info) if wanted is None else tuple(wanted)
    check_tensor(shape, info.dtype.itemsize, f"input {info.name!r}")
    return shape


def _filled_shape(info: TensorInfo) -> tuple[int, ...]:
    """A dynamic dimension gets the file's own size, or else 1 if it is the first, or 64."""
    if info.shape is None or info.kind != "tensor":
        raise InputError(f"cannot make up input {info.name!r}, as the model does not give its shape")
    sizes = (size if size is not None else _OPEN_SIZE if axis else 1 for axis, size in enumerate(info.shape))
    return info.default_shape or tuple(sizes)


def sample(info: TensorInfo, shape: Sequence[int], rng: np.random.Generator) -> Array:
    """Floats lie in [0, 1), and bytes and quantised values span their type.

    Other integers are 1, which is valid as an index, as a mask and as a divisor.
    """
    if is_float(info.dtype):
        return np.asarray(rng.random(shape)).astype(info.dtype)
    if info.dtype in (np.int8, np.uint8) or info.quantization:
        limits = np.iinfo(info.dtype)
        return np.asarray(rng.integers(limits.min, limits.max, shape, info.dtype, endpoint=True))
    return np.full(shape, _PLACEHOLDERS.get(info.dtype.kind, 1), info.dtype)


def complete_inputs(
    infos: Sequence[TensorInfo],
    given: Mapping[str, Array] = {},
    shapes: Mapping[str, Sequence[int]] = {},
    seed: int = 0,
) -> dict[str, Any]:
    """`given` in the model's order, with seeded random arrays for the inputs that it lacks."""
    if unknown := shapes.keys() - {info.name for info in infos}:
        names = ", ".join(repr(info.name) for info in infos)
        raise InputError(f"the model has no input {min(unknown)!r}; it has {names}")
    rng = np.random.default_rng(seed)
    inputs: dict[str, Any] = {}
    for info in infos:
        if info.name in given:
            inputs[info.name] = given[info.name]
        elif info.map_types and not info.optional:
            entry = {
                _PLACEHOLDERS.get(info.map_types[0].kind, 1): _PLACEHOLDERS.get(info.map_types[1].kind, 1)
            }
            inputs[info.name] = entry if info.kind == "map" else [entry]
        elif not info.optional:
            inputs[info.name] = sample(info, sample_shape(info, shapes.get(info.name)), rng)
    return {**inputs, **given}
