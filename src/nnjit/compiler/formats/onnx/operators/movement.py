"""Shapes, and operators that rearrange elements."""

from __future__ import annotations

from typing import Literal

from nnjit.compiler.formats.model import Item
from nnjit.compiler.formats.onnx.operators.arguments import integers, scalar, sizes
from nnjit.compiler.formats.onnx.registry import Ints, onnx_op
from nnjit.compiler.graph import (
    Dim,
    Value,
    broadcast_shapes,
    ceil_div,
    dims,
    equal,
    is_float,
    normalize_axis,
    product,
    read_sizes,
    size_tensor,
)
from nnjit.compiler.ops import movement
from nnjit.compiler.ops.elementwise import cast
from nnjit.compiler.ops.movement import broadcast, reshape, transpose
from nnjit.compiler.ops.padding import pad_or_crop
from nnjit.errors import require

_ENDLESS = 2**40


@onnx_op("Identity", typed_by=None)
def identity(x: Item) -> Item:
    return x


@onnx_op("Shape", typed_by=None)
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return size_tensor(x.shape[start:end])


@onnx_op("Size", typed_by=None)
def size_of(x: Value) -> Value:
    return size_tensor(x.size)


@onnx_op("Reshape")
def reshape_to(x: Value, target: Value | None = None, *, shape: Ints = (), allowzero: int = 0) -> Value:
    def meaning(axis: int, size: Dim) -> Dim:
        # Where nothing else can be 0, copying an axis for a 0 gives a 0 too, or no valid shape at all.
        is_only_zero = dims.is_data(size) and all(n is size or dims.is_sure(n - 1) for n in wanted)
        if allowzero or is_only_zero or x.shape[axis : axis + 1] == (size,):
            if size >= 0:
                return size
        elif size > 0:
            return size
        require(size >= -1 and (size or axis < x.rank), f"cannot reshape {x.type} to {list(wanted)}")
        return -1 if size else x.shape[axis]

    wanted = sizes(target, shape)
    return reshape(x, [meaning(axis, size) for axis, size in enumerate(wanted)])


@onnx_op("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    require(-x.rank <= axis <= x.rank, f"axis {axis} is out of range for {x.type}")
    return reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@onnx_op("Squeeze")
def squeeze(x: Value, given: Value | None = None, *, axes: Ints = ()) -> Value:
    chosen = integers(given, axes) or [axis for axis, size in enumerate(x.shape) if equal(size, 1)]
    return movement.squeeze(x, *chosen)


@onnx_op("Unsqueeze")
def unsqueeze(x: Value, given: Value | None = None, *, axes: Ints = ()) -> Value:
    return movement.unsqueeze(x, *integers(given, axes))


@onnx_op("Transpose")
def permute(x: Value, *, perm: Ints = ()) -> Value:
    return transpose(x, perm or reversed(range(x.rank)))


@onnx_op("Expand")
def expand(x: Value, shape: Value) -> Value:
    return broadcast(x, broadcast_shapes(x.shape, sizes(shape)))


@onnx_op("Tile")
def tile(x: Value, repeats: Value) -> Value:
    return movement.tile(x, sizes(repeats))


@onnx_op("Concat")
def concat(*parts: Value, axis: int) -> Value:
    return movement.concat(parts, axis)


@onnx_op("Split")
def split(
    x: Value,
    given: Value | None = None,
    *,
    axis: int = 0,
    split: Ints = (),
    num_outputs: int = 0,
    outputs: int,
) -> tuple[Value, ...]:
    given = cast(given, "int64") if given and is_float(given.dtype) else given  # In opset 1, it has x's type.
    lengths = read_sizes(given) if given and given.size else split
    if not lengths:
        total, count = x.shape[normalize_axis(axis, x.rank)], num_outputs or outputs
        require(0 < outputs <= count <= outputs + total, f"cannot split {x.type} into {count} outputs")
        each = ceil_div(total, count)
        lengths = tuple(max(min(each, total - i * each), 0) for i in range(count))
    return tuple(movement.split(x, axis, lengths))


@onnx_op("Slice")
def slice_axes(
    x: Value,
    given_starts: Value | None = None,
    given_ends: Value | None = None,
    given_axes: Value | None = None,
    given_steps: Value | None = None,
    *,
    starts: Ints = (),
    ends: Ints = (),
    axes: Ints = (),
) -> Value:
    firsts, lasts = sizes(given_starts, starts, saturate=True), sizes(given_ends, ends, saturate=True)
    chosen = integers(given_axes, axes) or range(len(firsts))
    steps = sizes(given_steps, saturate=True) or [1] * len(firsts)
    require(len(firsts) == len(lasts) == len(chosen) == len(steps), "its lists differ in length")
    for axis, start, stop, step in zip(chosen, firsts, lasts, steps, strict=True):
        # Going backwards, ONNX clamps a start before the axis to its first element; Python gives nothing.
        start = dims.greater_of(start, -x.shape[normalize_axis(axis, x.rank)]) if step < 0 else start
        is_endless = isinstance(stop, int) and (stop >= _ENDLESS if step > 0 else stop <= -_ENDLESS)
        x = movement.slice_axis(x, axis, start, None if is_endless else stop, step)
    return x


@onnx_op("Pad")
def pad(
    x: Value,
    given: Value | None = None,
    fill: Value | None = None,
    axes: Value | None = None,
    *,
    mode: movement.PadMode = "constant",
    pads: Ints = (),
    value: float = 0.0,
) -> Value:
    amounts, chosen = sizes(given, pads), integers(axes, range(x.rank))
    require(len(amounts) == 2 * len(chosen), f"cannot pad {x.type} by {list(amounts)}")
    pairs = {
        normalize_axis(axis, x.rank): (amounts[i], amounts[len(chosen) + i]) for i, axis in enumerate(chosen)
    }
    filling = scalar(fill) if fill and fill.size else value
    padding = [pairs.get(axis, (0, 0)) for axis in range(x.rank)]
    return pad_or_crop(x, padding, mode, filling)


@onnx_op("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    require(x.rank == 4 and blocksize > 0, f"cannot move blocks of {blocksize} in {x.type}")
    batch, depth, height, width = x.shape
    channels, block = depth // blocksize**2, (blocksize, blocksize)
    if mode == "DCR":
        blocks = transpose(reshape(x, (batch, *block, channels, height, width)), (0, 3, 4, 1, 5, 2))
    else:
        blocks = transpose(reshape(x, (batch, channels, *block, height, width)), (0, 1, 4, 2, 5, 3))
    return reshape(blocks, (batch, channels, height * blocksize, width * blocksize))


@onnx_op("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    require(x.rank == 4 and blocksize > 0, f"cannot move blocks of {blocksize} in {x.type}")
    batch, channels, height, width = *x.shape[:2], x.shape[2] // blocksize, x.shape[3] // blocksize
    blocks = reshape(x, (batch, channels, height, blocksize, width, blocksize))
    moved = transpose(blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return reshape(moved, (batch, channels * blocksize**2, height, width))
