"""Reductions and normalisations."""

from __future__ import annotations

import numpy as np

from nnjit.compiler.formats.tflite.emitter import Call
from nnjit.compiler.formats.tflite.operators.arguments import settings
from nnjit.compiler.formats.tflite.registry import Domain, builtin, custom
from nnjit.compiler.graph import Value, dims, equal
from nnjit.compiler.ops.cumulative import accumulate
from nnjit.compiler.ops.elementwise import apply
from nnjit.compiler.ops.movement import concat, reshape, split
from nnjit.compiler.ops.reduction import normalize, reduce, softmax
from nnjit.errors import UnsupportedError, require


def _define_reduction(name: str, function: str, domain: Domain = Domain.REAL) -> None:
    @builtin(name, domain)
    def reduction(x: Value, axes: Value, *, keep_dims: bool) -> Value:
        return reduce(function, x, settings(axes) if x.rank else [], keep=keep_dims)


_define_reduction("MEAN", "mean")
_define_reduction("SUM", "sum")
_define_reduction("REDUCE_PROD", "product")
_define_reduction("REDUCE_MAX", "maximum", Domain.OUTPUT)
_define_reduction("REDUCE_MIN", "minimum", Domain.OUTPUT)
_define_reduction("REDUCE_ANY", "maximum")


@builtin("REDUCE_ALL")
@custom("All")
def reduce_all(x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    require(x.dtype == np.bool_, f"needs booleans, got {x}")
    return reduce("minimum", x, settings(axes) if x.rank else [], keep=keep_dims)


@builtin("CUMSUM")
def cumsum(x: Value, axis: Value, *, exclusive: bool, reverse: bool) -> Value:
    return accumulate("add", x, *settings(axis, 1), exclusive=exclusive, reverse=reverse)


@builtin("SOFTMAX")
def scaled_softmax(x: Value, *, beta: float) -> Value:
    return softmax(x if beta == 1 else x * beta, -1)


@builtin("LOG_SOFTMAX")
def log_softmax(x: Value) -> Value:
    return softmax(x, -1, log=True)


@builtin("L2_NORMALIZATION")
def l2_normalization(x: Value) -> Value:
    return x / apply("max", apply("sqrt", reduce("sum", x * x, [-1])), 1e-6)


@builtin("INSTANCE_NORM")
def instance_norm(x: Value, gamma: Value, beta: Value, *, epsilon: float) -> Value:
    """A tensor of rank 3 is [batch, channels, length]."""
    require(x.rank in (3, 4), f"needs an input of rank 3 or 4, got {x}")
    axes, per_channel = ((1, 2), [-1]) if x.rank == 4 else ((2,), [-1, 1])
    return normalize(x, axes, epsilon or 1e-5) * reshape(gamma, per_channel) + reshape(beta, per_channel)


@builtin("RMS_NORM")
def rms_norm(x: Value, gamma: Value, beta: Value | None = None, *, epsilon: float) -> Value:
    y = normalize(x, [-1], epsilon, centered=False) * gamma
    return y if beta is None else y + beta


@builtin("ROPE", mode=(0,))
def rope(x: Value, sin: Value, cos: Value, *, mode: int) -> Value:
    require(x.rank, f"cannot rotate {x}")
    first, second = split(x, -1, [x.shape[-1] // 2] * 2)
    return x * cos + concat([-second, first], -1) * sin


@custom("FusedBatchNormV3")
def fused_batch_norm(
    x: Value, scale: Value, offset: Value, mean: Value | None = None, variance: Value | None = None,
    *, epsilon: float = 1e-4, data_format: str = "NHWC", is_training: bool = False, node: Call,
) -> list[Value]:  # fmt: skip
    """In training it uses the batch's own statistics. The later outputs are the mean and the variance."""
    if data_format not in ("NHWC", "NCHW"):
        raise UnsupportedError(f"the data format {data_format!r} is not implemented")
    require(x.rank == 4, f"needs an input of rank 4, got {x}")
    axes, per_channel = ((0, 1, 2), [-1]) if data_format == "NHWC" else ((0, 2, 3), [-1, 1, 1])
    if is_training:
        mean = reduce("mean", x, axes)
        variance = reduce("mean", (x - mean) * (x - mean), axes)
    if mean is None or variance is None or equal(mean.size, 0):
        raise UnsupportedError("inference needs a mean and a variance")
    factor = reshape(scale, per_channel) / apply("sqrt", reshape(variance, per_channel) + epsilon)
    y = (x - reshape(mean, per_channel)) * factor + reshape(offset, per_channel)
    mean, variance = reshape(mean, [-1]), reshape(variance, [-1])
    count = dims.product(x.shape[axis] for axis in axes)
    unbiased = variance * count / dims.maximum(count - 1, 1) if is_training else variance
    return [y, mean, unbiased, mean, variance, mean][: len(node.outputs)]
