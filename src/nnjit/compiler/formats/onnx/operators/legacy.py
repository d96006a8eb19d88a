"""Operators that early exporters wrote and ONNX dropped, and the meanings that others had in early opsets."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from nnjit.compiler.formats.model import Item
from nnjit.compiler.formats.onnx.operators import activations, elementwise, movement
from nnjit.compiler.formats.onnx.operators.arguments import along, number, scalar
from nnjit.compiler.formats.onnx.registry import Floats, Ints, onnx_op
from nnjit.compiler.formats.onnx.upgrades import FIRST_MODERN_OPSET
from nnjit.compiler.graph import Value, constant, equal, normalize_axis
from nnjit.compiler.ops.elementwise import apply
from nnjit.compiler.ops.lengths import read_length
from nnjit.compiler.ops.movement import full, narrow, reshape, tile
from nnjit.errors import require

_BROADCASTING: dict[str, Callable[[Value, Value], Value]] = {
    "Add": lambda a, b: a + b,
    "Sub": elementwise.subtract,
    "Mul": lambda a, b: a * b,
    "Div": lambda a, b: a / b,
    "Pow": elementwise.power,
    "And": lambda a, b: a & b,
    "Or": lambda a, b: a | b,
    "Xor": lambda a, b: apply("xor", a, b),
    "Equal": lambda a, b: apply("eq", a, b),
    "Less": lambda a, b: a < b,
    "Greater": elementwise.greater,
}


def _register_broadcasting(name: str) -> None:
    @onnx_op(name, before=FIRST_MODERN_OPSET)
    def binary(a: Value, b: Value, *, axis: int | None = None, broadcast: int = 0) -> Value:
        return _BROADCASTING[name](a, _lined_up(b, a, axis) if broadcast and axis is not None else b)


for _name in _BROADCASTING:
    _register_broadcasting(_name)


def _lined_up(b: Value, a: Value, axis: int) -> Value:
    """Return `b` shaped so that its first axis broadcasts against `axis` of `a`."""
    if b.size == 1 and b.rank <= a.rank:
        return b
    trailing = a.rank - normalize_axis(axis, a.rank) - b.rank
    require(trailing >= 0, f"cannot line {b.type} up with {a.type} from axis {axis}")
    return reshape(b, (*b.shape, *[1] * trailing))


@onnx_op("PRelu", before=FIRST_MODERN_OPSET)
def parametric_relu_by_channel(x: Value, slope: Value) -> Value:
    """A vector of slopes has one for each channel."""
    is_by_channel = slope.rank == 1 and x.rank > 2 and equal(slope.size, x.shape[1])
    return activations.parametric_relu(x, along(slope, 1, x.rank) if is_by_channel else slope)


@onnx_op("Tile", before=6)
def tile_one_axis(x: Value, count: Value, axis: Value) -> Value:
    """Both the count and the axis have the type of `x`."""
    chosen = normalize_axis(int(number(axis)), x.rank)
    return tile(x, [read_length(scalar(count)) if i == chosen else 1 for i in range(x.rank)])


@onnx_op("Dropout", before=10)
def dropout_with_float_mask(x: Value, *, ratio: float = 0.5) -> tuple[Value, Value]:
    """Until opset 12, ONNX does not say what the mask holds in inference. ONNX Runtime gives zeros."""
    return x, full(x.shape, 0, x.dtype)


@onnx_op("Dropout", since=10, before=12)
def dropout_without_training(x: Value, *, ratio: float = 0.5) -> tuple[Value, Value]:
    return x, full(x.shape, False, np.bool_)


@onnx_op("ImageScaler")
def scale_image(x: Value, *, bias: Floats = (), scale: float = 1.0) -> Value:
    fits = x.rank > 1 and (not bias or equal(len(bias), x.shape[1]))
    require(fits, f"needs a bias for each channel of {x.type}, got {len(bias)}")
    return x * scale + along(constant(bias, x.dtype), 1, x.rank) if bias else x * scale


@onnx_op("Crop")
def crop(x: Value, *, border: Ints, scale: Ints = ()) -> Value:
    """`border` is (left, top, right, bottom). With `scale`, that is the result's height and width."""
    require(x.rank == len(border) == 4 and len(scale) in (0, 2), "needs an image and four borders")
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return narrow(narrow(x, 2, top, height), 3, left, width)


@onnx_op("DynamicSlice")
def dynamic_slice(x: Value, starts: Value, ends: Value, axes: Value | None = None) -> Value:
    return movement.slice_axes(x, starts, ends, axes)


@onnx_op("Scale")
def multiply(x: Value, *, scale: float = 1.0) -> Value:
    return x * scale


@onnx_op("MemcpyFromHost", "MemcpyToHost", typed_by=None)
def copy_between_devices(x: Item) -> Item:
    """ONNX Runtime leaves these in a model that it optimised for a GPU."""
    return x
