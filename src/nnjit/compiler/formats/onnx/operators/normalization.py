"""Normalisations. Channels are on axis 1, as the file has them."""

from __future__ import annotations

from typing import Literal

from nnjit.compiler.formats.onnx.operators.arguments import along, plus
from nnjit.compiler.formats.onnx.registry import Ints, onnx_op
from nnjit.compiler.graph import Value, equal, normalize_axis, product
from nnjit.compiler.ops.elementwise import apply, cast, where, widened
from nnjit.compiler.ops.movement import reshape
from nnjit.compiler.ops.reduction import normalize, reduce
from nnjit.compiler.ops.windows import Pool, Window
from nnjit.errors import require


@onnx_op("BatchNormalization")
def batch_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    outputs: int,
) -> tuple[Value, ...]:
    """Before opset 14, a node is in training if it names more than one output."""
    statistics = []
    if training_mode or outputs > 1:
        axes = [0, *range(2, x.rank)] if spatial else [0]
        centre = reduce("mean", x, axes)
        seen = [reshape(y, mean.shape) for y in (centre, reduce("mean", (x - centre) * (x - centre), axes))]
        running = [
            old * momentum + cast(new, old.dtype) * (1 - momentum)
            for old, new in zip((mean, variance), seen, strict=True)
        ]
        mean, variance = seen
        statistics = [*running, mean, 1 / apply("sqrt", variance + epsilon)]
    factor = cast(scale, x.dtype) / apply("sqrt", cast(variance, x.dtype) + epsilon)
    shift = cast(bias, x.dtype) - cast(mean, x.dtype) * factor
    if spatial and x.rank > 1:
        factor, shift = along(factor, 1, x.rank), along(shift, 1, x.rank)
    return x * factor + shift, *statistics


@onnx_op("InstanceNormalization")
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return normalize(x, range(2, x.rank), epsilon) * along(scale, 1, x.rank) + along(bias, 1, x.rank)


@onnx_op("GroupNormalization")
def group_normalization(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    """Before opset 21, there is a scale and a bias for each group, not for each channel."""
    require(x.rank >= 2 and num_groups > 0, f"cannot split {x.type} into {num_groups} groups")
    grouped = reshape(x, (x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
    y = normalize(grouped, range(2, grouped.rank), epsilon)
    y = reshape(y, x.shape) if equal(scale.size, x.shape[1]) else y
    return reshape(y * along(scale, 1, y.rank) + along(bias, 1, y.rank), x.shape)


@onnx_op("LayerNormalization", statistics=(1, 2))
def layer_normalization(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int = 1,
) -> tuple[Value, ...]:
    axes = range(normalize_axis(axis, x.rank), x.rank)
    y = plus(normalize(x, axes, epsilon) * cast(scale, x.dtype), bias)
    if outputs == 1:
        return (y,)
    mean = reduce("mean", x, axes)
    return y, cast(mean, "float32"), _inverse_spread(x - mean, axes, epsilon)


@onnx_op("RMSNormalization", "SimplifiedLayerNormalization", typed_by=1, statistics=(1, 2))
def rms_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1, outputs: int = 1
) -> tuple[Value, ...]:
    wide, axes = widened(x), range(normalize_axis(axis, x.rank), x.rank)
    y = cast(normalize(wide, axes, epsilon, centered=False) * cast(scale, wide.dtype), scale.dtype)
    return (y,) if outputs == 1 else (y, _inverse_spread(wide, axes, epsilon))


@onnx_op("MeanVarianceNormalization")
def mean_variance_normalization(
    x: Value,
    *,
    axes: Ints | None = None,
    epsilon: float = 1e-9,
    across_channels: int = 0,
    normalize_variance: int = 1,
) -> Value:
    """Before opset 9, `across_channels` chooses the axes."""
    default = [axis for axis in range(x.rank) if axis != 1 or across_channels]
    chosen = default if axes is None else axes or range(x.rank)
    centred = x - reduce("mean", x, chosen)
    if not normalize_variance:
        return centred
    return centred / (apply("sqrt", reduce("mean", centred * centred, chosen)) + epsilon)


@onnx_op("LpNormalization")
def lp_normalization(x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    norm = reduce("sum", apply("abs", x), [axis]) if p == 1 else apply("sqrt", reduce("sum", x * x, [axis]))
    return x / where(apply("eq", norm, 0), 1, norm)


@onnx_op("LRN")
def local_response_normalization(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    require(x.rank > 1, f"{x.type} has no channels")
    if x.shape[1] < 1:
        return x
    squares = reshape(x * x, (*x.shape[:2], product(x.shape[2:])))
    totals = Pool.of(squares, window=Window.of([size], pads=[((size - 1) // 2, size // 2)]), function="sum")
    return x * apply("pow", reshape(totals, x.shape) * (alpha / size) + bias, -beta)


def _inverse_spread(x: Value, axes: range, epsilon: float) -> Value:
    return cast(1 / apply("sqrt", reduce("mean", x * x, axes) + epsilon), "float32")
