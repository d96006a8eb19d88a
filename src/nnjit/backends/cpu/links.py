"""Chooses the stages that compute a product, a convolution or a pool."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from nnjit.backends.cpu.chain import Link
from nnjit.backends.cpu.kernels import winograd
from nnjit.backends.cpu.kernels.arithmetic import Arithmetic
from nnjit.backends.cpu.kernels.dense import Dense
from nnjit.backends.cpu.kernels.frame import Machine
from nnjit.backends.cpu.kernels.sliding import Sliding
from nnjit.backends.cpu.kernels.stage import POINTWISE, Copy, Stage
from nnjit.codegen.vector import F32, I32
from nnjit.graph import Array, Dim, Node, Op, Shape, TensorType, Value, product
from nnjit.ops.functions import extremes
from nnjit.ops.fused import Fused
from nnjit.ops.products import MatMul
from nnjit.ops.terms import Term, input_term
from nnjit.ops.windows import Conv, Pool, Window
from nnjit.plan.lowering import Lowering
from nnjit.plan.views import View

_EXACT_IN_FLOAT = 2**24


class Layer:
    """A node seen as work on pictures: [*batch, rows, columns, channels]."""

    def __init__(self, machine: Machine, lowering: Lowering, node: Node) -> None:
        self.machine, self.lowering, self.node = machine, lowering, node
        self.core: Op = node.op.core if isinstance(node.op, Fused) else node.op
        self.arity = 1 if isinstance(self.core, Pool) else 2
        self.x = node.inputs[0]
        self.window = POINTWISE if isinstance(self.core, MatMul) else self.core.window  # type: ignore[attr-defined]
        self.is_depthwise = (
            isinstance(self.core, Conv) and self.core.groups > 1 and node.inputs[1].shape[-2] == 1
        )
        # A lone axis is a column for products, which tile along rows, and a row for sliding windows.
        slides = self.is_depthwise or isinstance(self.core, Pool)
        self.unit_axis = (
            -2 if isinstance(self.core, MatMul) else None if self.x.rank == 4 else -3 if slides else -2
        )
        if len(self.window.kernel) == 1:
            fields = (self.window.kernel, self.window.strides, self.window.dilations, self.window.pads)
            padded = [
                (*f, unit) if self.unit_axis == -2 else (unit, *f)
                for f, unit in zip(fields, (1, 1, 1, (0, 0)), strict=True)
            ]
            self.window = Window(*padded)  # type: ignore[arg-type]
        self.shape = self._picture_shape(node.output.shape)

    @property
    def source_shape(self) -> Shape:
        return (*self.shape[:-3], *self._picture_shape(self.x.shape)[-3:])

    def picture(self, view: View) -> View:
        result = view.reshape(self._picture_shape(view.shape))
        assert result, "adding an axis of size 1 needs no copy"
        return result

    def links(self) -> list[Link]:
        node = self.node
        inner = self.core.infer(*(value.type for value in node.inputs[: self.arity]))
        assert isinstance(inner, TensorType)
        term = node.op.epilogue if isinstance(node.op, Fused) else input_term(0, inner.dtype)
        extras = (self.lowering.in_memory(self.lowering.view(value)) for value in node.inputs[self.arity :])
        operands = tuple(self.picture(view.broadcast(inner.shape)) for view in extras)
        taps: Dim = product(self.window.kernel) * (1 if self.arity == 1 else 2 * node.inputs[1].shape[-2])
        last = Link(
            Copy(View.temporary(inner), 1),
            self.shape,
            term,
            operands,
            node.op.name,
            node.origins,
            inner.size * taps,
        )
        if isinstance(self.core, Pool):
            return self._pool(self.core, last)
        return (
            self._depthwise(last)
            if self.is_depthwise and self.x.shape[-1] == self.shape[-1]
            else self._dense(last)
        )

    def _picture_shape(self, shape: Shape) -> Shape:
        if self.unit_axis is None:
            return shape
        return (*shape[: self.unit_axis + 1], 1, *shape[self.unit_axis + 1 :])

    def _pool(self, pool: Pool, last: Link) -> list[Link]:
        stage = Sliding(
            self.machine,
            self.window,
            self.x.dtype,
            self.shape[-1],
            "add" if pool.function == "sum" else "max",
        )
        stage.fill = 0 if pool.function == "sum" else extremes(self.x.dtype)[0]
        return [replace(last, stage=stage)]

    def _depthwise(self, last: Link) -> list[Link]:
        w, dtype = self.node.inputs[1], self.x.dtype
        if dtype.itemsize == 1:  # Floats have the quickest multiply-add, and are exact for sums this small.
            is_exact = (
                w.is_constant
                and 255 * np.abs(w.array.astype(I32)).sum((*range(w.rank - 1),)).max() < _EXACT_IN_FLOAT
            )
            dtype = F32 if is_exact else I32
            last = _with_result(last, input_term(0, dtype).cast(I32))
        shape = (*self.window.kernel, self.shape[-1])
        weights = (
            View.of_array(w.array.astype(dtype).reshape([int(n) for n in shape]))
            if w.is_constant
            else self._dense_view(w, dtype).reshape(shape)
        )
        return [
            replace(
                last, stage=self._padded(Sliding(self.machine, self.window, dtype, shape[-1], "fma", weights))
            )
        ]

    def _dense(self, last: Link) -> list[Link]:
        w, target = self.node.inputs[1], self.machine.target
        groups = self.core.groups if isinstance(self.core, Conv) else 1
        is_conv, is_narrow = isinstance(self.core, Conv), self.x.dtype.itemsize == 1
        arithmetic = Arithmetic.plain(target, I32 if is_narrow else self.x.dtype)
        pixels = product(
            self.shape[:-1] if self.window == POINTWISE and w.rank == 2 + 2 * is_conv else self.shape[-3:-1]
        )
        if not w.is_constant or not w.size or (not is_conv and product(w.shape[:-2]) != 1):
            view = (
                self._dense_view(w, arithmetic.right)
                if is_conv or is_narrow
                else self.lowering.with_dense_rows(self.lowering.view(w))
            )
            matrix = (
                view.reshape((product(w.shape[:-1]), w.shape[-1]))
                if is_conv
                else view.broadcast((*self.shape[:-3], *w.shape[-2:]))
            )
            assert matrix
            return [
                replace(
                    last,
                    stage=self._padded(Dense(self.machine, arithmetic, self.window, matrix, groups, pixels)),
                )
            ]
        weights = w.array.reshape(*self.window.kernel, *w.array.shape[-2:])
        if is_narrow:
            return self._integer_dense(last, weights, groups, pixels)
        is_plain = groups == 1 and self.x.dtype == F32
        if is_plain and (
            tile := winograd.choose_tile(self.machine, self.window, self.shape, weights.shape[-2])
        ):
            inward = winograd.TransformTiles(self.machine, tile, self.window, self.shape, weights.shape[-2])
            first = Link(inward, inward.shape, input_term(0, F32), label="Winograd", origins=last.origins)
            return [
                first,
                replace(last, stage=winograd.MultiplyTiles(self.machine, tile, weights, self.shape)),
            ]
        return [replace(last, stage=Dense(self.machine, arithmetic, self.window, weights, groups, pixels))]

    def _integer_dense(self, last: Link, weights: Array, groups: int, pixels: Dim) -> list[Link]:
        arithmetic = Arithmetic.of_integers(self.machine.target, weights)
        stage = self._padded(Dense(self.machine, arithmetic, self.window, weights, groups, pixels))
        if arithmetic.left.itemsize > 1 or arithmetic.left == self.x.dtype:
            return [replace(last, stage=stage)]
        # The instruction wants the other signedness: shift the activations by 128, and correct the sums.
        shift = 128 if arithmetic.left == np.uint8 else -128
        stage.fill, stage.flips_sign = stage.fill + shift, True
        correction = (-shift * weights.sum((0, 1, 2), np.int64)).astype(I32)
        last = _with_result(last, input_term(0, I32) + input_term(len(last.operands) + 1, I32))
        return [
            replace(
                last, stage=stage, operands=(*last.operands, View.of_array(correction).broadcast(self.shape))
            )
        ]

    def _padded(self, stage: Stage) -> Stage:
        stage.fill = self.core.fill if isinstance(self.core, Conv) else 0
        return stage

    def _dense_view(self, value: Value, dtype: np.dtype) -> View:
        result = View.temporary(TensorType(dtype, value.shape))
        if 0 not in value.shape:
            self.lowering.emit_map(
                input_term(0, value.dtype).cast(dtype), (), [self.lowering.view(value)], result
            )
        return result


def _with_result(link: Link, result: Term) -> Link:
    return replace(link, term=link.term.substitute({0: result}))
