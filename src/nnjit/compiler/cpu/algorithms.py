"""Chooses how a layer multiplies by constant weights [height, width, depth, columns]."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nnjit.compiler.cpu import integers, rounding, winograd_scheme
from nnjit.compiler.cpu.amx import TileArithmetic
from nnjit.compiler.cpu.arithmetic import Arithmetic
from nnjit.compiler.cpu.choices import Choices
from nnjit.compiler.cpu.kernel import Machine
from nnjit.compiler.cpu.layer import Layer
from nnjit.compiler.cpu.outliers import with_outliers
from nnjit.compiler.cpu.skinny import SkinnyMatMul
from nnjit.compiler.cpu.weights import should_join_columns
from nnjit.compiler.cpu.winograd_scheme import Scheme
from nnjit.compiler.cpu.winograd_screen import suits_weights
from nnjit.compiler.graph import Array
from nnjit.compiler.llvm.vector import F32, I32

_WITH_TRANSFORMS = 1.5  # Winograd's whole cost, over that of its matmuls


class Direct(NamedTuple):
    arithmetic: Arithmetic


class Tiled(NamedTuple):
    """By Winograd's tiles."""

    arithmetic: Arithmetic
    scheme: Scheme


class Rounded(NamedTuple):
    """A float layer in 8 bits. The `codes` are [depth, columns], and each column has its step."""

    arithmetic: Arithmetic
    codes: Array
    steps: Array


def choose(machine: Machine, layer: Layer, weights: Array, choices: Choices) -> Direct | Tiled | Rounded:
    direct = _quickest_arithmetic(machine, layer, layer.in_runs(weights))
    exact = _winograd(machine, layer, weights, direct, choices.algorithm) or Direct(direct)
    way = _rounded(machine, layer, weights, exact) or exact
    return way._replace(arithmetic=replace(way.arithmetic, panel_rank=choices.panel))


def plain_arithmetic(machine: Machine, layer: Layer) -> Arithmetic:
    """It serves any weights, constant or not."""
    return Arithmetic.plain(machine.target, I32 if layer.has_bytes else layer.x.dtype)


def bfloat16_arithmetic(machine: Machine, layer: Layer) -> Arithmetic | None:
    """None unless it is asked for, and the layer's depth is a whole number of its words."""
    w = layer.w
    if machine.precision != "bfloat16" or w.dtype != F32 or not w.is_constant or w.shape[-2] % 2 != 0:
        return None
    return Arithmetic.of_bfloat16(machine.target)


def _quickest_arithmetic(machine: Machine, layer: Layer, weights: Array) -> Arithmetic:
    if layer.has_bytes:
        return _quickest_for_bytes(machine, weights, layer.groups, is_dilated=layer.is_dilated)
    plain = plain_arithmetic(machine, layer)
    options = [bfloat16_arithmetic(machine, layer) or plain]
    options += SkinnyMatMul.options(plain, weights, layer.is_dilated) if layer.groups == 1 else []
    return _quickest(options, weights, layer.groups, layer.is_dilated)


def _quickest_for_bytes(
    machine: Machine, weights: Array, groups: int = 1, *, is_dilated: bool = False
) -> Arithmetic:
    options = [*integers.of_bytes(machine.target, weights), integers.of_int16(machine.target)]
    return _quickest(options, weights, groups, is_dilated)


def _quickest(options: list[Arithmetic], weights: Array, groups: int, is_dilated: bool) -> Arithmetic:
    """Return the quickest of `options`, or the first of them on tile registers."""
    if groups == 1:
        _, width, depth, _ = weights.shape
        run = width * depth if should_join_columns(options[0], depth, is_dilated) else depth
        options = [*options, *TileArithmetic.options(options[0], run)]
    return min((with_outliers(option, weights) for option in options), key=lambda x: x.cycles / x.group)


def _winograd(machine: Machine, layer: Layer, weights: Array, direct: Arithmetic, rank: int) -> Tiled | None:
    """Return the way with this `rank` by estimate, unless that is a convolution in `direct`."""
    if not (layer.has_bytes or weights.dtype == F32):
        return None
    arithmetic = integers.of_int16(machine.target) if layer.has_bytes else plain_arithmetic(machine, layer)
    shape, depth, groups = layer.shape, weights.shape[2], layer.groups
    options = [*Scheme.options(layer.window, whole=layer.has_bytes)]
    schemes = winograd_scheme.ranked(machine, arithmetic, direct, shape, depth, groups, options)
    if layer.has_bytes and any(schemes[: rank + 1]):
        largest = max(int(weights.max()), -int(weights.min())), largest_sum(weights)
        schemes = [scheme for scheme in schemes if not scheme or scheme.is_exact(*largest)]
    if not (scheme := schemes[: rank + 1][-1]) or not (layer.has_bytes or suits_weights(weights)):
        return None
    return Tiled(arithmetic, scheme)


def _rounded(machine: Machine, layer: Layer, weights: Array, rival: Direct | Tiled) -> Rounded | None:
    """Return the way in 8 bits, if that is allowed and clearly beats the `rival` in float."""
    if machine.precision != "int8" or weights.dtype != F32 or layer.groups > 1 or layer.fill:
        return None
    if not np.isfinite(weights).all():
        return None
    taps: float = math.prod(layer.window.kernel)
    if isinstance(rival, Tiled):
        taps = _WITH_TRANSFORMS * rival.scheme.pieces * rival.scheme.positions / rival.scheme.results
    vectors = -(-weights.shape[3] // rival.arithmetic.lanes)
    cycles = taps * weights.shape[2] * vectors * rival.arithmetic.cycles
    codes, steps = rounding.round_weights(weights, machine.target)
    arithmetic = _quickest_for_bytes(machine, codes[None, None])
    is_quick = arithmetic.left.itemsize == 1 and rounding.pays(arithmetic, weights.shape, cycles)
    return Rounded(arithmetic, codes, steps) if is_quick else None


def largest_sum(weights: Array) -> int:
    """Of the products of a column with bytes."""
    return 255 * int(np.abs(weights, dtype=I32).reshape(-1, weights.shape[-1]).sum(0).max())
