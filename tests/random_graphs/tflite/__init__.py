"""Random TFLite graphs, float and quantised, judged by LiteRT's reference kernels.

LiteRT checks little, and reads out of bounds for much that is invalid, so the pieces write only valid nodes.
"""

import numpy as np

from tests.litert import KERNEL_SETS, REFERENCE, litert
from tests.random_graphs.format import Format, Theme
from tests.random_graphs.tflite import control, elementwise, matmuls, movement, selection, windows
from tests.random_graphs.tflite.operands import quantize
from tests.random_graphs.tflite.writing import to_bytes

_BASIC = [*elementwise.PIECES, *movement.PIECES]
_ALL = [*_BASIC, *windows.PIECES, *matmuls.PIECES, *selection.PIECES, *control.PIECES]
_IMAGES = {"ranks": (4,), "channel_axis": -1}
_TOKENS = {"ranks": (2, 3, 3, 3, 4), "channel_axis": -1}
_INT16_TABLES = {"EXP", "GELU", "LOG", "LOGISTIC", "RSQRT", "SOFTMAX", "TANH"}
_INT16_TABLE_STEPS = 8
"""LiteRT interpolates these operators in tables of 512 entries."""


class TFLite(Format):
    name, index_type = "tflite", np.int32
    themes = (
        Theme([*_BASIC, *windows.PIECES * 4], **_IMAGES),
        Theme([*_BASIC, *windows.PIECES * 8], **_IMAGES),
        Theme([*_BASIC, *matmuls.PIECES * 4], **_TOKENS),
        Theme([*_BASIC, *movement.PIECES], ranks=(1, 2, 3, 4, 5), channel_axis=-1),
        Theme([*_BASIC, *matmuls.PIECES, *selection.PIECES * 4], ranks=(1, 2, 2, 3), channel_axis=-1),
        Theme([*_BASIC, *matmuls.PIECES, *control.PIECES * 6], **_TOKENS),
        Theme(_ALL, **_IMAGES),
        Theme(_ALL, **_TOKENS),
    )

    def serialize(self, graph):
        return to_bytes(graph)

    def peer(self, graph, kernels=REFERENCE):
        """LiteRT gets wide weights, because unlike nnjit it rounds the activations that meet narrow ones."""
        data = to_bytes(graph, widen_weights=True)
        return lambda feeds: litert(data, kernels)(feeds)  # Each run starts from the initial state.

    def other_peers(self, graph):
        yield from (self.peer(graph, kernels) for kernels in KERNEL_SETS[1:])

    def first_tensor(self, grower, shapes):
        x = grower.input(shapes)
        return quantize(grower, x) if grower.chance(0.45) else x

    def run_roughly(self, node, feeds, noise):
        """An operator that rounds may land a step to either side."""
        results = super().run_roughly(node, feeds, noise)
        return [
            _stepped(array, node.op, noise) if y.declared.is_rounded else array
            for y, array in zip(node.outputs, results, strict=True)
        ]


def _stepped(array, op, noise):
    steps, limits = (
        _INT16_TABLE_STEPS if op in _INT16_TABLES and array.itemsize == 2 else 1,
        np.iinfo(array.dtype),
    )
    return np.asarray(
        np.clip(array + steps * np.sign(noise(array.shape)), limits.min, limits.max), array.dtype
    )
