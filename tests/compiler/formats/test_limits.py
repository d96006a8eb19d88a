"""Each stated limit refuses a small file that asks for too much, before any of the work is done."""

import tracemalloc

import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema

import nnjit
from tests.nnpackage_writer import as_folder, as_zip, package_files
from tests.onnx_writer import parse, run
from tests.tflite_cases import ints
from tests.tflite_writer import Writer, options, record


def onnx_calls(depth, calls):
    """Each of `depth` functions calls the next one `calls` times."""
    functions = ""
    for level in range(depth):
        callee = f"local.f{level + 1}" if level + 1 < depth else "Neg"
        nodes = " ".join(f"t{i + 1} = {callee}(t{i})" for i in range(calls))
        functions += f'<domain: "local", opset_import: ["local": 1]> f{level} (t0) => (t{calls}) {{{nodes}}}'
    return parse("g (float[2] x) => (float[2] y) { y = local.f0(x) }" + functions)


def tflite_calls(depth, calls):
    writer = Writer()
    for graph in [writer, *(writer.subgraph() for _ in range(depth))]:
        x, is_last = graph.input("x", (2,)), graph.index == depth
        call = options("StableHLOComposite", decompositionSubgraphIndex=graph.index + 1)
        for _ in range(calls):
            x = graph.op("NEG", x) if is_last else graph.op("STABLEHLO_COMPOSITE", x, options=call)
        graph.output(x)
    return writer.to_bytes()


def onnx_input(*shape):
    return parse(f"g (float{list(shape)} x) => (float[] y) {{ y = Identity(x) }}")


def tflite_input(*shape):
    writer = Writer()
    writer.output(writer.input("x", shape))
    return writer.to_bytes()


def onnx_fill(*shape):
    return parse("g (float[1] x) => (float[] y) { t = ConstantOfShape(s) y = Add(x, t) }", s=shape)


def tflite_fill(*shape):
    writer = Writer()
    writer.output(writer.op("ADD", writer.input("x", (1,)), writer.op("FILL", ints(*shape), np.float32(1))))
    return writer.to_bytes()


def onnx_sparse(*shape):
    model = onnx.load_from_string(parse("g (float[1] x) => (float[] y) { y = Add(x, w) }"))
    parts = onnx.numpy_helper.from_array(np.float32([5]), "w"), onnx.numpy_helper.from_array(np.int64([0]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, shape))
    return model.SerializeToString()


def tflite_sparse(*shape):
    writer, levels = Writer(), [record(schema.DimensionMetadataT, denseSize=size) for size in shape]
    sparsity = record(schema.SparsityParametersT, traversalOrder=[*range(len(shape))], dimMetadata=levels)
    weights = writer.tensor(None, shape, data=bytes(4), sparsity=sparsity)
    writer.output(writer.op("ADD", writer.input("x", (1,)), weights))
    return writer.to_bytes()


def refusal(model):
    """The error, and the most memory that was allocated on the way."""
    tracemalloc.start()
    try:
        with pytest.raises(nnjit.Error) as caught:
            nnjit.load(model, ["reference"])
        return caught.value, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("makers", "arguments", "unit"),
    [
        ((onnx_calls, tflite_calls), (70, 1), "levels"),
        ((onnx_calls, tflite_calls), (40, 2), "nodes"),
        ((onnx_input, tflite_input), [1] * 33, "axes"),
        ((onnx_input, tflite_input), [2**31 - 1] * 3, "bytes in one tensor"),
        ((onnx_fill, tflite_fill), [2**20] * 2, "bytes in one tensor"),
        ((onnx_fill, tflite_fill), [2**15] * 2, "bytes in one computed constant"),
        ((onnx_sparse, tflite_sparse), [2**15] * 2, "bytes in one computed constant"),
    ],
    ids=["nesting", "nodes", "rank", "input", "result", "fill", "sparse"],
)
def test_a_model_past_a_limit_is_refused_in_little_memory(makers, arguments, unit):
    for make in makers:
        error, peak = refusal(make(*arguments))
        assert isinstance(error, nnjit.UnsupportedError) and unit in str(error) and "limit" in str(error)
        assert peak < 2**26


@pytest.mark.parametrize("backends", [["reference"], None], ids=["reference", "default"])
@pytest.mark.parametrize("runs_before", [0, 1])
def test_a_size_that_comes_from_data_meets_the_limit_too(backends, runs_before):
    net = nnjit.load(parse("g (float[n] x, int64[2] p) => (float[] y) { y = Pad(x, p) }"), backends)
    for _ in range(runs_before):
        assert net.run([np.float32([7]), np.int64([1, 1])])["y"].tolist() == [0, 7, 0]
    with pytest.raises(nnjit.UnsupportedError, match=r"'Pad_0'.* one tensor") as caught:
        net.run([np.float32([7]), np.int64([2**63 - 1, 2**62])])
    assert isinstance(caught.value, nnjit.InputError)
    assert net.run([np.float32([7]), np.int64([0, 1])])["y"].tolist() == [7, 0]


def test_an_inner_tensor_with_an_open_size_meets_the_limit_too():
    text = "g (float[n] x) => (float[] y) { [wide] t = Pad(x, p) y = ReduceSum(t) }"
    with pytest.raises(nnjit.UnsupportedError, match=r"'wide' needs .* bytes in one tensor"):
        nnjit.load(parse(text, p=[2**62, 2**62])).run(np.float32([7]))


def test_sizes_that_are_only_guessed_do_not_count_against_a_model():
    model = parse("g (float[a, b, c, d, e, f, g] x) => (float[] y) { y = Neg(x) }")
    assert run(model, np.ones([1] * 7, "f"))[0].item() == -1


@pytest.mark.parametrize("make", [onnx_calls, tflite_calls])
def test_nesting_below_the_limit_runs(make):
    assert run(make(63, 1), np.float32([1, -2]))[0].tolist() == [-1, 2]


def test_sparse_indices_do_not_unfold_beyond_their_elements():
    error, peak = refusal(tflite_sparse(2**12, 2**12))
    assert "sparse" in str(error) and peak < 2**26


@pytest.mark.parametrize("name", ["MANIFEST", "run.cfg"])
def test_a_package_s_settings_are_small(tmp_path, name):
    files = package_files(configs=["run.cfg"]) | {"metadata/run.cfg": b""}
    files[f"metadata/{name}"] += b" " * (2**20 + 1)
    for package in (as_zip(files), as_folder(files, tmp_path)):
        with pytest.raises(nnjit.UnsupportedError, match="manifest or configuration"):
            nnjit.load(package)
