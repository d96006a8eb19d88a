"""A file as a whole: names, signatures, open shapes, state and damage."""

import struct

import numpy as np
import pytest

import nnjit
from nnjit.compiler.formats.detect import open_model
from tests.litert import litert
from tests.tflite_cases import Fed, case, f, ints, lstm_operands, one, q, reals
from tests.tflite_writer import SAME, TANH, Writer, custom_options, options

SCATTER_ALONG_NO_AXIS = options("StablehloScatter", insertedWindowDims=[7], updateComputationSubgraphIndex=1)


def test_tensors_report_what_the_file_declares():
    writer = Writer()
    x = writer.input("x", (None, 3), "int8", (0.5, -1))
    writer.output(writer.op("DEQUANTIZE", x, name="y", shape=(None, 3), quantization=(0.5, -1)))
    net = nnjit.load(writer.to_bytes())
    (x,), (y,) = net.inputs, net.outputs
    assert (x.name, x.shape, x.dtype, x.index) == ("x", (None, 3), np.int8, 0)
    assert (x.quantization.scale, x.quantization.zero_point, x.quantization.axis) == (0.5, -1, None)
    assert (y.name, y.shape, y.dtype, y.index, y.quantization) == ("y", (None, 3), np.float32, 1, None)


def test_missing_and_repeated_names_become_unique(load):
    writer = Writer()
    inner = writer.op("NEG", writer.op("ABS", writer.input("", (1,)), name="y"), name="y")
    writer.output(inner)
    net = load(writer)
    assert [info.name for info in (*net.inputs, *net.outputs)] == ["tensor_0", "y"]
    assert net.run(np.float32([-2]), outputs=["y#1", "y"]) == {"y#1": 2, "y": -2}


def test_a_signature_picks_a_subgraph(load):
    writer = Writer()
    for key, op, subgraph in [("negate", "NEG", writer), ("square", "SQUARE", writer.subgraph())]:
        x = subgraph.input(f"{key}_x:0", (1,))
        subgraph.output(y := subgraph.op(op, x, name=f"{key}_y:0"))
        writer.signature(key, subgraph, {"x": x}, {"y": y})
    assert load(writer).run(np.float32([3])) == {"negate_y:0": -3}
    net = load(writer, signature="square")
    assert net.run(np.float32([3])) == {"square_y:0": 9}
    expected = {"subgraph": 1, "inputs": {"x": "square_x:0"}, "outputs": {"y": "square_y:0"}}
    assert net.metadata["signatures"]["square"] == expected
    with pytest.raises(nnjit.InputError, match="no signature 'cube'; it has 'negate', 'square'"):
        load(writer, signature="cube")


def decoder(shape):
    """Strides down and resizes back up, with the shape arithmetic that the converter writes."""
    writer = Writer()
    x = writer.input("x", shape)
    o = options("Conv2D", padding=SAME, strideH=2, strideW=2)
    small = writer.op("CONV_2D", x, reals(2, 3, 3, 2), reals(2), options=o, shape=(9, 9, 9, 9))
    sizes = writer.op("SHAPE", x, options=options("Shape", outType=2), dtype="int32", shape=(4,))
    space = writer.op("STRIDED_SLICE", sizes, ints(1), ints(3), ints(1), dtype="int32", shape=(2,))
    large = writer.op(
        "RESIZE_BILINEAR", small, space, options=options("ResizeBilinear", halfPixelCenters=True)
    )
    writer.output(writer.op("ADD", large, x, name="y"))
    return writer


def test_dynamic_axes_follow_the_input(load):
    writer = decoder((None, None, None, 2))
    net, judge = load(writer), litert(writer.to_bytes())
    for x in (reals(1, 6, 9, 2), reals(2, 7, 4, 2)):
        np.testing.assert_allclose(net.run(x)["y"], *judge([x]), 1e-5, 1e-5)


def test_a_fixed_input_can_be_resized(load):
    writer, x = decoder((1, 4, 4, 2)), reals(2, 5, 8, 2)
    with load(writer).execution() as execution:
        execution.set_input_shape(0, x.shape)
        execution.set_input(0, x)
        np.testing.assert_allclose(execution.run()["y"], *litert(writer.to_bytes())([x]), 1e-5, 1e-5)


def test_state_belongs_to_an_execution(load):
    lstm = case("LSTM", *lstm_operands(f(2, 3), 2), o=options("LSTM", fusedActivationFunction=TANH))
    net = load(lstm.writer())
    with net.execution() as execution:
        execution.set_input(0, *lstm.inputs)
        first = execution.run()["y0"].copy()
        assert not np.allclose(execution.run()["y0"], first)
        np.testing.assert_array_equal(net.run(lstm.inputs)["y0"], first)
        execution.reset()
        np.testing.assert_array_equal(execution.run()["y0"], first)


def test_all_missing_operators_are_listed_together():
    writer = Writer()
    x = writer.op("STABLEHLO_SORT", writer.input("x", (4,)), dtype="variant")
    x = writer.op("Flex\x1b[2J", writer.op("STABLEHLO_SORT", x))
    body, o = writer.subgraph(), options("StablehloScatter", updateComputationSubgraphIndex=1)
    body.output(body.op("STABLEHLO_CBRT", body.variable(())))
    x = writer.op("STABLEHLO_SCATTER", x, x, x, options=o)
    o = options("FullyConnected", quantSpec=custom_options(spec="int1")["customOptions"])
    writer.output(writer.op("FULLY_CONNECTED", x, x, options=o))
    with pytest.raises(nnjit.UnsupportedError) as caught:
        nnjit.load(writer.to_bytes())
    message = " ".join(str(caught.value).split())
    assert "needs 7 things" in message and "STABLEHLO_SORT 2 nodes, first 'STABLEHLO_SORT_0'" in message
    for need in ("variant", "STABLEHLO_CBRT", "STABLEHLO_SCATTER with a body", "quant_spec 'int1'", "inner"):
        assert need in message
    assert "\x1b" not in message


def test_complex_numbers_inside_a_model_compile():
    writer, x = Writer(), reals(3, 4)
    z = writer.op("CAST", writer.input("x", (3, 4)), dtype="complex64")
    z = writer.op(
        "RESHAPE",
        writer.op("MUL", z, np.complex64([1j, 2, 3 + 4j, 0]), dtype="complex64"),
        ints(12),
        dtype="complex64",
    )
    writer.output(writer.op("COMPLEX_ABS", z, name="y"))
    net = nnjit.load(writer.to_bytes())
    assert {entry.backend for entry in net.placement} == {"cpu"}
    np.testing.assert_allclose(net.run(x)["y"], abs(x * [1, 2, 5, 0]).ravel(), 1e-6)


@pytest.mark.parametrize("name", ["SUM", "REDUCE_MAX"])
def test_complex_numbers_are_not_reduced(name):
    writer = Writer()
    z = writer.op("CAST", writer.input("x", (3, 4)), dtype="complex64")
    writer.output(writer.op(name, z, ints(1), dtype="float32", name="y"))
    with pytest.raises(nnjit.ModelError, match="not defined for complex64"):
        nnjit.load(writer.to_bytes())


def test_random_numbers_without_a_seed_are_fresh_in_each_run():
    draw = case("RANDOM_UNIFORM", Fed(ints(4000)), o=options("Random"), out="float32")
    net = nnjit.load(draw.writer().to_bytes())
    first, second = (net.run(draw.inputs)["y0"] for _ in range(2))
    assert (first != second).mean() > 0.99
    np.testing.assert_allclose(np.sort(first), np.linspace(0, 1, 4000), atol=0.06)


@pytest.mark.parametrize("kind", ["SUM", "MAX"])
def test_a_segment_id_out_of_range_is_an_error(kind):
    segments = case(f"UNSORTED_SEGMENT_{kind}", f(2), Fed(ints(0, 3)), one(3))
    with pytest.raises(nnjit.InputError, match="out of range"):
        nnjit.load(segments.writer().to_bytes()).run(segments.inputs)


@pytest.mark.parametrize(
    ("case", "problem"),
    [
        (case("ADD", f(2)), r"input 1 \(b\) is missing"),
        (case("NEG", f(2), f(2)), "at most 1 inputs"),
        (case("NEG", f(2), count=2), "gives 1 outputs"),
        (case("NEG", f(2), out="int32"), "gives float32, but 'y0' is int32"),
        (case("ADD", f(2), f(3)), "cannot broadcast"),
        (case("CONV_2D", f(1, 4, 4, 2), reals(3, 1, 1, 2), o=options("Conv2D")), "not a valid window"),
        (case("QUANTIZE", f(2), out="int8", q=([0.0, 1.0], 0)), "a scale of 0"),
        (case("QUANTIZE", f(2), out="int8", q=(1.0, 200)), "zero point is outside int8"),
        (case("QUANTIZE", f(2), out="int8", q=([1.0, 1.0, 1.0], 0)), "cannot broadcast"),
        (case("TRANSPOSE", q(2, 3), ints(0, 0)), "does not permute"),
        (case("SLICE", f(4), ints(3), ints(2)), "leave"),
        (case("SPLIT", one(0), f(5), count=2), "cannot split"),
        (case("GATHER", f(4), one(4)), "out of range"),
        (case("STABLEHLO_SCATTER", f(4), ints(0), f(), o=SCATTER_ALONG_NO_AXIS, body=""), "the rank of"),
    ],
    ids=lambda item: getattr(item, "label", ""),
)
def test_an_inconsistent_node_is_named(case, problem):
    with pytest.raises(nnjit.ModelError, match=f"{case.op}_0.*{problem}"):
        nnjit.load(case.writer().to_bytes())


def test_a_cycle_is_refused():
    writer = Writer()
    y = writer.tensor("y", (2,))
    writer.output(*writer.op("ADD", writer.input("x", (2,)), y, outputs=[y]))
    with pytest.raises(nnjit.ModelError, match="'y' is read before anything writes it"):
        nnjit.load(writer.to_bytes())


def test_every_truncation_is_refused():
    data = decoder((1, 4, 4, 2)).to_bytes()
    for length in range(8, len(data) - 8, 7):
        with pytest.raises(nnjit.ModelError, match="truncated or damaged"):
            open_model(data[:length])


def test_shared_tables_cannot_unfold_without_bound():
    """Every subgraph is one table, and so is each of its tensors: a million tensors in 8 KB."""
    count, empty_table = 1000, struct.pack("<HHi", 4, 4, 4)

    def table_of_copies(slot, following):
        vtable = struct.pack("<6H", 12, 8, *(4 * (i == slot) for i in range(4)))
        jumps = (4 * (count - i) + following for i in range(count))
        return vtable + struct.pack(f"<iII{count}I", 12, 4, count, *jumps)

    data = struct.pack("<I4s", 20, b"TFL3") + table_of_copies(2, 12) + table_of_copies(0, 4) + empty_table
    with pytest.raises(nnjit.ModelError, match="unfold"):
        open_model(data)


def test_index_vectors_of_one_item_need_no_axis():
    """LiteRT reads past the indices' shape in this form, so it is no judge."""
    x, rows = f(5, 3), Fed(ints(4, 0, 9))
    fields = {"offsetDims": [1], "collapsedSliceDims": [0], "startIndexMap": [0], "sliceSizes": [1, 3]}
    lookup = case("STABLEHLO_GATHER", x, rows, o=options("StablehloGather", indexVectorDim=1, **fields))
    np.testing.assert_array_equal(
        nnjit.load(lookup.writer().to_bytes()).run(lookup.inputs)["y0"], x.array[[4, 0, 4]]
    )
