"""For each operator, the axes along which it treats every index apart, and all alike."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import TypeAlias

from nnjit.compiler.graph import Node
from nnjit.compiler.ops.blockwise import BlockMatMul, GatherBlocks
from nnjit.compiler.ops.complex import AsComplex, AsReal
from nnjit.compiler.ops.cumulative import Accumulate
from nnjit.compiler.ops.elementwise import Map
from nnjit.compiler.ops.fourier import FastFourier, Fourier
from nnjit.compiler.ops.hashing import MurmurHash
from nnjit.compiler.ops.indexing import Gather
from nnjit.compiler.ops.linalg import Determinant, Inverse
from nnjit.compiler.ops.linear_attention import LinearAttention
from nnjit.compiler.ops.lookup import FindStrings
from nnjit.compiler.ops.maps import MakeMaps
from nnjit.compiler.ops.matmuls import Attention, GatherMatMul, MatMul
from nnjit.compiler.ops.movement import Broadcast, Concat, Frames, Pad, Slice, Transpose
from nnjit.compiler.ops.quantization import Dequantize, Quantize
from nnjit.compiler.ops.reduction import AlongAxes
from nnjit.compiler.ops.sampling import Sample
from nnjit.compiler.ops.scatter import GatherElements, Scatter
from nnjit.compiler.ops.selection import TopK
from nnjit.compiler.ops.text import Format, FullMatch, Join, Parse
from nnjit.compiler.ops.trees import TreeEnsemble
from nnjit.compiler.ops.windows import Conv, Pool

AxisMap: TypeAlias = dict[int, int]
"""From axes of an input to those of the results. Index `i` of the one reaches only index `i` of the other."""


def axis_maps(node: Node) -> Sequence[AxisMap]:
    """Return a map for each input. An operator that is not listed here counts as mixing all axes."""
    op, ranks = node.op, [x.rank for x in node.inputs]
    rank = node.outputs[0].rank if node.outputs else 0

    def aligned(own: int, but: Container[int] = ()) -> AxisMap:
        """As in broadcasting, without the results' axes `but`."""
        return {axis: axis + rank - own for axis in range(own) if axis + rank - own not in but}

    def leading(count: int) -> AxisMap:
        return {axis: axis for axis in range(count)}

    def each(but: Container[int] = ()) -> list[AxisMap]:
        return [aligned(own, but) for own in ranks]

    last, second_last, maps = rank - 1, rank - 2, []
    match op:
        case Map(axes=axes) | AlongAxes(axes=axes) | Scatter(axes=axes) | GatherElements(axes=axes):
            maps = each(axes)
            if isinstance(op, GatherElements):
                maps[1:] = each()[1:]
        case Quantize() | Dequantize() | Broadcast() | Join():
            maps = each()
        case MurmurHash() | FindStrings() | Format() | Parse() | FullMatch():
            maps = each()
        case Concat(axis=axis):
            maps = each([axis])
        case Fourier(axis=axis):
            maps = each([axis, last])
        case Accumulate():
            maps = each([1])
        case Pad(pads=pads):
            maps = [aligned(rank, [axis for axis, pair in enumerate(pads) if pair != (0, 0)])]
        case Slice(starts=starts, steps=steps):
            maps = [{axis: axis for axis in range(rank) if (starts[axis], steps[axis]) == (0, 1)}]
        case Transpose(order=order):
            maps = [{source: axis for axis, source in enumerate(order)}]
        case Frames(axis=axis):
            maps = [aligned(ranks[0], range(axis + 2)) | leading(axis)]
        case Gather(axis=axis):
            others = {n: n if n < axis else n + ranks[1] - 1 for n in range(ranks[0]) if n != axis}
            maps = [others, {n: axis + n for n in range(ranks[1])}]
        case MatMul():
            maps = [aligned(ranks[0], [last]), aligned(ranks[1], [second_last])]
        case Attention():
            maps = each([last])
            maps[1:3] = each([second_last, last])[1:3]
        case GatherMatMul():
            maps = [aligned(ranks[0], [last]), {}, {n: n + last - ranks[2] for n in range(ranks[2])}]
        case BlockMatMul() | GatherBlocks() | AsReal():
            maps = [leading(last)]
        case AsComplex() | Determinant():
            maps = [leading(rank)]
        case Inverse() | FastFourier():
            maps = [leading(second_last)]
        case Conv() | Pool() | TopK() | TreeEnsemble():
            maps = [leading(1)]
        case MakeMaps():
            maps = [{}, leading(1)]
        case Sample():
            maps = [leading(min(own, second_last)) for own in ranks]
        case LinearAttention():
            maps = [leading(1)] * 4 + [leading(own == 4) for own in ranks[4:]]
    return [*maps, *[{}] * (len(ranks) - len(maps))]
