"""Windows of three or more axes, as 2-D windows over stacks of planes.

Each plane of the result is a feature map of its own. The copy that writes out its padding also lays the
planes that its window meets side by side in each pixel, so every 2-D kernel serves, Winograd's too.
"""

from __future__ import annotations

import math

from nnjit.compiler.cpu.elementwise import LoopNest
from nnjit.compiler.cpu.fusion import FusedLayer
from nnjit.compiler.cpu.kernel import KernelBuilder
from nnjit.compiler.cpu.layer import Layer
from nnjit.compiler.cpu.layer_kernel import Copy, Region
from nnjit.compiler.llvm.index import Size, divide, equals, is_below
from nnjit.compiler.ops.terms import input_term, literal
from nnjit.compiler.ops.windows import Window
from nnjit.compiler.views import View


def stacking_layer(layer: Layer, volume: View, lanes: int) -> FusedLayer:
    """Return the layer that stacks the planes of `volume`, which is the input of `layer`."""
    assert layer.outer
    *maps, width, channels = layer.source_shape
    if layer.is_channelwise and not layer.has_few_channels:
        groups, shape = None, (*maps, width * layer.planes, channels)
    else:
        groups, shape = layer.groups, (*maps, width, layer.planes * channels)
    kernel = StackPlanes(volume, layer.outer, groups, layer.fill, lanes)
    return FusedLayer(kernel, shape, input_term(0, volume.dtype), origins=layer.node.origins)


class StackPlanes(Copy):
    """A pixel becomes [groups, planes, channels of a group]; with no `groups`, a pixel for each plane."""

    needs_place = True

    def __init__(self, volume: View, outer: Window, groups: int | None, padding: float, lanes: int) -> None:
        """`outer` slides over the axes of `volume` between the batch and the rows."""
        super().__init__(volume, lanes)
        self.volume, self.outer, self.groups, self.padding = volume, outer, groups, padding
        if groups:
            self.is_channelwise, self.channel_granule = False, 0
            self.cycles_per_pixel *= math.prod(outer.kernel)

    def emit(self, k: KernelBuilder, region: Region) -> None:
        outer, term, (batch, *place) = self.outer, region.epilogue.term, region.image
        (rows, width, channels), groups = region.source.shape, self.groups or 1
        planes, shape = math.prod(outer.kernel), (rows, width, groups, channels // groups)
        stacks = region.epilogue.target.reshape((*shape[:3], planes, shape[3]))
        assert stacks, "splitting an axis needs no copy"
        with k.loop(0, planes) as number:
            plane, rest = self.volume.item(batch), number
            is_inside: Size = 1
            for axis, start in enumerate(place):
                tap, rest = divide(rest, math.prod(outer.kernel[axis + 1 :]))
                at = k.size(start * outer.strides[axis] - outer.pads[axis][0]) + tap * outer.dilations[axis]
                if outer.pads[axis] != (0, 0):
                    is_inside = is_below(k.variable(at), k.size(plane.shape[0])) & is_inside
                plane = plane.item(k.dim(at))
            band = plane.slice((region.row, 0, region.channel), (1, 1, 1), region.source.shape)
            source = band.reshape(shape)
            target = stacks.transpose((3, 0, 1, 2, 4)).item(k.dim(number))
            assert source
            with k.when(equals(is_inside, 1)):
                LoopNest.plan(term, (), [source], target, k.target.lanes).emit(k)
            if outer.is_padded:
                with k.when(equals(is_inside, 0)):
                    fill = term.substitute({0: literal(self.padding, self.reads)})
                    LoopNest.plan(fill, (), [], target, k.target.lanes).emit(k)
