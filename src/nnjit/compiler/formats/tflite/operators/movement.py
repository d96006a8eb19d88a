"""Operators that rearrange elements, and those that make tensors from shapes."""

from __future__ import annotations

import numpy as np

from nnjit.compiler.formats.tflite.emitter import Call
from nnjit.compiler.formats.tflite.operators.arguments import pairs, settings, sizes
from nnjit.compiler.formats.tflite.registry import Domain, builtin, custom
from nnjit.compiler.graph import (
    Dim,
    Value,
    broadcast_shapes,
    constant,
    equal,
    normalize_axis,
    product,
    size_tensor,
)
from nnjit.compiler.ops import movement
from nnjit.compiler.ops.elementwise import cast
from nnjit.compiler.ops.lengths import range_length
from nnjit.compiler.ops.movement import (
    Iota,
    PadMode,
    broadcast,
    narrow,
    reshape,
    slice_axis,
    transpose,
    unsqueeze,
)
from nnjit.compiler.ops.padding import pad_or_crop
from nnjit.errors import require


@builtin("SHAPE", Domain.STORED)
def shape_of(x: Value, *, node: Call) -> Value:
    return size_tensor(x.shape, node.output.dtype)


@builtin("RANK", Domain.STORED)
def rank_of(x: Value) -> Value:
    return constant(x.rank, np.int32)


@builtin("BROADCAST_ARGS")
def broadcast_args(a: Value, b: Value) -> Value:
    return size_tensor(broadcast_shapes(tuple(sizes(a)), tuple(sizes(b))), a.dtype)


@builtin("FILL", Domain.STORED)
def fill(shape: Value, item: Value) -> Value:
    return broadcast(reshape(item, ()), sizes(shape))


@builtin("ZEROS_LIKE", Domain.STORED)
def zeros_like(x: Value) -> Value:
    return movement.full(x.shape, 0, x.dtype)


@builtin("RANGE")
def range_of(start: Value, limit: Value, delta: Value) -> Value:
    start, limit, delta = (reshape(x, ()) for x in (start, limit, delta))
    return cast(Iota.of(length=range_length(start, limit, delta, start.dtype)), start.dtype) * delta + start


@builtin("RESHAPE", Domain.STORED)
def reshape_to(
    x: Value, shape: Value | None = None, *, new_shape: tuple[int, ...] | None, node: Call
) -> Value:
    if shape is not None and shape.dtype.kind == "i" and (shape.rank == 1 or new_shape is None):
        return reshape(x, [-1 if size < 0 else size for size in sizes(shape)])
    if new_shape == (0,) and x.size == 1:  # How the first converter wrote a scalar's shape.
        return reshape(x, ())
    return reshape(x, node.output.shape if new_shape is None else new_shape)


@builtin("SQUEEZE", Domain.STORED)
def squeeze(x: Value, *, squeeze_dims: tuple[int, ...] | None) -> Value:
    return movement.squeeze(x, *(squeeze_dims or [i for i, size in enumerate(x.shape) if equal(size, 1)]))


@builtin("EXPAND_DIMS", Domain.STORED)
def expand_dims(x: Value, axis: Value) -> Value:
    return unsqueeze(x, *settings(axis, 1))


@builtin("TRANSPOSE", Domain.STORED)
def permute(x: Value, order: Value) -> Value:
    return transpose(x, settings(order, x.rank))


@builtin("REVERSE_V2", Domain.STORED)
def reverse(x: Value, axes: Value) -> Value:
    for axis in settings(axes):
        x = movement.flip(x, axis)
    return x


@builtin("BROADCAST_TO", Domain.STORED)
@custom("BroadcastTo", Domain.STORED)
def broadcast_to(x: Value, shape: Value) -> Value:
    return broadcast(x, sizes(shape))


@builtin("TILE", Domain.STORED)
def tile(x: Value, multiples: Value) -> Value:
    return movement.tile(x, sizes(multiples, x.rank))


@builtin("CONCATENATION", Domain.OUTPUT)
def concatenation(*parts: Value, axis: int) -> Value:
    return movement.concat([reshape(x, x.shape or (1,)) for x in parts], axis)


@builtin("PACK", Domain.OUTPUT)
def pack(*parts: Value, axis: int) -> Value:
    return movement.stack(parts, axis)


@builtin("UNPACK", Domain.STORED)
def unpack(x: Value, *, axis: int, node: Call) -> list[Value]:
    return [movement.squeeze(part, axis) for part in movement.split(x, axis, [1] * len(node.outputs))]


@builtin("SPLIT", Domain.STORED)
def split(axis: Value, x: Value, *, node: Call) -> list[Value]:
    along, count = normalize_axis(settings(axis, 1)[0], x.rank), len(node.outputs)
    require(count, "needs an output")
    return movement.split(x, along, [x.shape[along] // count] * count)


@builtin("SPLIT_V", Domain.STORED)
def split_v(x: Value, lengths: Value, axis: Value, *, node: Call) -> list[Value]:
    """One length may be -1, for all that is left."""
    along, given = normalize_axis(settings(axis, 1)[0], x.rank), sizes(lengths, len(node.outputs))
    rest = x.shape[along] - sum(length for length in given if length >= 0)
    return movement.split(x, along, [length if length >= 0 else rest for length in given])


@builtin("SLICE", Domain.STORED)
def slice_of(x: Value, begin: Value, size: Value) -> Value:
    for axis, (start, count) in enumerate(zip(sizes(begin, x.rank), sizes(size, x.rank), strict=True)):
        x = narrow(x, axis, start, x.shape[axis] - start if count < 0 else count)
    return x


@builtin("STRIDED_SLICE", Domain.STORED)
def strided_slice(
    x: Value, begin: Value, end: Value, strides: Value,
    *, begin_mask: int, end_mask: int, ellipsis_mask: int, new_axis_mask: int, shrink_axis_mask: int,
    offset: bool,
) -> Value:  # fmt: skip
    """Python's indexing: bit `i` of each mask speaks of item `i` of the index."""
    steps = sizes(strides)
    starts, stops = sizes(begin, len(steps)), sizes(end, len(steps))
    consuming = sum(not (new_axis_mask | ellipsis_mask) >> i & 1 for i in range(len(steps)))
    require(consuming <= x.rank, f"cannot index {consuming} axes of {x}")
    axis, skipped = 0, x.rank - consuming
    shape: list[Dim] = []
    for i, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        if ellipsis_mask >> i & 1:
            shape += x.shape[axis : axis + skipped]
            axis, skipped = axis + skipped, 0
            continue
        if new_axis_mask >> i & 1:
            shape.append(1)
            continue
        if shrink_axis_mask >> i & 1:
            index = 0 if begin_mask >> i & 1 else start
            x = narrow(x, axis, index + x.shape[axis] if index < 0 else index, 1)
        else:
            first = None if begin_mask >> i & 1 else start
            x = slice_axis(x, axis, first, None if end_mask >> i & 1 else stop + start * offset, step)
            shape.append(x.shape[axis])
        axis += 1
    return reshape(x, (*shape, *x.shape[axis:]))


@builtin("PAD", Domain.OUTPUT)
@builtin("PADV2", Domain.OUTPUT)
def pad(x: Value, amounts: Value, item: Value | None = None, *, node: Call) -> Value:
    return pad_or_crop(x, pairs(amounts, x.rank), fill=node.output.zero.real if item is None else item)


@builtin("MIRROR_PAD", Domain.STORED)
def mirror_pad(x: Value, amounts: Value, *, mirror: PadMode) -> Value:
    added = pairs(amounts, x.rank)
    fits = all(amount <= size for pair, size in zip(added, x.shape, strict=True) for amount in pair)
    require(fits, f"cannot mirror {x} by {added}")
    return pad_or_crop(x, added, mirror)


@builtin("SPACE_TO_DEPTH", Domain.STORED)
def space_to_depth(x: Value, *, block_size: int) -> Value:
    require(x.rank == 4 and block_size > 0, f"cannot cut {x} into blocks of {block_size}")
    batch, rows, columns, depth = x.shape[0], x.shape[1] // block_size, x.shape[2] // block_size, x.shape[3]
    blocks = reshape(x, (batch, rows, block_size, columns, block_size * depth))
    return reshape(transpose(blocks, (0, 1, 3, 2, 4)), (batch, rows, columns, block_size**2 * depth))


@builtin("DEPTH_TO_SPACE", Domain.STORED)
def depth_to_space(x: Value, *, block_size: int) -> Value:
    require(x.rank == 4 and block_size > 0, f"cannot spread {x} into blocks of {block_size}")
    batch, rows, columns, depth = *x.shape[:3], x.shape[3] // block_size**2
    blocks = reshape(x, (batch, rows, columns, block_size, block_size * depth))
    return reshape(
        transpose(blocks, (0, 1, 3, 2, 4)), (batch, rows * block_size, columns * block_size, depth)
    )


@builtin("SPACE_TO_BATCH_ND", Domain.OUTPUT)
def space_to_batch(x: Value, block_shape: Value, amounts: Value, *, node: Call) -> Value:
    blocks = _blocks(x, block_shape)
    rank, rest = len(blocks), x.shape[len(blocks) + 1 :]
    x = movement.pad(x, [(0, 0), *pairs(amounts, rank), *[(0, 0)] * len(rest)], fill=node.output.zero)
    space = [size // block for size, block in zip(x.shape[1:], blocks, strict=False)]
    cut = reshape(
        x, (x.shape[0], *(n for pair in zip(space, blocks, strict=True) for n in pair), product(rest))
    )
    moved = transpose(cut, (*range(2, 2 * rank + 1, 2), 0, *range(1, 2 * rank + 2, 2)))
    return reshape(moved, (product(blocks) * x.shape[0], *space, *rest))


@builtin("BATCH_TO_SPACE_ND", Domain.STORED)
def batch_to_space(x: Value, block_shape: Value, crops: Value) -> Value:
    blocks = _blocks(x, block_shape)
    rank, batch = len(blocks), x.shape[0] // product(blocks)
    space, rest = x.shape[1 : rank + 1], x.shape[rank + 1 :]
    cut = reshape(x, (*blocks, batch, *space, product(rest)))
    moved = transpose(cut, (rank, *(axis for i in range(rank) for axis in (rank + 1 + i, i)), -1))
    x = reshape(moved, (batch, *(size * block for size, block in zip(space, blocks, strict=True)), *rest))
    for axis, (before, after) in enumerate(pairs(crops, rank), 1):
        x = narrow(x, axis, before, x.shape[axis] - before - after)
    return x


def _blocks(x: Value, block_shape: Value) -> list[int]:
    blocks = settings(block_shape)
    require(len(blocks) < x.rank and min(blocks, default=0) > 0, f"blocks of {blocks} do not fit {x}")
    return blocks
