"""The table from operator to kernels. Elementwise work, reductions and data movement need no entry."""

from __future__ import annotations

from nnjit.compiler.gpu import layers
from nnjit.compiler.gpu.lowering import Operator
from nnjit.compiler.graph import Op
from nnjit.compiler.ops.cumulative import Accumulate
from nnjit.compiler.ops.matmuls import Attention, MatMul
from nnjit.compiler.ops.regions import RoiAlign
from nnjit.compiler.ops.sampling import Sample
from nnjit.compiler.ops.scatter import Scatter
from nnjit.compiler.ops.windows import Conv, Pool

_DECOMPOSED = Operator(decomposes=lambda lowering, op, node: True)

OPERATORS: dict[type[Op], Operator] = {
    Accumulate: _DECOMPOSED,
    Attention: Operator(layers.lower_attention, layers.attention_decomposes),
    Conv: Operator(layers.lower_convolution),
    MatMul: Operator(layers.lower_matmul),
    Pool: Operator(layers.lower_pool),
    RoiAlign: _DECOMPOSED,
    Sample: _DECOMPOSED,
    Scatter: _DECOMPOSED,
}
