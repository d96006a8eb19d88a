"""A kernel turns rows of one feature map into rows of the next. Chains run several, band by band."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnjit.compiler.cpu.elementwise import LoopNest
from nnjit.compiler.cpu.kernel import KernelBuilder
from nnjit.compiler.epilogue import Epilogue
from nnjit.compiler.graph import Dim, DType, dims
from nnjit.compiler.ops.terms import Term
from nnjit.compiler.ops.windows import Window
from nnjit.compiler.views import View

POINTWISE = Window.of((1, 1))


@dataclass(frozen=True)
class Region:
    """One band of one feature map.

    The views are [rows, columns, channels], and any padding is in `source`.
    """

    source: View
    epilogue: Epilogue
    image: tuple[Dim, ...]
    row: Dim
    """The first row of the result."""
    channel: Dim
    """The first channel of the result."""
    block: int | None
    """The most channels in a task, where tasks split them."""
    source_capacity: Dim
    """The most rows that the source has in any band."""
    capacity: Dim
    """The same for the result."""
    rows_multiple_of: tuple[int, int] | None = None


class LayerKernel(ABC):
    window: Window = POINTWISE
    reads: DType
    """The element type that the source must have."""
    is_channelwise = False
    """Whether a channel of the result needs only that channel of the source."""
    needs_place = False
    """Whether it must know which feature map or row it works on, though its window is one pixel."""
    needs_planes = False
    """Whether each channel of a row of the source must be contiguous."""
    flips_sign = False
    """Whether it reads int8 as uint8, or the reverse, shifted by 128."""
    fill: float = 0
    """What padding holds."""
    channel_granule = 1
    """A region's first channel is a multiple of this; 0 means that a region has all channels."""
    row_granule = 1
    weight_bytes = 0
    cycles_per_pixel = 0.0
    tile_pixels = 1
    """The pixels that a band needs in order to run at full speed."""

    def source_rows(self, first: Dim, end: Dim) -> tuple[Dim, Dim]:
        """The rows that these need. Those beyond the source are padding."""
        stride, top = self.window.strides[0], self.window.pads[0][0]
        return first * stride - top, (end - 1) * stride - top + self.window.spans[0]

    def reads_in_place(self, source: View) -> bool:
        return source.has_dense_rows and source.dtype == self.reads and not self.window.is_padded

    def prepare(self, element: Term) -> Term:
        """An element of the source in the form that this kernel reads."""
        if self.flips_sign:
            return (element.bitcast(np.uint8) ^ 0x80).bitcast(self.reads)
        return element.cast(self.reads)

    def keeps_planes(self, source: View) -> bool:
        """Whether it can read the channels of `source` from planes, as they are."""
        return False

    def working_set(self, pixels: Any, source_bytes: Any, share: Any) -> Any:
        """The bytes that a band of `pixels` reads again and again, for `share` of the channels."""
        return 0

    @abstractmethod
    def emit(self, k: KernelBuilder, region: Region) -> None: ...


class Copy(LayerKernel):
    """Its epilogue does all the work: it brings a source into the form that the next kernel reads."""

    is_channelwise = True

    def __init__(self, source: View, lanes: int) -> None:
        self.reads, self.channel_granule = source.dtype, lanes
        self.cycles_per_pixel = dims.example(source.shape[-1]) / lanes * 1.5

    def reads_in_place(self, source: View) -> bool:
        return True

    def emit(self, k: KernelBuilder, region: Region) -> None:
        epilogue = region.epilogue
        sources = [region.source, *epilogue.operands]
        LoopNest.plan(epilogue.term, (), sources, epilogue.target, k.target.lanes).emit(k)
