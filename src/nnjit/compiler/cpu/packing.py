"""Chooses the form in which a dense kernel keeps constant weights [height, width, depth, columns]."""

from __future__ import annotations

import numpy as np

from nnjit.compiler.cpu.arithmetic import Arithmetic
from nnjit.compiler.cpu.kernel import Machine
from nnjit.compiler.cpu.layer import Layer
from nnjit.compiler.cpu.layer_epilogue import LayerEpilogue
from nnjit.compiler.cpu.outliers import WithOutliers
from nnjit.compiler.cpu.skinny import SkinnyMatMul
from nnjit.compiler.cpu.weights import Blockwise, Narrow, Packed
from nnjit.compiler.graph import Array, Dim, dims
from nnjit.compiler.llvm.vector import F32
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.terms import input_term
from nnjit.compiler.optimize.driver import Declined
from nnjit.compiler.optimize.weights import block_weights, integer_weights

_FEW_ROWS = 12  # With so few, a matmul waits for its weights.


def pack(
    machine: Machine, layer: Layer, arithmetic: Arithmetic, weights: Array, epilogue: LayerEpilogue
) -> Packed:
    """`epilogue` is corrected where the form changes the sums."""
    if arithmetic.right == F32 and not isinstance(arithmetic, SkinnyMatMul):
        if narrow := _narrow(machine, layer, arithmetic, weights, epilogue):
            return narrow
        if machine.precision == "float16":
            arithmetic = Arithmetic.of_float16(machine.target, weights) or arithmetic
            epilogue.correct_sums(input_term(0, arithmetic.sums).cast(F32))
    return panels(arithmetic, layer.in_runs(weights), layer.rows, layer.groups, is_dilated=layer.is_dilated)


def panels(
    arithmetic: Arithmetic, weights: Array, rows: Dim, groups: int = 1, *, is_dilated: bool = False
) -> Packed:
    form = Packed if arithmetic.keeps_all(weights) else WithOutliers
    return form(arithmetic, weights, groups, rows, dilated=is_dilated)


def _narrow(
    machine: Machine, layer: Layer, arithmetic: Arithmetic, weights: Array, epilogue: LayerEpilogue
) -> Narrow | None:
    """The weights as the model stores them, unless they are small and used too often for that to pay."""
    if layer.groups > 1 or weights.nbytes < machine.caches.l1:
        return None
    rows = layer.rows
    may_decode_tokens = isinstance(layer.core, MatMul) and not isinstance(rows, int)
    has_few_rows = may_decode_tokens or dims.example(rows) <= _FEW_ROWS
    if has_few_rows or weights.nbytes > machine.caches.l2:
        if not isinstance(whole := integer_weights(layer.w), Declined) and whole.steps.dtype == np.int8:
            epilogue.correct_sums(input_term(0, F32) * epilogue.add_operand(whole.scale.astype(F32)))
            return Narrow(arithmetic, layer.filters(whole.steps), rows)
        if layer.window.kernel == (1, 1) and layer.planes == 1 and (blocks := block_weights(layer.w)):
            return Blockwise(arithmetic, *blocks, rows)
    if has_few_rows and machine.target.converts_float16 and is_float16(weights):
        return Narrow(arithmetic, weights.astype(np.float16), rows)
    return None


def is_float16(weights: Array) -> bool:
    """Return whether float16 holds all weights exactly. One row is enough to rule out most."""
    with np.errstate(over="ignore"):
        return all(np.array_equal(part.astype(np.float16), part) for part in (weights[0, 0, 0], weights))
