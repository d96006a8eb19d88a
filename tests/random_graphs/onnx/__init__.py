"""Random ONNX graphs, judged by ONNX Runtime.

The pieces are the patterns that nnjit's rewrites and fused kernels look for, and their near misses.
"""

from dataclasses import replace

import numpy as np
from onnx.reference import ReferenceEvaluator

from tests import onnx_writer
from tests.random_graphs.format import Format, Theme
from tests.random_graphs.onnx import (
    control,
    elementwise,
    matmuls,
    movement,
    quantization,
    selection,
    windows,
)
from tests.random_graphs.onnx.writing import to_model

_BASIC = [*elementwise.PIECES, *movement.PIECES]
_IMAGES = {"ranks": (3, 4, 4, 4, 4, 4, 5), "channel_axis": 1}
_TOKENS = {"ranks": (2, 3, 3, 3, 4), "channel_axis": -1}
_ALL = [*_BASIC, *windows.PIECES, *matmuls.PIECES, *quantization.PIECES, *selection.PIECES, *control.PIECES]
_INTEGER_PRODUCTS = ("QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger")


class Onnx(Format):
    name, index_type = "onnx", np.int64
    themes = (
        Theme([*_BASIC, *windows.PIECES * 4], **_IMAGES),
        Theme([*_BASIC, *windows.PIECES * 8], **_IMAGES),
        Theme([*_BASIC, *matmuls.PIECES * 4], **_TOKENS),
        Theme([*_BASIC, *quantization.PIECES * 8], **_IMAGES),
        Theme([*_BASIC, *quantization.PIECES * 8], **_TOKENS),
        Theme([*_BASIC, *movement.PIECES], ranks=(1, 2, 3, 4, 5), channel_axis=-1),
        Theme([*_BASIC, *matmuls.PIECES, *selection.PIECES * 4], ranks=(1, 2, 2, 3), channel_axis=-1),
        Theme([*_BASIC, *matmuls.PIECES, *selection.PIECES, *control.PIECES * 6], **_TOKENS),
        Theme(_ALL, **_IMAGES),
        Theme(_ALL, **_TOKENS),
    )

    def serialize(self, graph):
        return to_model(graph).SerializeToString()

    def peer(self, graph):
        may_saturate = any(
            node.op in _INTEGER_PRODUCTS and node.inputs[0].dtype == np.uint8 for node in graph.walk()
        )
        return _by_position(onnx_writer.peer(self.serialize(graph), optimized=may_saturate), graph)

    def other_peers(self, graph):
        yield _by_position(ReferenceEvaluator(to_model(graph)), graph)

    def run_roughly(self, node, feeds, noise):
        if node.op.startswith("QLinear"):  # It rounds inside, so the error goes into its input's scale.
            x, scale, *rest = node.inputs
            rough = np.asarray(scale.arrays[0] * (1 + 4e-6 * np.sign(noise(()))), scale.dtype)
            node = replace(node, inputs=(x, replace(scale, name="rough", arrays=(rough,)), *rest))
        return super().run_roughly(node, feeds, noise)


def _by_position(session, graph):
    names = [x.name for x in graph.inputs]
    return lambda feeds: session.run(None, dict(zip(names, feeds, strict=True)))
