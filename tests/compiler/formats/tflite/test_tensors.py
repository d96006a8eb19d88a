"""The ways in which a file stores constants."""

import struct

import numpy as np
import pytest

import nnjit
from nnjit.compiler.formats.detect import open_model
from nnjit.compiler.formats.tracing import Example, trace
from nnjit.compiler.optimize.weights import block_weights
from tests.litert import litert
from tests.tflite_cases import Held, case, f, ints, reals, weights
from tests.tflite_rare_cases import blockwise
from tests.tflite_writer import Writer, options, record, schema


def constant_model(**tensor):
    writer = Writer()
    writer.output(writer.tensor("y", **tensor))
    return writer


def content(writer):
    return open_model(writer.to_bytes()).subgraph.outputs[0].content


def level(size=0, segments=None, indices=None, kind="Int32Vector"):
    if segments is None:
        return record(schema.DimensionMetadataT, denseSize=size)
    tag, vector = getattr(schema.SparseIndexVector, kind), getattr(schema, f"{kind}T")
    fields = {
        "arraySegments": record(vector, values=segments),
        "arrayIndices": record(vector, values=indices),
    }
    return record(schema.DimensionMetadataT, format=1, arraySegmentsType=tag, arrayIndicesType=tag, **fields)


def sparse_model(count, order, levels, blocks=()):
    writer = Writer()
    sparsity = record(
        schema.SparsityParametersT, traversalOrder=order, blockMap=[*blocks], dimMetadata=levels
    )
    w = writer.tensor(None, (4, 6), data=np.arange(1, count + 1, dtype="f").tobytes(), sparsity=sparsity)
    writer.output(writer.op("ADD", writer.input("x", (4, 6)), writer.op("DENSIFY", w, shape=(4, 6))))
    return writer


@pytest.mark.parametrize(
    "layout",
    [
        (5, [0, 1], [level(4), level(0, [0, 2, 2, 3, 5], [0, 5, 3, 1, 2], "Uint8Vector")]),
        (3, [1, 0], [level(0, [0, 2], [1, 4], "Uint16Vector"), level(0, [0, 1, 3], [2, 0, 3])]),
        (12, [0, 1, 2, 3], [level(2), level(0, [0, 1, 2], [1, 0]), level(2), level(3)], [0, 1]),
        (6, [0, 1, 2], [level(4), level(0, [0, 1, 1, 3, 3], [2, 0, 1]), level(2)], [1]),
    ],
    ids=["rows", "columns", "blocks", "runs"],
)
def test_sparse_weights_match_litert(load, layout):
    writer, x = sparse_model(*layout), reals(4, 6)
    np.testing.assert_array_equal(*load(writer).run(x).values(), *litert(writer.to_bytes())([x]))


@pytest.mark.parametrize(
    ("count", "segments", "indices"),
    [
        (2, [0, 1, 1, 1, 2], [0, 6]),
        (2, [0, 2, 1, 1, 2], [0, 1]),
        (2, [0, 2], [0, 1]),
        (1, [0, 2, 2, 2, 2], [0, 1]),
    ],
    ids=["index outside", "segments fall", "segments short", "elements short"],
)
def test_damaged_sparse_weights_are_refused(count, segments, indices):
    with pytest.raises(nnjit.ModelError, match="sparse"):
        nnjit.load(sparse_model(count, [0, 1], [level(4), level(0, segments, indices)]).to_bytes())


@pytest.mark.parametrize(
    ("dtype", "expected"), [("int4", [-8, 7, 1]), ("uint4", [8, 7, 1]), ("int2", [0, -2, -1])]
)
def test_narrow_integers_begin_at_the_low_bits(dtype, expected):
    assert content(constant_model(shape=(3,), dtype=dtype, data=b"\x78\x01")).astype(int).tolist() == expected


def test_strings():
    data = struct.pack("<4i", 2, 16, 18, 18) + "é".encode()
    assert content(constant_model(shape=(2,), dtype="string", data=data)).tolist() == ["é", ""]


def test_int4_weights_multiply(load):
    writer, x = Writer(), reals(3, 2)
    w = writer.tensor(None, (2, 2), "int4", ([0.5, 0.25], 0, 0), b"\x78\x1f")
    writer.output(writer.op("FULLY_CONNECTED", writer.input("x", (3, 2)), w, None))
    np.testing.assert_allclose(*load(writer).run(x).values(), x @ [[-4, -0.25], [3.5, 0.25]], atol=1e-6)


def test_blockwise_weights_stay_narrow():
    x, w = f(2, 256), blockwise((96, 256), "int4", 32)
    data = case("FULLY_CONNECTED", x, w, None, o=options("FullyConnected")).writer().to_bytes()
    exact = w.array.astype(np.float32) * w.quantization.scales.astype(np.float32).repeat(32, 1)
    np.testing.assert_allclose(nnjit.load(data).run(x.array)["y0"], x.array @ exact.T, 1e-5, 1e-5)
    (product,) = trace(open_model(data).emit, {"x0": Example(x.array.dtype, (2, 256))}, ["y0"]).graph.nodes
    assert block_weights(product.inputs[1]).scales.shape == (8, 96)


@pytest.mark.parametrize("stored", ["int8", "uint8", "float16"])
def test_narrow_weights_meet_float_activations(load, stored):
    """The first dynamic-range converter labelled its signed weights uint8."""
    x, w = f(3, 8), weights(5, 8)
    exact = w.array * np.float32(w.quantization[0])
    if stored == "float16":
        held = exact = exact.astype(np.float16)
    else:
        held = Held(w.array.view(stored), w.quantization)
    net = load(case("FULLY_CONNECTED", x, held, None, o=options("FullyConnected")).writer())
    np.testing.assert_allclose(net.run(x.array)["y0"], x.array @ exact.T, 1e-5, 1e-6)


def test_buffers_may_follow_the_flatbuffer():
    writer, w = Writer(), reals(4)
    writer.output(writer.op("ADD", writer.input("x", (4,)), w, name="y"))
    writer.model.buffers[1] = record(schema.BufferT, offset=1001, size=w.nbytes)
    data = writer.to_bytes().ljust(1001, b"\0") + w.tobytes()
    np.testing.assert_array_equal(nnjit.load(data).run(w)["y"], 2 * w)
    with pytest.raises(nnjit.ModelError, match="truncated"):
        nnjit.load(data[:-1])


@pytest.mark.parametrize(
    ("tensor", "problem"),
    [
        ({"shape": (3,), "data": bytes(8)}, "needs 12 bytes, but its buffer has 8"),
        ({"shape": (2**31 - 1,) * 3, "data": bytes(8)}, "but its buffer has 8"),
        ({"shape": (-2, -1), "data": bytes(8)}, "has the shape"),
        ({"shape": (2,)}, "read before anything writes it"),
        ({"shape": (1,), "dtype": "int8", "quantization": (np.nan, 0), "data": b"1"}, "invalid scale"),
        (
            {"shape": (2,), "dtype": "string", "data": struct.pack("<4i", 2, 16, 99, 18)},
            "does not hold 2 strings",
        ),
    ],
)
def test_a_damaged_constant_is_refused(tensor, problem):
    with pytest.raises(nnjit.ModelError, match=problem):
        nnjit.load(constant_model(**tensor).to_bytes())


def test_a_huge_computed_tensor_is_refused():
    with pytest.raises(nnjit.UnsupportedError, match=r"FILL_0.*limit"):
        nnjit.load(case("FILL", ints(2**30, 2**30), f()).writer().to_bytes())
