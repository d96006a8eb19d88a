"""Chooses the stages that compute a product, a convolution or a pool."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from nnjit.backends.cpu.chains.driver import Link
from nnjit.backends.cpu.chains.layers import Layer
from nnjit.backends.cpu.kernels import amx, integers, winograd
from nnjit.backends.cpu.kernels.arithmetic import Arithmetic
from nnjit.backends.cpu.kernels.dense import Dense
from nnjit.backends.cpu.kernels.excess import WithExcess, with_excess
from nnjit.backends.cpu.kernels.frame import Machine
from nnjit.backends.cpu.kernels.sliding import Sliding
from nnjit.backends.cpu.kernels.stage import POINTWISE, Stage
from nnjit.backends.cpu.kernels.thin import Thin
from nnjit.backends.cpu.kernels.toom_cook import transforms
from nnjit.backends.cpu.kernels.weights import Blockwise, Narrow, Packed, Strided, Weights
from nnjit.codegen.vector import F32, I32
from nnjit.graph import Array, Dim, DType, TensorType, Value, dims, product
from nnjit.ops.functions import extremes
from nnjit.ops.fused import Fused, core_of
from nnjit.ops.products import MatMul
from nnjit.ops.terms import Term, input_term
from nnjit.ops.windows import Conv, Pool
from nnjit.optimize.driver import Declined
from nnjit.optimize.weights import block_weights, integer_weights
from nnjit.plan.lowering import Lowering
from nnjit.plan.views import View

_EXACT_IN_FLOAT = 2**24
_FEW_ROWS = 12  # With so few, a product waits for its weights


class Linker:
    """Makes the links of one layer."""

    def __init__(self, machine: Machine, lowering: Lowering, layer: Layer) -> None:
        self.machine, self.lowering, self.layer = machine, lowering, layer
        node, self.core = layer.node, core_of(layer.node)
        arity = 1 if isinstance(self.core, Pool) else 2
        self.x, self.w, self.extras = node.inputs[0], node.inputs[arity - 1], node.inputs[arity:]
        self.is_narrow, self.is_dilated = self.x.dtype.itemsize == 1, layer.window.dilations[1] > 1
        dtype = I32 if self.is_narrow and arity == 2 else self.x.dtype
        self.term = node.op.epilogue if isinstance(node.op, Fused) else input_term(0, dtype)
        views = (lowering.in_memory(lowering.view(value)) for value in self.extras)
        self.operands = [layer.picture(view.broadcast(node.output.shape)) for view in views]
        self.term = self.term.substitute(
            {
                index: input_term(index, view.dtype).cast(value.dtype)
                for index, (view, value) in enumerate(zip(self.operands, self.extras, strict=True), 1)
            }
        )

    def links(self) -> list[Link]:
        layer, node = self.layer, self.layer.node
        taps = product(layer.window.kernel)
        if isinstance(self.core, Pool):
            first, stage = None, self._pool(self.core)
        else:
            taps *= 2 * self.w.shape[-2]
            first, stage = (None, self._depthwise()) if layer.is_depthwise else self._dense()
        label = f"int8 {node.op.name}" if node.inputs[0].dtype.itemsize == 1 else node.op.name
        last = Link(stage, layer.shape, self.term, tuple(self.operands), label, node.origins)
        last = replace(last, flops=node.output.size * taps)
        return [replace(first, origins=node.origins), last] if first else [last]

    def _pool(self, pool: Pool) -> Stage:
        function, fill = ("add", 0) if pool.function == "sum" else ("max", extremes(self.x.dtype)[0])
        return Sliding(self.machine, self.layer.window, self.x.dtype, self.layer.shape[-1], function, fill)

    def _depthwise(self) -> Stage:
        layer, dtype = self.layer, I32 if self.is_narrow else self.x.dtype
        if self.is_narrow and self.w.is_constant and self._largest_sum() < _EXACT_IN_FLOAT / 2:
            dtype = F32  # It has the quickest multiply-add, and is exact for sums this small.
            self._take_float_sums()
        weights = self._dense_view(self.w, dtype).reshape((*layer.window.kernel, layer.groups))
        return Sliding(self.machine, layer.window, dtype, layer.groups, "fma", layer.fill, weights)

    def _dense(self) -> tuple[Link | None, Stage]:
        layer, w = self.layer, self.w
        is_batched = isinstance(self.core, MatMul) and product(w.shape[:-2]) != 1
        spans_images = layer.window == POINTWISE and not is_batched
        rows = product(layer.shape[:-1] if spans_images else layer.shape[-3:-1])
        arithmetic = Arithmetic.plain(self.machine.target, I32 if self.is_narrow else self.x.dtype)
        if is_batched or not w.is_constant or w.size == 0:
            strided = Strided(arithmetic, self._strided_weights(arithmetic.right), layer.groups, rows)
            return None, Dense(self.machine, layer.window, strided, layer.fill)
        array = w.array.reshape(*layer.window.kernel, *w.array.shape[-2:])
        plain, arithmetic = arithmetic, self._quickest(arithmetic, array)
        if links := self._winograd(plain, arithmetic, array):
            return links
        stage = Dense(self.machine, layer.window, self._packed_weights(arithmetic, array, rows), layer.fill)
        if arithmetic.left.itemsize == 1 and arithmetic.left != self.x.dtype:
            self._flip_sign(stage, array)
        return None, stage

    def _quickest(self, plain: Arithmetic, array: Array) -> Arithmetic:
        target, options = self.machine.target, [plain]
        if self.is_narrow:
            options = [*integers.of_bytes(target, array), integers.of_int16(target)]
        elif self.machine.precision == "bfloat16" and array.dtype == F32 and array.shape[2] % 2 == 0:
            options = [Arithmetic.of_bfloat16(target) or plain]
        if self.layer.groups == 1:
            _, width, depth, _ = array.shape
            joins_columns = depth % options[0].group and not self.is_dilated
            options += amx.TileArithmetic.options(options[0], width * depth if joins_columns else depth)
            options += [] if self.is_narrow else Thin.options(plain, array, self.is_dilated)
        options = [with_excess(option, array) for option in options]
        return min(options, key=lambda option: option.cycles / option.group)

    def _winograd(
        self, arithmetic: Arithmetic, direct: Arithmetic, array: Array
    ) -> tuple[Link, Stage] | None:
        window, shape, fill, tiles = self.layer.window, self.layer.shape, self.layer.fill, [2, 4]
        if not winograd.suits(window) or not (self.is_narrow or array.dtype == F32):
            return None
        if self.is_narrow:
            arithmetic = integers.of_int16(arithmetic.target)
            largest = max(int(array.max()), -int(array.min())), self._largest_sum()
            tiles = [tile for tile in tiles if transforms(tile, True).is_exact(*largest)]
        groups = self.layer.groups
        if not (tile := winograd.choose_tile(arithmetic, direct, shape, array.shape[2], groups, tiles)):
            return None
        inward = winograd.TransformTiles(arithmetic, tile, window, shape, array.shape[2] * groups, fill)
        first = Link(inward, inward.shape, input_term(0, arithmetic.left), label="Winograd")
        return first, winograd.MultiplyTiles(arithmetic, tile, array, groups, shape)

    def _packed_weights(self, arithmetic: Arithmetic, array: Array, rows: Dim) -> Weights:
        may_narrow = arithmetic.right == F32 and not isinstance(arithmetic, Thin)
        if may_narrow and (narrow := self._narrow_weights(arithmetic, array, rows)):
            return narrow
        if may_narrow and self.machine.precision == "float16":
            arithmetic = Arithmetic.of_float16(arithmetic.target, array) or arithmetic
            self.term = self.term.substitute({0: input_term(0, arithmetic.sums).cast(F32)})
        packed = Packed if arithmetic.keeps_all(array) else WithExcess
        return packed(arithmetic, array, self.layer.groups, rows, dilated=self.is_dilated)

    def _narrow_weights(self, arithmetic: Arithmetic, array: Array, rows: Dim) -> Weights | None:
        """The weights as the model stores them, unless they are small and used too often for that to pay."""
        if self.layer.groups > 1 or array.nbytes < self.machine.caches.l1:
            return None
        may_decode_tokens = isinstance(self.core, MatMul) and not isinstance(rows, int)
        has_few_rows = may_decode_tokens or dims.example(rows) <= _FEW_ROWS
        if has_few_rows or array.nbytes > self.machine.caches.l2:
            if not isinstance(whole := integer_weights(self.w), Declined) and whole.steps.dtype == np.int8:
                scale = self._operand(whole.scale.astype(F32))
                self.term = self.term.substitute({0: input_term(0, F32) * scale})
                return Narrow(arithmetic, whole.steps.reshape(array.shape), rows)
            if self.layer.window.kernel == (1, 1) and (blocks := block_weights(self.w)):
                return Blockwise(arithmetic, *blocks, rows)
        if has_few_rows and arithmetic.target.converts_float16 and _is_float16(array):
            return Narrow(arithmetic, array.astype(np.float16), rows)
        return None

    def _strided_weights(self, dtype: DType) -> View:
        w = self.w
        if isinstance(self.core, Conv):
            matrix = (product(w.shape[:-1]), w.shape[-1])
            return replace(self._dense_view(w, dtype), shape=matrix, strides=(w.shape[-1], 1))
        view = self.lowering.view(w) if w.dtype == dtype else self._dense_view(w, dtype)
        return self.lowering.with_dense_rows(view).broadcast((*self.layer.shape[:-3], *w.shape[-2:]))

    def _flip_sign(self, stage: Stage, weights: Array) -> None:
        """The instruction wants the other signedness: shift the activations by 128, and correct the sums."""
        shift = 128 if stage.reads == np.uint8 else -128
        stage.fill, stage.flips_sign = stage.fill + shift, True
        correction = self._operand((-shift * weights.sum((0, 1, 2), np.int64)).astype(I32))
        self.term = self.term.substitute({0: input_term(0, I32) + correction})

    def _take_float_sums(self) -> None:
        """Where the epilogue would convert the sums back, with or without a small bias, it need not."""
        integers, floats = input_term(0, I32), input_term(0, F32)
        shortcuts = {integers: floats.cast(I32), floats.cast(I32).cast(F32): floats}
        for index, bias in enumerate(self.extras, 1):
            is_bias = bias.is_constant and bias.dtype == I32
            if is_bias and np.abs(bias.array, dtype="d").max() < _EXACT_IN_FLOAT / 2:
                biased = (floats.cast(I32) + input_term(index, I32)).cast(F32)
                shortcuts[biased] = floats + self._operand(bias.array.astype(F32))
        self.term = self.term.rewrite(lambda term: shortcuts.get(term, term))

    def _operand(self, content: Array) -> Term:
        view = View.of_array(content).broadcast(self.layer.node.output.shape)
        self.operands.append(self.layer.picture(view))
        return input_term(len(self.operands), content.dtype)

    def _largest_sum(self) -> int:
        return 255 * int(np.abs(self.w.array, dtype=I32).reshape(-1, self.w.array.shape[-1]).sum(0).max())

    def _dense_view(self, value: Value, dtype: DType) -> View:
        if value.is_constant and value.size != 0:
            return View.of_array(np.array(value.array, dtype, order="C"))
        result = View.temporary(TensorType(dtype, value.shape))
        if 0 not in value.shape:
            term = input_term(0, value.dtype).cast(dtype)
            self.lowering.emit_map(term, (), [self.lowering.view(value)], result)
        return result


def _is_float16(array: Array) -> bool:
    """One row is enough to rule out most weights."""
    with np.errstate(over="ignore"):
        return all(np.array_equal(part.astype(np.float16), part) for part in (array[0, 0, 0], array))
