"""Chooses the stages that compute a product, a convolution or a pool."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nnjit.backends.cpu.chain import Link
from nnjit.backends.cpu.kernels import winograd
from nnjit.backends.cpu.kernels.arithmetic import Arithmetic
from nnjit.backends.cpu.kernels.dense import Dense
from nnjit.backends.cpu.kernels.frame import Machine
from nnjit.backends.cpu.kernels.sliding import Sliding
from nnjit.backends.cpu.kernels.stage import POINTWISE, Stage
from nnjit.codegen.vector import F32, I32
from nnjit.graph import Array, DType, Node, Op, Shape, TensorType, Value, product
from nnjit.ops.functions import extremes
from nnjit.ops.fused import Fused
from nnjit.ops.products import MatMul
from nnjit.ops.terms import Term, input_term
from nnjit.ops.windows import Conv, Pool, Window
from nnjit.plan.lowering import Lowering
from nnjit.plan.views import View

_EXACT_IN_FLOAT = 2**24


def core_of(node: Node) -> Op:
    return node.op.core if isinstance(node.op, Fused) else node.op


@dataclass(frozen=True)
class Layer:
    """A node seen as work on pictures: [*batch, rows, columns, channels]."""

    node: Node
    window: Window
    unit_axis: int | None
    """The axis of size 1 that makes its tensors pictures."""
    groups: int = 1
    fill: int = 0

    @staticmethod
    def of(node: Node) -> Layer:
        core = core_of(node)
        if not isinstance(core, Conv | Pool):
            return Layer(node, POINTWISE, -2)
        layer = Layer(node, core.window, None, *((core.groups, core.fill) if isinstance(core, Conv) else ()))
        if len(core.window.kernel) == 2:
            return layer
        # A lone axis is a row for sliding windows, and a column for products, whose tiles span rows.
        axis = 0 if layer.is_depthwise or isinstance(core, Pool) else 1

        def widened(items: tuple[Any, ...], unit: Any) -> tuple[Any, ...]:
            return (*items[:axis], unit, *items[axis:])

        window = core.window
        steps = [widened(items, 1) for items in (window.kernel, window.strides, window.dilations)]
        return replace(
            layer,
            window=Window(steps[0], steps[1], steps[2], widened(window.pads, (0, 0))),
            unit_axis=axis - 3,
        )

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.node.inputs[0].shape[-1] == self.groups == self.node.output.shape[-1]

    @property
    def shape(self) -> Shape:
        return self._picture_shape(self.node.output.shape)

    @property
    def source_shape(self) -> Shape:
        return (*self.shape[:-3], *self._picture_shape(self.node.inputs[0].shape)[-3:])

    def picture(self, view: View) -> View:
        result = view.reshape(self._picture_shape(view.shape))
        assert result, "adding an axis of size 1 needs no copy"
        return result

    def _picture_shape(self, shape: Shape) -> Shape:
        if self.unit_axis is None:
            return shape
        return (*shape[: self.unit_axis + 1], 1, *shape[self.unit_axis + 1 :])


class Linker:
    """Makes the links of one layer."""

    def __init__(self, machine: Machine, lowering: Lowering, layer: Layer) -> None:
        self.machine, self.lowering, self.layer = machine, lowering, layer
        node, self.core = layer.node, core_of(layer.node)
        arity = 1 if isinstance(self.core, Pool) else 2
        self.x, self.w, self.extras = node.inputs[0], node.inputs[arity - 1], node.inputs[arity:]
        self.is_narrow = self.x.dtype.itemsize == 1
        dtype = I32 if self.is_narrow and arity == 2 else self.x.dtype
        self.term = node.op.epilogue if isinstance(node.op, Fused) else input_term(0, dtype)
        views = (lowering.in_memory(lowering.view(value)) for value in self.extras)
        self.operands = [layer.picture(view.broadcast(node.output.shape)) for view in views]

    def links(self) -> list[Link]:
        layer, node = self.layer, self.layer.node
        taps = product(layer.window.kernel)
        if isinstance(self.core, Pool):
            first, stage = self._pool(self.core)
        else:
            taps *= 2 * self.w.shape[-2]
            first, stage = (None, self._depthwise()) if layer.is_depthwise else self._dense()
        label = f"int8 {node.op.name}" if node.inputs[0].dtype.itemsize == 1 else node.op.name
        last = Link(stage, layer.shape, self.term, tuple(self.operands), label, node.origins)
        last = replace(last, flops=node.output.size * taps)
        return [replace(first, origins=node.origins), last] if first else [last]

    def _pool(self, pool: Pool) -> tuple[Link | None, Stage]:
        """A large window is one pass along the rows and one along the columns."""
        window, shape, dtype = self.layer.window, self.layer.shape, self.x.dtype
        function, fill = ("add", 0) if pool.function == "sum" else ("max", extremes(dtype)[0])

        def stage(axes: list[int]) -> Stage:
            kernel, strides, gaps = (
                [items[axis] if axis in axes else 1 for axis in range(2)]
                for items in (window.kernel, window.strides, window.dilations)
            )
            pads = [window.pads[axis] if axis in axes else (0, 0) for axis in range(2)]
            return Sliding(
                self.machine, Window.of(kernel, strides, gaps, pads), dtype, shape[-1], function, fill
            )

        height, width = window.kernel
        if height * width < 2 * (window.strides[0] * width + height):
            return None, stage([0, 1])
        return Link(stage([1]), (*self.layer.source_shape[:-2], *shape[-2:]), input_term(0, dtype)), stage(
            [0]
        )

    def _depthwise(self) -> Stage:
        layer, dtype = self.layer, I32 if self.is_narrow else self.x.dtype
        if self.is_narrow and self.w.is_constant and self._largest_sum() < _EXACT_IN_FLOAT / 2:
            dtype = F32  # It has the quickest multiply-add, and is exact for sums this small.
            self._take_float_sums()
        weights = self._dense_view(self.w, dtype).reshape((*layer.window.kernel, layer.groups))
        return Sliding(self.machine, layer.window, dtype, layer.groups, "fma", layer.fill, weights)

    def _dense(self) -> tuple[Link | None, Stage]:
        layer, w, target = self.layer, self.w, self.machine.target
        is_batched = isinstance(self.core, MatMul) and product(w.shape[:-2]) != 1
        pixels = product(
            layer.shape[:-1] if layer.window == POINTWISE and not is_batched else layer.shape[-3:-1]
        )
        arithmetic, fill = Arithmetic.plain(target, I32 if self.is_narrow else self.x.dtype), layer.fill
        if is_batched or not w.is_constant or w.size == 0:
            matrices = self._strided_weights(arithmetic.right)
            return None, Dense(self.machine, arithmetic, layer.window, matrices, layer.groups, pixels, fill)
        weights = w.array.reshape(*layer.window.kernel, *w.array.shape[-2:])
        if self.is_narrow:
            arithmetic = Arithmetic.of_integers(target, weights)
        is_exact = not self.is_narrow or 4 * self._largest_sum() < 2**31
        if (
            layer.groups == 1
            and is_exact
            and (tile := winograd.choose_tile(arithmetic, layer.window, layer.shape, weights))
        ):
            inward = winograd.TransformTiles(
                arithmetic, tile, layer.window, layer.shape, weights.shape[-2], fill
            )
            first = Link(inward, inward.shape, input_term(0, arithmetic.left), label="Winograd")
            return first, winograd.MultiplyTiles(arithmetic, tile, weights, layer.shape)
        stage = Dense(self.machine, arithmetic, layer.window, weights, layer.groups, pixels, fill)
        if arithmetic.left.itemsize == 1 and arithmetic.left != self.x.dtype:
            self._flip_sign(stage, weights)
        return None, stage

    def _strided_weights(self, dtype: DType) -> View:
        w = self.w
        if isinstance(self.core, Conv):
            return replace(
                self._dense_view(w, dtype),
                shape=(product(w.shape[:-1]), w.shape[-1]),
                strides=(w.shape[-1], 1),
            )
        view = (
            self.lowering.with_dense_rows(self.lowering.view(w))
            if w.dtype == dtype
            else self._dense_view(w, dtype)
        )
        return view.broadcast((*self.layer.shape[:-3], *w.shape[-2:]))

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
            if (
                bias.is_constant
                and bias.dtype == I32
                and np.abs(bias.array, dtype="d").max() < _EXACT_IN_FLOAT / 2
            ):
                biased = (floats.cast(I32) + input_term(index, I32)).cast(F32)
                shortcuts[biased] = floats + self._operand(bias.array.astype(F32))
        self.term = self.term.rewrite(lambda term: shortcuts.get(term, term))

    def _operand(self, content: Array) -> Term:
        self.operands.append(
            self.layer.picture(View.of_array(content).broadcast(self.layer.node.output.shape))
        )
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
