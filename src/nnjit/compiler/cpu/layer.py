"""Products, convolutions and pools of any rank, as work on feature maps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from nnjit.compiler.cpu.layer_kernel import POINTWISE
from nnjit.compiler.graph import Dim, Node, Op, Shape, Value, product
from nnjit.compiler.ops.fused import core_of
from nnjit.compiler.ops.products import MatMul
from nnjit.compiler.ops.windows import Conv, Pool, Window
from nnjit.compiler.views import View


@dataclass(frozen=True)
class Layer:
    """A node seen as work on feature maps: [*batch, rows, columns, channels]."""

    node: Node
    window: Window
    unit_axis: int | None
    """The axis of size 1 that makes its tensors feature maps."""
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
    def is_batched(self) -> bool:
        """Whether feature maps have weights of their own."""
        return isinstance(self.core, MatMul) and product(self.w.shape[:-2]) != 1

    @property
    def rows(self) -> Dim:
        """The pixels that one matrix product can span."""
        spans_images = self.window == POINTWISE and not self.is_batched
        return product(self.shape[:-1] if spans_images else self.shape[-3:-1])

    @property
    def shape(self) -> Shape:
        return self._feature_map_shape(self.node.output.shape)

    @property
    def source_shape(self) -> Shape:
        return (*self.shape[:-3], *self._feature_map_shape(self.x.shape)[-3:])

    def feature_map(self, view: View) -> View:
        result = view.reshape(self._feature_map_shape(view.shape))
        assert result, "adding an axis of size 1 needs no copy"
        return result

    def _feature_map_shape(self, shape: Shape) -> Shape:
        if self.unit_axis is None:
            return shape
        return (*shape[: self.unit_axis + 1], 1, *shape[self.unit_axis + 1 :])
