"""Matmuls, convolutions and pools of any rank, as work on feature maps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from nnjit.compiler.cpu.layer_kernel import POINTWISE
from nnjit.compiler.graph import Array, Dim, Node, Op, Shape, Value, product
from nnjit.compiler.ops.functions import extremes
from nnjit.compiler.ops.fused import core_of
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.windows import Conv, Pool, Window
from nnjit.compiler.views import View

_FEW_CHANNELS, _LEAST_TAPS, _LEAST_WIDTH, _WIDEST_STRIDE = (1, 2, 3), 7, 4, 2


@dataclass(frozen=True)
class Layer:
    """A node seen as work on feature maps: [*batch, rows, columns, channels]."""

    node: Node
    window: Window
    unit_axis: int | None
    """The axis of size 1 that makes its tensors feature maps."""
    groups: int = 1
    fill: Any = 0
    """What padding holds."""
    outer: Window | None = None
    """The window over the axes before the rows, which count as batch axes, unless it meets each once."""

    @staticmethod
    def of(node: Node) -> Layer:
        core = core_of(node)
        if not isinstance(core, Conv | Pool):
            return Layer(node, POINTWISE, -2)
        window = core.window
        if isinstance(core, Conv):
            layer = Layer(node, window, None, core.groups, core.fill)
        else:
            lowest = 0 if core.function == "sum" else extremes(node.inputs[0].dtype)[0]
            channels = node.output.shape[-1]
            layer = Layer(node, window, None, channels if isinstance(channels, int) else 1, lowest)
        if len(window.kernel) >= 2:
            outer = window.along(slice(-2))
            is_plain = outer == Window.of([1] * len(outer.kernel))
            return replace(layer, window=window.along(slice(-2, None)), outer=None if is_plain else outer)
        # A lone axis is a row for sliding windows, and a column for matmuls, whose tiles span rows.
        axis = 0 if layer.is_channelwise or layer.has_few_channels else 1

        def widened(items: tuple[Any, ...], unit: Any) -> tuple[Any, ...]:
            return (*items[:axis], unit, *items[axis:])

        steps = [widened(items, 1) for items in (window.kernel, window.strides, window.dilations)]
        return replace(
            layer,
            window=Window(steps[0], steps[1], steps[2], widened(window.pads, (0, 0))),
            unit_axis=axis - 3,
        )

    @property
    def core(self) -> Op:
        return core_of(self.node)

    @property
    def x(self) -> Value:
        return self.node.inputs[0]

    @property
    def w(self) -> Value:
        """A pool has none."""
        return self.node.inputs[1]

    @property
    def extras(self) -> Sequence[Value]:
        """What the epilogue reads beside the sums."""
        return self.node.inputs[1 if isinstance(self.core, Pool) else 2 :]

    @property
    def has_bytes(self) -> bool:
        return self.x.dtype.itemsize == 1

    @property
    def is_dilated(self) -> bool:
        """Whether the pixels in a row of the window lie apart."""
        return self.window.dilations[1] > 1

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.x.shape[-1] == self.groups == self.node.output.shape[-1]

    @property
    def is_channelwise(self) -> bool:
        return self.is_depthwise or isinstance(self.core, Pool)

    @property
    def has_few_channels(self) -> bool:
        """Whether vectors had better run along the rows. Several channels must repay being moved apart."""
        core, sizes = self.core, (self.x.shape[-1], self.node.output.shape[-1])
        if not isinstance(core, Conv | Pool) or not all(n in _FEW_CHANNELS for n in sizes):
            return False
        width = self.node.output.shape[-2]
        is_wide = not isinstance(width, int) or width >= _LEAST_WIDTH
        pays = sizes == (1, 1) or math.prod(core.window.kernel) >= _LEAST_TAPS
        return is_wide and pays and core.window.strides[-1] <= _WIDEST_STRIDE

    @property
    def planes(self) -> int:
        """The feature maps of the source that one of the result needs."""
        return math.prod(self.outer.kernel) if self.outer else 1

    @property
    def is_stacked(self) -> bool:
        """Whether its kernel reads a stack of planes, and not the source itself."""
        return self.outer is not None and (self.planes > 1 or self.outer.is_padded)

    @property
    def filter_order(self) -> list[int]:
        """The weights' axes in the order in which the kernel meets them: planes come just before channels."""
        count = len(self.outer.kernel) if self.outer else 0
        return [count, count + 1, *range(count), *range(count + 2, self.w.rank)]

    def filters(self, weights: Array) -> Array:
        """Return an array of the weights' shape as [height, width, depth, columns]."""
        return weights.transpose(self.filter_order).reshape(*self.window.kernel, -1, weights.shape[-1])

    def in_runs(self, filters: Array) -> Array:
        """Return `filters` as one row of taps if the source is a lone column, whose pixels are neighbours."""
        is_column = self.source_shape[-2] == 1 and self.window.pads[1] == (0, 0)
        return filters.swapaxes(0, 1) if is_column and self.window.dilations == (1, 1) else filters

    @property
    def is_batched(self) -> bool:
        """Whether feature maps have weights of their own."""
        return isinstance(self.core, MatMul) and product(self.w.shape[:-2]) != 1

    @property
    def goes_tap_by_tap(self) -> bool:
        """Whether a convolution is no matmul."""
        return self.is_depthwise or self.has_few_channels

    @property
    def has_packed_weights(self) -> bool:
        """Whether a dense kernel multiplies by one constant. A pool cannot be asked."""
        return self.w.is_constant and self.w.size != 0 and not (self.goes_tap_by_tap or self.is_batched)

    @property
    def rows(self) -> Dim:
        """The pixels that one matmul can span."""
        spans_images = self.window == POINTWISE and not self.is_batched and not self.is_stacked
        return product(self.shape[:-1] if spans_images else self.shape[-3:-1])

    @property
    def shape(self) -> Shape:
        return self._feature_map_shape(self.node.output.shape)

    @property
    def source_shape(self) -> Shape:
        return (*self.shape[:-3], *self._feature_map_shape(self.x.shape)[-3:])

    def source(self, view: View) -> View:
        """Return the input's feature map for each of the result's. Only its shape counts if it is stacked."""
        if self.outer:
            steps = [0 if self.is_stacked else stride for stride in self.outer.strides]
            return view.slice([0] * view.rank, [1, *steps, 1, 1, 1], self.source_shape)
        return self.feature_map(view).broadcast(self.source_shape)

    def feature_map(self, view: View) -> View:
        result = view.reshape(self._feature_map_shape(view.shape))
        assert result, "adding an axis of size 1 needs no copy"
        return result

    def _feature_map_shape(self, shape: Shape) -> Shape:
        if self.unit_axis is None:
            return shape
        return (*shape[: self.unit_axis + 1], 1, *shape[self.unit_axis + 1 :])
