"""Rearranging tensors. Most of these are forerunners of ONNX's own operators."""

from __future__ import annotations

from typing import Literal

from nnjit.compiler.formats.onnx.operators import generators, indexing, movement
from nnjit.compiler.formats.onnx.operators.arguments import number
from nnjit.compiler.formats.onnx.registry import MICROSOFT, onnx_op
from nnjit.compiler.graph import Value, constant, normalize_axis
from nnjit.compiler.ops.indexing import gather, positions
from nnjit.compiler.ops.movement import move_axis, unsqueeze
from nnjit.errors import require

onnx_op("GatherND", domain=MICROSOFT)(indexing.gather_nd)
onnx_op("Trilu", domain=MICROSOFT)(indexing.triangle)


@onnx_op("ExpandDims", domain=MICROSOFT)
def expand_dims(x: Value, axis: Value) -> Value:
    return unsqueeze(x, number(axis))


@onnx_op("Pad", domain=MICROSOFT)
def pad(
    x: Value,
    pads: Value,
    fill: Value | None = None,
    *,
    mode: Literal["constant", "reflect", "edge"] = "constant",
) -> Value:
    return movement.pad(x, pads, fill, mode=mode)


@onnx_op("Range", domain=MICROSOFT)
def arange(start: Value, limit: Value, delta: Value | None = None) -> Value:
    return generators.arange(start, limit, delta or constant(1, start.dtype))


@onnx_op("Unique", domain=MICROSOFT)
def unique(x: Value) -> tuple[Value, Value, Value]:
    distinct, _, inverse, counts = indexing.unique(x, sorted=0)
    return distinct, inverse, counts


@onnx_op("UnfoldTensor", domain=MICROSOFT)
def unfold(x: Value, *, size: int, dim: int = -1, step: int = 1) -> Value:
    """Put the windows that slide along one axis on a new last one."""
    axis = normalize_axis(dim, x.rank)
    require(
        step > 0 and 0 < size <= x.shape[axis], f"cannot take windows of {size} from axis {dim} of {x.type}"
    )
    shape = ((x.shape[axis] - size) // step + 1, size)
    return move_axis(gather(x, positions(shape, 0) * step + positions(shape, 1), axis), axis + 1, -1)
