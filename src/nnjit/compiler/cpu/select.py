"""Chooses the kernels that compute a matmul, a convolution or a pool."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from nnjit.compiler.cpu import algorithms, packing, rounding
from nnjit.compiler.cpu.arithmetic import Arithmetic
from nnjit.compiler.cpu.conv import DenseConv
from nnjit.compiler.cpu.depthwise import DepthwiseOrPool
from nnjit.compiler.cpu.few_channels import FewChannels
from nnjit.compiler.cpu.fusion import FusedLayer
from nnjit.compiler.cpu.layer import Layer
from nnjit.compiler.cpu.layer_epilogue import EXACT_ADDEND, LayerEpilogue
from nnjit.compiler.cpu.layer_kernel import POINTWISE, LayerKernel
from nnjit.compiler.cpu.lowering import CpuLowering
from nnjit.compiler.cpu.weights import PackedInRun, Strided, Weights
from nnjit.compiler.cpu.winograd import MultiplyTiles, TransformTiles
from nnjit.compiler.cpu.winograd_scheme import Scheme
from nnjit.compiler.graph import Array, DType, TensorType, product
from nnjit.compiler.llvm.vector import F32, I32
from nnjit.compiler.ops.terms import input_term
from nnjit.compiler.ops.windows import Conv, Pool
from nnjit.compiler.views import View


class KernelSelector:
    """Makes the layers of one layer."""

    def __init__(self, lowering: CpuLowering, layer: Layer) -> None:
        self.lowering, self.layer, machine = lowering, layer, lowering.machine_for(layer.node)
        self.choices = lowering.tuning.choose(layer.node, machine.precision)
        self.machine = machine._replace(caches=self.choices.caches(machine.caches))
        self.epilogue = LayerEpilogue(lowering, layer)

    def layers(self) -> list[FusedLayer]:
        return [replace(layer, choices=self.choices) for layer in self._layers()]

    def _layers(self) -> list[FusedLayer]:
        layer = self.layer
        if isinstance(core := layer.core, Pool):
            return [self._last(self._pool(core))]
        if layer.goes_tap_by_tap:
            return [self._last(self._tap_by_tap())]
        if not layer.has_packed_weights:
            return [self._last(DenseConv(self.machine, layer.window, self._given_weights(), layer.fill))]
        weights = layer.filters(layer.w.array)
        match algorithms.choose(self.machine, layer, weights, self.choices):
            case algorithms.Tiled(arithmetic, scheme):
                return self._tiled(arithmetic, scheme, weights)
            case algorithms.Rounded(arithmetic, codes, steps):
                return self._rounded(arithmetic, codes, steps)
            case algorithms.Direct(arithmetic):
                packed = packing.pack(self.machine, layer, arithmetic, weights, self.epilogue)
                kernel = DenseConv(self.machine, layer.window, packed, layer.fill, self.lowering.trip)
                if kernel.reads.itemsize == 1 and kernel.reads != layer.x.dtype:
                    self._flip_sign(kernel, weights)
                return [self._last(kernel)]

    def _tiled(self, arithmetic: Arithmetic, scheme: Scheme, weights: Array) -> list[FusedLayer]:
        layer, depth = self.layer, weights.shape[2]
        tiles = TransformTiles(arithmetic, scheme, layer.window, layer.shape, depth, layer.groups, layer.fill)
        return [
            FusedLayer(tiles, tiles.shape, input_term(0, tiles.reads), (), "Winograd", layer.node.origins),
            self._last(MultiplyTiles(arithmetic, scheme, weights, layer.groups, layer.shape)),
        ]

    def _rounded(self, arithmetic: Arithmetic, codes: Array, steps: Array) -> list[FusedLayer]:
        layer, epilogue = self.layer, self.epilogue
        totals, scales = (epilogue.add_operand(x) for x in (codes.sum(0, I32).astype(F32), steps))
        epilogue.correct_sums(rounding.real_sums(totals, scales, len(epilogue.operands) + 1))
        rows = rounding.RoundRows(arithmetic, layer.window, len(codes))
        packed = packing.panels(arithmetic, codes[None, None], layer.rows)
        shape, term = (*layer.shape[:-1], rows.pitch), input_term(0, arithmetic.left)
        return [
            FusedLayer(rows, shape, term, (), "round rows", layer.node.origins),
            self._last(rounding.MultiplyRows(self.machine, POINTWISE, packed, 0)),
        ]

    def _last(self, kernel: LayerKernel) -> FusedLayer:
        layer, node, epilogue = self.layer, self.layer.node, self.epilogue
        label = f"int8 {node.op.name}" if layer.has_bytes or kernel.reads.itemsize == 1 else node.op.name
        per_tap = 1 if isinstance(layer.core, Pool) else 2 * layer.w.shape[-2]
        flops = node.output.size * layer.planes * product(layer.window.kernel) * per_tap
        return FusedLayer(
            kernel, layer.shape, epilogue.term, tuple(epilogue.operands), label, node.origins, flops
        )

    def _pool(self, pool: Pool) -> LayerKernel:
        return self._sliding(self.layer.x.dtype, "add" if pool.function == "sum" else "max")

    def _tap_by_tap(self) -> LayerKernel:
        layer = self.layer
        dtype = I32 if layer.has_bytes else layer.x.dtype
        if layer.has_bytes and layer.w.is_constant and algorithms.largest_sum(layer.w.array) < EXACT_ADDEND:
            dtype = F32  # It has the quickest multiply-add, and is exact for sums this small.
            self.epilogue.take_float_sums()
        shape = *layer.window.kernel, layer.planes * layer.w.shape[-2], layer.shape[-1]
        return self._sliding(dtype, "fma", self._dense_weights(dtype).reshape(shape))

    def _sliding(self, dtype: DType, function: str, weights: View | None = None) -> LayerKernel:
        kernel = FewChannels if self.layer.has_few_channels else DepthwiseOrPool
        return kernel(self.machine, self.layer, dtype, function, weights)

    def _given_weights(self) -> Weights:
        """Return the right operand of a matmul whose weights cannot be packed at load."""
        layer, w = self.layer, self.layer.w
        arithmetic = algorithms.plain_arithmetic(self.machine, layer)
        if isinstance(layer.core, Conv):
            if w.type.is_static and int(w.size) * arithmetic.right.itemsize > self.machine.caches.l1:
                return self._packed_in_run(arithmetic)
            matrix = (product(w.shape[:-1]), w.shape[-1])
            view = replace(self._dense_weights(arithmetic.right), shape=matrix, strides=(w.shape[-1], 1))
        else:
            is_ready = w.dtype == arithmetic.right
            view = self.lowering.view(w) if is_ready else self._dense_weights(arithmetic.right)
            view = self.lowering.with_dense_rows(view).broadcast((*layer.shape[:-3], *w.shape[-2:]))
        return Strided(arithmetic, view, layer.groups, layer.rows)

    def _packed_in_run(self, arithmetic: Arithmetic) -> PackedInRun:
        """Add the steps that pack the filters. Left in rows, a panel's words would evict each other."""
        layer, groups = self.layer, self.layer.groups
        filters = self.lowering.view(layer.w).transpose(layer.filter_order)
        (*depth, columns), term = filters.shape, input_term(0, filters.dtype).cast(arithmetic.right)
        packed = PackedInRun(arithmetic, groups, int(product(depth)), int(columns) // groups, layer.rows)
        by_group = filters.frames(len(depth), groups, packed.width, packed.width)
        for first, place in packed.places():
            count, width = place.shape[-2:]
            source = by_group.narrow(-1, first, count * width).frames(len(depth) + 1, count, width, width)
            target = place.reshape(source.shape)
            assert target, "splitting an axis needs no copy"
            self.lowering.emit_map(term, (), [source], target)
        return packed

    def _flip_sign(self, kernel: LayerKernel, weights: Array) -> None:
        """The instruction wants the other signedness: shift the activations by 128, and correct the sums."""
        shift = 128 if kernel.reads == np.uint8 else -128
        kernel.fill, kernel.flips_sign = kernel.fill + shift, True
        correction = (-shift * weights.sum((0, 1, 2), np.int64)).astype(I32)
        self.epilogue.correct_sums(input_term(0, I32) + self.epilogue.add_operand(correction))

    def _dense_weights(self, dtype: DType) -> View:
        w, order = self.layer.w, self.layer.filter_order
        if w.is_constant and w.size != 0:
            return View.of_array(np.array(w.array.transpose(order), dtype, order="C"))
        result = View.temporary(TensorType(dtype, tuple(w.shape[axis] for axis in order)))
        if 0 not in w.shape:
            source = self.lowering.view(w).transpose(order)
            self.lowering.emit_map(input_term(0, w.dtype).cast(dtype), (), [source], result)
        return result
