"""The table from operator to kernels. Elementwise work, reductions and data movement need no entry."""

from __future__ import annotations

from nnjit.compiler.gpu import (
    appending,
    blockwise,
    cumulative,
    decoding,
    fourier,
    layers,
    moments,
    nonzero,
    scatter,
    sort,
    suppression,
)
from nnjit.compiler.gpu.attention_lowering import attention_decomposes, lower_attention
from nnjit.compiler.gpu.gating import PairedMatMul
from nnjit.compiler.gpu.lowering import Operator
from nnjit.compiler.gpu.norms import Moments
from nnjit.compiler.gpu.rotary import RotatedMatMul
from nnjit.compiler.graph import Op
from nnjit.compiler.ops.appending import AppendRows
from nnjit.compiler.ops.blockwise import BlockMatMul, GatherBlocks
from nnjit.compiler.ops.cumulative import Accumulate
from nnjit.compiler.ops.detection import NonMaxSuppression
from nnjit.compiler.ops.fourier import FastFourier
from nnjit.compiler.ops.matmuls import Attention, MatMul
from nnjit.compiler.ops.regions import RoiAlign
from nnjit.compiler.ops.sampling import Sample
from nnjit.compiler.ops.scatter import Scatter
from nnjit.compiler.ops.selection import CountNonZero, NonZero, TopK
from nnjit.compiler.ops.windows import Conv, Pool

_DECOMPOSED = Operator(decomposes=lambda lowering, op, node: True)

OPERATORS: dict[type[Op], Operator] = {
    Accumulate: Operator(cumulative.lower_accumulate),
    AppendRows: Operator(appending.lower_append),
    Attention: decoding.with_decoding(Operator(lower_attention, attention_decomposes)),
    BlockMatMul: Operator(blockwise.lower_block_matmul),
    Conv: Operator(layers.lower_convolution),
    CountNonZero: Operator(nonzero.lower_count),
    FastFourier: Operator(fourier.lower_fourier),
    GatherBlocks: _DECOMPOSED,
    MatMul: Operator(layers.lower_matmul),
    Moments: Operator(moments.lower_moments),
    NonMaxSuppression: Operator(suppression.lower_suppression),
    NonZero: Operator(nonzero.lower_nonzero),
    PairedMatMul: Operator(layers.lower_matmul),
    Pool: Operator(layers.lower_pool),
    RoiAlign: _DECOMPOSED,
    RotatedMatMul: Operator(layers.lower_rotated),
    Sample: _DECOMPOSED,
    Scatter: Operator(scatter.lower_scatter, lambda lowering, op, node: op.is_gather(*node.inputs)),
    TopK: Operator(sort.lower_top_k),
}
