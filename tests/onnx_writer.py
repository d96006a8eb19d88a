"""Small ONNX models for tests, and ONNX Runtime as their judge."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import nnjit
from nnjit.compiler.formats.onnx import OnnxModel
from nnjit.compiler.formats.tracing import Example, trace


def parse(text, opset=21, **constants):
    """A model from ONNX's text syntax: a graph, then any functions. `constants` become initializers."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()
    )
    return model.SerializeToString()


def single(op, inputs, outputs=1, version=21, fed=(0,), **attributes):
    """A model of one node, and its feed. The inputs at the positions `fed` are fed; `None` is left out."""
    domain, _, name = op.rpartition(".")
    names = [f"x{i}" if x is not None else "" for i, x in enumerate(inputs)]
    arrays = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    feed = {names[i]: arrays.pop(names[i]) for i in fed if names[i]}
    results = [
        f"y{i}" if i is not None else "" for i in (range(outputs) if isinstance(outputs, int) else outputs)
    ]
    graph = helper.make_graph(
        [helper.make_node(name, names, results, domain=domain, **attributes)],
        name,
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for n, x in feed.items()
        ],
        [helper.make_empty_tensor_value_info(result) for result in results if result],
        [numpy_helper.from_array(x, name) for name, x in arrays.items()],
    )
    opsets = [helper.make_opsetid("", version), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString(), feed


def peer(model, *, optimized=False):
    """ONNX Runtime's session. Without VNNI, its uint8 × int8 sums saturate unless it is `optimized`."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.add_session_config_entry("session.x64quantprecision", "1")
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options)


def run(model, feed, **options):
    with nnjit.load(model, **{"backends": ["reference"], **options}) as net:
        return list(net.run(feed).values())


def assert_like_peer(model, *feeds, backends=("reference",), compiles_once=False):
    """Floats agree to rounding, and 8-bit integers within a step."""
    judge = peer(model)
    with nnjit.load(model, backends=list(backends)) as net:
        assert net.variants or not compiles_once, "the build waits for the first run"
        for feed in feeds:
            _assert_alike([*net.run(feed).values()], judge.run(None, feed))
        assert len(net.variants) == 1 or not compiles_once, [variant.guards for variant in net.variants]


def _assert_alike(actual, expected):
    if isinstance(expected, list):
        assert isinstance(actual, list)
        for pair in zip(actual, expected, strict=True):
            _assert_alike(*pair)
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    step = 1 if expected.dtype in (np.int8, np.uint8) else 1e-5
    np.testing.assert_allclose(np.float64(actual), np.float64(expected), 1e-4, step)


def traced(model, **feed):
    """The imported graph, with a symbol for each axis that the file leaves open."""
    parsed = OnnxModel(model)
    examples = {}
    for info in parsed.inputs:
        x = np.asarray(feed[info.name])
        dynamic_axes = frozenset(axis for axis, size in enumerate(info.shape) if size is None)
        examples[info.name] = Example(x.dtype, x.shape, dynamic_axes, content=x)
    return trace(parsed.emit, examples, [info.name for info in parsed.outputs])


def distance(actual, expected):
    """The relative L2 error."""
    assert np.shape(actual) == np.shape(expected)
    expected = np.asarray(expected, np.float64)
    return np.linalg.norm(np.asarray(actual, np.float64) - expected) / (np.linalg.norm(expected) or 1)
