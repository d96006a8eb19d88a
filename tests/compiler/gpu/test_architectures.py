"""The kernels of selections, transforms and decoding compile for each architecture, which needs no GPU."""

import numpy as np
import pytest

from nnjit.compiler.graph import constant
from nnjit.compiler.ops.appending import AppendRows
from nnjit.compiler.ops.blockwise import BlockMatMul
from nnjit.compiler.ops.cumulative import accumulate
from nnjit.compiler.ops.detection import NonMaxSuppression
from nnjit.compiler.ops.fourier import FastFourier
from nnjit.compiler.ops.matmuls import Attention
from nnjit.compiler.ops.movement import reshape
from nnjit.compiler.ops.reduction import normalize, reduce
from nnjit.compiler.ops.scatter import scatter
from nnjit.compiler.ops.selection import CountNonZero, NonZero, top_k
from tests.compiler.gpu.test_nvrtc import OfflineCompiler
from tests.compiler.gpu.test_selection import kinds
from tests.guarded import Guarded


@pytest.mark.parametrize("capability", [*(pytest.param(n, marks=pytest.mark.slow) for n in (80, 86)), 90])
def test_each_kernel_compiles(normal, capability):
    weights = constant(np.ones((5, 2, 16), "u1")), constant(normal(5, 2))

    def model(x, indices, cache, starts):
        flat, half = reshape(x, [-1]), constant(np.float32(0.5))
        ends = accumulate("add", CountNonZero.of(flat > 0), 0)
        boxes, query = reshape(x, (1, -1, 4)), reshape(BlockMatMul.of(x, *weights, bits=4), (1, 1, -1, 64))
        return [
            *top_k(flat, 3),
            *NonMaxSuppression(2).apply(boxes, reshape(reduce("sum", boxes, [2]), (1, 1, -1)), half, half),
            scatter(x, indices, x, "add"),
            NonZero.of(flat > 0, ends, shape=flat.shape, count=7),
            FastFourier.of(reshape(x, (-1, 4, 2)), constant(normal(4, 2))),
            reduce("sum", flat, [0]),
            Attention.of(
                BlockMatMul.of(normalize(cache, [3], 0.1), *weights, bits=4),
                *[reshape(query, (1, 1, -1, 5))] * 2,
                scale=1.0,
            ),
            AppendRows.of(cache, cache, starts, length=4),
        ]

    inputs = normal(1024, 64), np.arange(1024), normal(1, 1, 2, 64), np.zeros((1, 1, 1, 1), "i8")
    assert kinds(Guarded(OfflineCompiler(capability), model, *inputs)) >= {
        *(
            "sort",
            "merge",
            "suppression",
            "destinations",
            "scatter",
            "count",
            "scan",
            "nonzero",
            "butterflies",
        ),
        *("parts", "blocks", "decode", "decoding", "softmaxes", "append"),
    }
