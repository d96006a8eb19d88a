"""From the driver's graph to a TFLite file.

A node's attribute `table` names its options, and the others are that table's fields.
"""

from typing import NamedTuple

import numpy as np

from tests.random_graphs.graph import Graph
from tests.tflite_writer import Blockwise, Writer, options


class Kind(NamedTuple):
    """What the file declares about a tensor."""

    dtype: str
    quantization: tuple | None = None
    is_rounded: bool = False
    """Whether its node rounds it to its quantisation, and does not just move integers."""
    is_variable: bool = False
    meets_floats: bool = False
    """Whether it is the narrow weights of a float operator."""

    def __str__(self):
        is_plain = self.quantization and np.ndim(self.quantization[0]) == 0 and len(self.quantization) == 2
        return "{:.3g},{}".format(*self.quantization) if is_plain else "scales" * bool(self.quantization)


def kind_of(x):
    return x.declared or Kind(x.dtype.name)


def real_numbers(array, quantization):
    if isinstance(quantization, Blockwise):
        return array.astype(np.float32) * quantization.scales.repeat(quantization.block, -1)
    scale, zero_point, axis = (*(quantization or (1, 0)), 0)[:3]
    scale = np.reshape(scale, [-1] + [1] * (array.ndim - axis - 1)) if np.ndim(scale) else scale
    return np.asarray((array.astype(np.float32) - zero_point) * scale, np.float32)


def to_bytes(graph, *, widen_weights=False):
    writer = Writer()
    _write(writer, writer, graph, graph.inputs, widen_weights)
    return writer.to_bytes()


def _write(writer, subgraph, graph, inputs, widen_weights):
    indices = {}

    def index(x):
        if x is not None and x not in indices:
            indices[x] = _tensor(subgraph, x, widen_weights)
        return indices.get(x)

    def field(item):
        if not isinstance(item, Graph):
            return item
        return _write(writer, writer.subgraph(), item, item.parameters, widen_weights)

    subgraph.graph.inputs += map(index, inputs)
    for node in graph.nodes:
        fields = {name: field(item) for name, item in node.attributes.items() if name != "table"}
        table = options(node.attributes["table"], **fields) if "table" in node.attributes else None
        subgraph.op(node.op, *map(index, node.inputs), options=table, outputs=[*map(index, node.outputs)])
    subgraph.output(*map(index, graph.outputs))
    return subgraph.index


def _tensor(subgraph, x, widen_weights):
    kind = kind_of(x)
    if not x.arrays:
        return subgraph.tensor(x.name, (), kind.dtype, kind.quantization)
    first = x.arrays[0]
    if kind.is_variable:
        return subgraph.variable(first.shape, kind.dtype, kind.quantization)
    if kind.meets_floats and widen_weights:
        return subgraph.constant(real_numbers(first, kind.quantization))
    if x.is_constant:
        return subgraph.constant(first, kind.quantization)
    signature = [-1 if size is None else size for size in x.shape]
    return subgraph.tensor(x.name, first.shape, kind.dtype, kind.quantization, shapeSignature=signature)
