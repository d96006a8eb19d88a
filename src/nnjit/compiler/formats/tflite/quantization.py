"""Between a tensor's stored integers and the real numbers that they stand for."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nnjit.compiler.formats.tflite.tensors import Tensor
from nnjit.compiler.graph import (
    Dim,
    DType,
    Value,
    ceil_div,
    constant,
    equal,
    integer_range,
    is_float,
    is_integer,
    normalize_axis,
    product,
)
from nnjit.compiler.ops.elementwise import cast
from nnjit.compiler.ops.movement import broadcast, pad, reshape
from nnjit.compiler.ops.quantization import Dequantize, Quantize
from nnjit.errors import require
from nnjit.types import Quantization


def parameters(quantization: Quantization, dtype: DType, rank: int) -> tuple[Value, Value]:
    """The scale and the zero point, shaped to broadcast."""
    scale, zero_point = np.asarray(quantization.scale, np.float32), np.asarray(quantization.zero_point)
    low, high = integer_range(dtype)
    require(low <= zero_point.min() <= zero_point.max() <= high, f"a zero point is outside {dtype.name}")
    if quantization.axis is not None:
        axis = normalize_axis(quantization.axis, rank)
        scale = scale.reshape([-1 if i == axis else 1 for i in range(rank)])
        is_uniform = zero_point.min() == zero_point.max()
        zero_point = np.asarray(zero_point.flat[0]) if is_uniform else zero_point.reshape(scale.shape)
    return constant(scale), constant(zero_point.astype(dtype))


def dequantize(x: Value, quantization: Quantization | None) -> Value:
    if quantization is None or not is_integer(x.dtype):
        return x
    return Dequantize.of(x, *parameters(quantization, x.dtype, x.rank))


def dequantize_blocks(x: Value, block: Sequence[int], scales: Value, zero_points: Value | None) -> Value:
    """Return the real numbers, given a scale and a zero point for each block of the shape `block`.

    Each blocked axis is split in two around one `Dequantize`, the form in which weights stay narrow.
    """
    fits = len(block) == x.rank and min(block, default=1) > 0 and is_integer(x.dtype)
    require(fits, f"blocks of {list(block)} do not fit {x}")
    block = [min(n, max(int(size), 1)) if n > 1 else n for n, size in zip(block, x.shape, strict=True)]
    shape, counts = x.shape, [ceil_div(size, n) for size, n in zip(x.shape, block, strict=True)]
    x = pad(x, [(0, count * n - size) for count, n, size in zip(counts, block, shape, strict=True)])
    inner = [[n] if n > 1 else [] for n in block]
    codes = reshape(x, [n for count, part in zip(counts, inner, strict=True) for n in (count, *part)])
    spread = [n for count, part in zip(counts, inner, strict=True) for n in (count, *[1] * len(part))]
    scales = cast(reshape(per_block(scales, counts), spread), np.float32)
    zero_points = zero_points and reshape(per_block(zero_points, counts), spread)
    if zero_points is None:
        real = Dequantize.of(codes, scales, constant(0, x.dtype))
    elif zero_points.is_constant and np.array_equal(zero_points.array.astype(x.dtype), zero_points.array):
        real = Dequantize.of(codes, scales, cast(zero_points, x.dtype))
    else:
        real = (cast(codes, np.float32) - cast(zero_points, np.float32)) * scales
    real = reshape(real, x.shape)
    return pad(real, [(0, size - padded) for size, padded in zip(shape, x.shape, strict=True)])


def per_block(numbers: Value, counts: Sequence[Dim]) -> Value:
    """Return scales or zero points in the shape `counts`. They may be flat, or shared along an axis."""
    return reshape(numbers, counts) if equal(numbers.size, product(counts)) else broadcast(numbers, counts)


def stored_as(tensor: Tensor, x: Value) -> Value:
    """An operator's result in the type of the tensor that receives it."""
    if is_float(x.dtype) and is_float(tensor.dtype):
        return cast(x, tensor.dtype)
    if is_float(x.dtype) and tensor.quantization and is_integer(tensor.dtype):
        require(np.all(tensor.quantization.scale), f"tensor {tensor.name!r} has a scale of 0")
        return Quantize.of(cast(x, np.float32), *parameters(tensor.quantization, tensor.dtype, x.rank))
    require(x.dtype == tensor.dtype, f"gives {x.dtype.name}, but {tensor.name!r} is {tensor.type_name}")
    return x


def requantize(x: Value, source: Tensor, target: Tensor) -> Value:
    """The content of `source` as `target` would store it."""
    if (source.dtype, source.quantization) == (target.dtype, target.quantization):
        return x
    return stored_as(target, dequantize(x, source.quantization))
