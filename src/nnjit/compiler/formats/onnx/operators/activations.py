"""Activation functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Literal

from nnjit.compiler.formats.onnx.registry import onnx_op
from nnjit.compiler.graph import Value, is_float
from nnjit.compiler.ops import activations, elementwise
from nnjit.compiler.ops.elementwise import apply, cast, clip, where
from nnjit.errors import UnsupportedError


@onnx_op("Relu")
def relu(x: Value) -> Value:
    return elementwise.relu(x)


@onnx_op("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return activations.leaky_relu(x, alpha)


@onnx_op("PRelu")
def parametric_relu(x: Value, slope: Value) -> Value:
    return activations.leaky_relu(x, slope)


@onnx_op("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return where(x > alpha, x, 0)


@onnx_op("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return activations.elu(x, alpha)


@onnx_op("Selu")
def selu(x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return elu(x, alpha=alpha) * gamma


@onnx_op("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    return where(x < 0, (apply("exp", x / alpha) - 1) * alpha, x)


@onnx_op("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return activations.hard_sigmoid(x, alpha, beta)


@onnx_op("HardSwish")
def hard_swish(x: Value) -> Value:
    return activations.hard_swish(x)


@onnx_op("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    real = x if is_float(x.dtype) else cast(x, "float64")
    return cast(where(real < -lambd, real + bias, where(real > lambd, real - bias, 0)), x.dtype)


@onnx_op("Softsign")
def softsign(x: Value) -> Value:
    return x / (apply("abs", x) + 1)


@onnx_op("Mish")
def mish(x: Value) -> Value:
    return x * apply("tanh", apply("softplus", x))


@onnx_op("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return x * apply("sigmoid", x if alpha == 1 else x * alpha)


@onnx_op("Gelu")
def gelu(x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return activations.gelu(x, by_tanh=approximate == "tanh")


@onnx_op("Affine")
def affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return x * alpha + beta


@onnx_op("ScaledTanh")
def scaled_tanh(x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return apply("tanh", x * beta) * alpha


@onnx_op("ParametricSoftplus")
def parametric_softplus(x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return apply("softplus", x * beta) * alpha


def _clip(x: Value, *, alpha: float = -math.inf, beta: float = math.inf) -> Value:
    return clip(x, alpha, beta)


_NAMED: dict[str, tuple[Callable[..., Value], tuple[str, ...]]] = {
    **{name: (partial(apply, name), ()) for name in ("sigmoid", "tanh", "softplus")},
    "relu": (relu, ()),
    "softsign": (softsign, ()),
    "leakyrelu": (leaky_relu, ("alpha",)),
    "thresholdedrelu": (thresholded_relu, ("alpha",)),
    "elu": (elu, ("alpha",)),
    "celu": (celu, ("alpha",)),
    "selu": (selu, ("alpha", "gamma")),
    "hardswish": (hard_swish, ()),
    "parametricsoftplus": (parametric_softplus, ("alpha", "beta")),
    "hardsigmoid": (hard_sigmoid, ("alpha", "beta")),
    "affine": (affine, ("alpha", "beta")),
    "scaledtanh": (scaled_tanh, ("alpha", "beta")),
    "clip": (_clip, ("alpha", "beta")),
}


def named_activation(name: str, parameters: Mapping[str, list[float]]) -> Callable[[Value], Value]:
    """An activation that an attribute names. It consumes the first "alpha" and "beta" if it needs them."""
    if name.lower() not in _NAMED:
        raise UnsupportedError(f"the activation {name!r} is not implemented")
    function, needed = _NAMED[name.lower()]
    return partial(function, **{key: parameters[key].pop(0) for key in needed if parameters.get(key)})
