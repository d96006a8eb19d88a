"""From the driver's graph to an ONNX model."""

import numpy as np
from onnx import helper, numpy_helper

from tests.random_graphs.graph import Graph

_OPSET = 23


def element_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def to_model(graph):
    inputs = [_info(x, _named_sizes(x)) for x in graph.inputs]
    outputs = [helper.make_empty_tensor_value_info(y.name) for y in graph.outputs]
    constants = [numpy_helper.from_array(x.arrays[0], x.name) for x in graph.constants]
    main = helper.make_graph(map(_node, graph.nodes), "main", inputs, outputs, constants)
    return helper.make_model(main, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=11)


def _node(node):
    inputs = [x.name if x else "" for x in node.inputs]
    attributes = {key: _subgraph(x) if isinstance(x, Graph) else x for key, x in node.attributes.items()}
    outputs = [y.name for y in node.outputs]
    return helper.make_node(node.op, inputs, outputs, name=outputs[0], **attributes)


def _subgraph(graph):
    """Only ranks are declared, since sizes may change from trip to trip."""
    inputs, outputs = (
        [_info(x, [None] * x.rank) for x in ends] for ends in (graph.parameters, graph.outputs)
    )
    return helper.make_graph(map(_node, graph.nodes), "body", inputs, outputs)


def _named_sizes(x):
    """Return the shape, in which dynamic axes share a name if their sizes are equal in every run."""
    return ["n" + "_".join(map(str, x.sizes(axis))) if n is None else n for axis, n in enumerate(x.shape)]


def _info(x, shape):
    return helper.make_tensor_value_info(x.name, element_type(x.dtype), shape)
