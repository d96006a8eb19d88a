"""More models of one TFLite operator: those that few models use."""

import ml_dtypes
import numpy as np

from tests.tflite_cases import (
    Fed,
    Held,
    State,
    b,
    case,
    f,
    i,
    integers,
    ints,
    lstm_operands,
    one,
    q,
    reals,
    weights,
)
from tests.tflite_writer import RELU, RELU6, SAME, TANH, VALID, Blockwise, custom_options, options

_SIGN_BIT = 5


def c(*shape, dtype="complex64"):
    return Fed(np.asarray(reals(*shape) + 1j * reals(*shape), dtype))


def longs(*items):
    return np.array(items, np.int64)


def _conversions():
    extremes = Fed(np.float32([-np.inf, -3e9, -4e4, -129.5, -0.9, 1.9, 255.5, 256, 4e4, 2**31, np.inf]))
    for dtype in ("uint8", "int32", "int64"):
        yield case("CAST", extremes, out=dtype, label=f"saturates-{dtype}")
    yield case("CAST", Fed(np.float32([np.nan, 2**31 - 128])), out="int32", label="nan")
    yield case("BITCAST", f(2, 3), out="int32")
    yield case("BITCAST", Fed(integers(2, 3, dtype="int64")), out="uint16", label="narrower")
    yield case("BITCAST", Fed(reals(3, 1).view("int8")), out="float32", label="wider")
    yield case("BITCAST", c(3), out="int32", label="complex")
    for low, high in [(-1.3, 1.1), (0.2, 1.5)]:
        yield case("FAKE_QUANT", f(50), o=options("FakeQuant", min=low, max=high, numBits=5), label=str(low))
    yield case("NumericVerify", q(9), f(9), o=custom_options(tolerance=0.0), out="float32")
    edges = options("Bucketize", boundaries=[-1.0, 0.0, 2.0])
    yield case("BUCKETIZE", Fed(np.float32([[-2, -1, 0], [1.5, 2, np.nan]])), o=edges, out="int32")
    yield case("BUCKETIZE", i(9, dtype="int64"), o=edges, out="int32", label="int64")


def _complex_numbers():
    for op in ("REAL", "IMAG", "COMPLEX_ABS"):
        yield case(op, c(3, 4), out="float32")
    yield case("COMPLEX_ABS", c(dtype="complex128"), out="float64", label="complex128")
    yield case(
        "COMPLEX_ABS",
        Fed(np.complex64([0, 3e30 + 4e30j, complex(np.inf, np.inf)])),
        out="float32",
        label="far",
    )
    yield case("MUL", c(3, 4), c(4).array, label="complex")
    yield case("CAST", c(5), out="int32", label="from-complex")
    yield case("CAST", i(5), out="complex64", label="to-complex")
    yield case("CAST", c(5), label="complex")
    yield case("RESHAPE", c(3, 4), ints(2, -1), label="complex")
    yield case("RFFT2D", f(2, 5, 11), ints(4, 16), out="complex64")
    yield case("RFFT2D", f(3, 1, 9), Fed(ints(1, 8)), out="complex64", label="one-axis")
    yield case("RFFT2D", f(3, 4), ints(8, 4), out="complex64", label="taller")


def _signals():
    for squared in (False, True):
        o = custom_options(window_size=12, stride=5, magnitude_squared=squared)
        yield case("AudioSpectrogram", f(43, 2), o=o, label=str(squared))
    yield case("AudioSpectrogram", f(11, 1), o=o, label="short")
    limits = {"lower_frequency_limit": 20.5, "upper_frequency_limit": 4000.0}
    o = custom_options(**limits, filterbank_channel_count=20, dct_coefficient_count=7)
    yield case("Mfcc", f(2, 3, 129, low=0), ints(16000), o=o)
    for size in (8, 256):
        o = custom_options(hadamard_size=size, random_binary_vector=[1, -1] * (size // 2))
        yield case("aeq.hadamard_rotation", f(3, 2 * size), o=o, label=str(size), shapes=[(3, 2 * size)])


def _random_numbers():
    seeded = options("Random", seed=-7, seed2=2**40 + 3)
    yield case("RANDOM_UNIFORM", Fed(ints(3, 5)), o=seeded, out="float32")
    yield case("RANDOM_STANDARD_NORMAL", Fed(ints(2, 7)), o=seeded, out="float32")
    yield case(
        "MULTINOMIAL", Fed(np.float32([[0, 1, -np.inf, 2], [3, np.nan, 3, 2]])), one(9), o=seeded, out="int64"
    )
    for algorithm, length, dtype in [(0, 2, "uint32"), (1, 3, "int64"), (2, 2, "int32"), (2, 2, "uint64")]:
        state = Fed(np.uint64([2**63 + 5, 2**32 - 2, 2**50][:length]))
        o, label = options("StablehloRngBitGenerator", algorithm=algorithm), f"{algorithm}-{dtype}"
        shapes = (length,), (3, 3)
        yield case(
            "STABLEHLO_RNG_BIT_GENERATOR", state, o=o, out=["uint64", dtype], shapes=shapes, label=label
        )


def _selections():
    corners = reals(60, 2, low=0, high=1)
    boxes = Fed(np.concatenate([corners, corners + reals(60, 2, low=-0.6, high=0.6)], 1))
    scores, overlap, least = f(60, low=0, high=1), one(0.3, "f"), one(0.2, "f")
    yield case("NON_MAX_SUPPRESSION_V4", boxes, scores, one(7), overlap, least, out=["int32"] * 2)
    operands = boxes, scores, Fed(one(70)), Fed(overlap), Fed(least)
    for sigma in (0, 0.1):
        out = ["int32", "float32", "int32"]
        yield case("NON_MAX_SUPPRESSION_V5", *operands, one(sigma, "f"), out=out, label=str(sigma))
    touching = Fed(np.float32([[0, 0, 1, 2], [0, 0, 1, 1], [1, 1, 3, 3], [2, 2, 1, 1]]))
    operands = touching, np.float32([4, 3, 2, 1]), one(4), one(0.5, "f"), one(0, "f")
    yield case("NON_MAX_SUPPRESSION_V4", *operands, out=["int32"] * 2, label="ties")
    yield case("UNIQUE", i(20), o=options("Unique", idxOutType=4), out=["int32", "int64"])
    o = options("ReverseSequence", seqDim=0, batchDim=2)
    yield case("REVERSE_SEQUENCE", f(5, 2, 3), Fed(ints(5, 0, 3)), o=o)
    yield case("MATRIX_DIAG", f(2, 3))
    yield case("MATRIX_SET_DIAG", f(2, 4, 3), f(2, 3))
    yield case("MATRIX_SET_DIAG", i(2, 4), i(2), label="wide")


def _ties():
    """Some positions lie exactly between two pixels, and float32 rounds them to either side."""
    for flags in ([], ["halfPixelCenters"], ["alignCorners"], ["alignCorners", "halfPixelCenters"]):
        o = options("ResizeNearestNeighbor", **dict.fromkeys(flags, True))
        for old, new in [((26, 16), (22, 13)), ((2, 14), (82, 47))]:
            yield case(
                "RESIZE_NEAREST_NEIGHBOR",
                f(1, *old, 1),
                ints(*new),
                o=o,
                label="-".join([*flags, str(old[0])]),
            )


def _segments():
    yield case("SEGMENT_SUM", f(5, 3), Fed(ints(0, 0, 1, 2, 2)))
    for kind in ("SUM", "PROD", "MAX", "MIN"):
        yield case(f"UNSORTED_SEGMENT_{kind}", f(2, 3, 2), Fed(ints([3, -2, 0], [0, 3, 1])), one(5))
    yield case("UNSORTED_SEGMENT_MAX", i(4), Fed(ints(2, 0, 2, -1)), ints(3), label="int32")
    places = Fed(ints([0, 0, 0], [0, 0, 1], [1, 1, 0], [2, 0, 0], [2, 0, 1]))
    for combiner in range(3):
        operands = i(5, low=0, high=6), places, ints(3, 2, 2), f(5, low=0.5), reals(6, 2, 3)
        o = options("EmbeddingLookupSparse", combiner=combiner)
        yield case("EMBEDDING_LOOKUP_SPARSE", *operands, o=o, out="float32", label=str(combiner))
    yield case("SPARSE_TO_DENSE", Fed(ints([0, 2], [2, 1])), ints(3, 4), f(2), one(7, "f"), out="float32")
    yield case(
        "SPARSE_TO_DENSE", Fed(longs(3, 1)), Fed(longs(5)), one(2), one(-1), out="int32", label="one-value"
    )


def _text():
    for every in (False, True):
        o = options("SkipGram", ngramSize=3, maxSkipSize=1, includeAllNgrams=every)
        yield case(
            "SKIP_GRAM", Fed(np.array(["the quick  brown\tfox jumps über "], object)), o=o, label=str(every)
        )
    for length in (1, 4, 12, 13, 28, 29, 60, 61, 124, 150):  # Each side of each of FarmHash's lengths.
        rows, o = Fed(integers(3, length, dtype="uint8")), options("LSHProjection", type=2)
        yield case("LSH_PROJECTION", reals(4, 8), rows, o=o, out="int32", label=str(length))
    yield case("LSH_PROJECTION", reals(3, 4), i(5), f(5), o=options("LSHProjection", type=1), label="sparse")


def _stablehlo():
    for op in ("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM"):
        yield case(f"STABLEHLO_{op}", f(2, 3), f(2, 3))
        yield case(f"STABLEHLO_{op}", b(9), b(9), label="bool")
    yield case("STABLEHLO_AND", i(9), i(9))
    yield case("STABLEHLO_SHIFT_LEFT", i(9), i(9, low=0, high=20))
    o = options(
        "StablehloPad", edgePaddingLow=[2, -2, 0], edgePaddingHigh=[-1, 1, 0], interiorPadding=[0, 2, 1]
    )
    yield case("STABLEHLO_PAD", f(2, 3, 2), f(), o=o)
    yield case("DILATE", i(2, 3), ints(3, 2), one(7))
    for function, x in enumerate([f(5, 8), f(5, 8), i(5, 8), i(5, 8), b(5, 8), b(5, 8)], 1):
        operands = x, one(function % 2, x.array.dtype), longs(2, 3), longs(1, 2), longs(2, 1)
        yield case(
            "REDUCE_WINDOW",
            *operands,
            o=options("ReduceWindow", reduceFunction=function),
            label=str(function),
        )
    window = {"windowDimensions": [1, 3, 2], "windowStrides": [2, 2, 1], "windowDilations": [1, 1, 2]}
    o = options(
        "StablehloReduceWindow",
        **window,
        baseDilations=[1, 2, 1],
        padding=[0, 0, 2, -1, 1, 1],
        bodySubgraphIndex=1,
    )
    for body in ("STABLEHLO_ADD", "STABLEHLO_MAXIMUM"):
        yield case("STABLEHLO_REDUCE_WINDOW", f(3, 5, 4), one(0.5, "f"), o=o, body=body, label=body)
    for label, indices, vector_axis, window_axes, collapsed, indexed, window in [
        ("rows", (6, 1), 1, [1, 2], [0], [0], [1, 4, 3]),
        ("windows", (2, 2, 3), 1, [0, 3], [1], [2, 1], [4, 1, 2]),
        ("elements", (7, 3), 1, [], [0, 1, 2], [1, 2, 0], [1, 1, 1]),
    ]:
        starts = i(*indices, low=-1, high=6)
        o = options(
            "StablehloGather", offsetDims=window_axes, collapsedSliceDims=collapsed, startIndexMap=indexed,
            indexVectorDim=vector_axis, sliceSizes=window,
        )  # fmt: skip
        shape = {"rows": (6, 4, 3), "windows": (4, 2, 3, 2), "elements": (7,)}[label]
        yield case("STABLEHLO_GATHER", f(5, 4, 3), starts, o=o, shapes=[shape], label=label)
        o = options(
            "StablehloScatter", updateWindowDims=window_axes, insertedWindowDims=collapsed,
            scatterDimsToOperandDims=indexed, indexVectorDim=vector_axis, updateComputationSubgraphIndex=1,
        )  # fmt: skip
        body = {"rows": "", "windows": "STABLEHLO_ADD", "elements": "STABLEHLO_MAXIMUM"}[label]
        yield case("STABLEHLO_SCATTER", f(5, 4, 3), starts, f(*shape), o=o, body=body, label=label)


def _products():
    for padding, space in [(SAME, (5, 3, 8)), (VALID, (6, 7, 9))]:
        o = options(
            "Conv3D",
            padding=padding,
            strideD=2,
            strideH=1,
            strideW=2,
            dilationHFactor=2,
            fusedActivationFunction=RELU6,
        )
        operands = ints(1, *space, 4), reals(2, 3, 3, 4, 2), f(1, 3, 3, 4, 2), reals(4)
        yield case("CONV_3D_TRANSPOSE", *operands, o=o, label=str(padding))
    yield case("BATCH_MATMUL", q(2, 3, 4), q(2, 4, 5), o=options("BatchMatMul"), out="int32", label="sums")
    yield case("QUANTIZE", Fed(integers(9, low=-9999, high=9999), (1e-4, 0)), out="int8", q=(0.01, 3))
    operands = q(4, 32, dtype="uint8", zero=128), Held(integers(8, 32, dtype="uint8", low=1), (0.004, 128))
    bias, out = Held(integers(8, low=-999, high=999), (8e-5, 0)), [("int16", (1e-3, 0)), ("uint8", None)]
    o, shapes = options("FullyConnected", weightsFormat=1), [(4, 8), (4, 32)]
    yield case("FULLY_CONNECTED", *operands, bias, o=o, out=out, shapes=shapes, steps=1, label="shuffled")


def blockwise(shape, dtype, block, *, zero_points=None):
    limits = ml_dtypes.iinfo(dtype)
    codes = integers(*shape, low=limits.min, high=limits.max + 1).astype(dtype)
    sides = block if isinstance(block, tuple) else (1, block)
    counts = [size // side for size, side in zip(shape, sides, strict=True)]
    zeros = zero_points and reals(*counts).astype(zero_points)
    return Held(codes, Blockwise(block, reals(*counts, low=0.01, high=0.03).astype(np.float16), zeros))


def _blocks():
    for block, zero_points in [(32, None), ((2, 8), "int32"), ((1, 16), "float32")]:
        table = blockwise((6, 64), "int4", block, zero_points=zero_points)
        yield case(
            "EMBEDDING_LOOKUP", i(4, low=0, high=6), table, out="float32", label=f"blocks-{zero_points}"
        )
    table = Held(table.array, Blockwise((1, 2**31 - 1), reals(6, 1).astype("bfloat16")))
    yield case("EMBEDDING_LOOKUP", i(4, low=0, high=6), table, out="float32", label="blocks-whole")
    codes = blockwise((4, 6), "int8", (2, 3), zero_points="float32")
    yield case("DEQUANTIZE", Fed(codes.array, codes.quantization), out="float32", label="blocks")
    for spec, dilation in [("int2", 0.0), ("cint2", 1.5)]:
        fields = custom_options(spec=f"{spec}_fp32_int4_e8m0_drq", act_dilation=dilation)["customOptions"]
        w = Held(integers(5, 64, low=-2, high=2).astype("int2"), (reals(5, low=0.1), 0))
        x = Fed(reals(3, 64) * np.float32([[1], [0], [2.2]]))
        yield case(
            "FULLY_CONNECTED", x, w, reals(5), o=options("FullyConnected", quantSpec=fields), label=spec
        )
    w = blockwise((5, 32), "int4", (1, 16), zero_points="int32")
    bias = Held(integers(5, low=-999, high=999), (1e-3, 0))
    yield case("FULLY_CONNECTED", q(3, 32), w, bias, o=options("FullyConnected"), q=(0.03, 2), label="blocks")


def _recurrent():
    def rnn_layer():
        return reals(5, 3), reals(5, 5, low=-0.5, high=0.5), reals(5), State(np.zeros((2, 5), "f"))

    yield case(
        "RNN", f(2, 3), *rnn_layer(), o=options("RNN", fusedActivationFunction=_SIGN_BIT), label="sign-bit"
    )
    for label, time_major, merged in [
        ("plain", False, False),
        ("joined", True, True),
        ("apart", True, False),
    ]:
        shape, is_joined = (4, 2, 3) if time_major else (2, 4, 3), label == "joined"
        auxiliary = None if label == "plain" else f(*shape)
        fields = {"timeMajor": time_major, "mergeOutputs": merged, "fusedActivationFunction": TANH}
        operands = (
            f(*shape),
            *rnn_layer(),
            *rnn_layer(),
            auxiliary,
            *(reals(5, 3) if is_joined else None for _ in "fb"),
        )
        o, count = options("BidirectionalSequenceRNN", **fields), 1 if merged else 2
        yield case("BIDIRECTIONAL_SEQUENCE_RNN", *operands, o=o, count=count, label=label)
        x, kinds = f(*shape), dict.fromkeys(["cifg", "peephole", "projection"], label == "apart")
        ahead, back = lstm_operands(x, 2, **kinds), lstm_operands(x, 2, **kinds)
        more = (reals(5, 3) if is_joined else None for _ in range(8))
        operands = *ahead[:18], *back[1:18], *ahead[18:20], *back[18:20], auxiliary, *more
        o = options("BidirectionalSequenceLSTM", **fields, cellClip=0.8)
        yield case("BIDIRECTIONAL_SEQUENCE_LSTM", *operands, o=o, count=count, label=label)
    operands = [*lstm_operands(f(2, 4, 3), 2)]
    operands[5:9] = reals(4, 5)
    o = options("UnidirectionalSequenceLSTM", fusedActivationFunction=TANH, diagonalRecurrentTensors=True)
    yield case("UNIDIRECTIONAL_SEQUENCE_LSTM", *operands, o=o, label="diagonal")

    o, zeros = options("LSTM", fusedActivationFunction=TANH, kernelType=1), np.zeros((2, 4), "f")
    yield case(
        "LSTM", f(2, 3), State(zeros), reals(16, 7), reals(16), State(zeros), o=o, count=4, label="basic"
    )
    unit, memory = ("uint8", (2**-7, 128)), ("int16", (2**-11, 0))
    w, bias = (
        Held(integers(64, 19, dtype="uint8"), (0.01, 120)),
        Held(integers(64, low=-9999, high=9999), (0.01 / 128, 0)),
    )
    hidden, cell = State(np.zeros((2, 16), "uint8"), unit[1]), State(np.zeros((2, 16), "int16"), memory[1])
    operands, out = (
        (Fed(integers(2, 3, dtype="uint8"), unit[1]), hidden, w, bias, cell),
        [unit, memory, unit, ("int16", (2**-12, 0))],
    )
    yield case("LSTM", *operands, o=o, out=out, label="basic")

    o, zeros = options("SVDF", rank=2, fusedActivationFunction=RELU), np.zeros((2, 24), "f")
    yield case("SVDF", f(2, 5), reals(8, 5), reals(8, 3), reals(4), State(zeros), o=o)
    filters, bias = (
        Held(integers(8, 3, dtype="int16", low=-999, high=999), (1e-3, 0)),
        Held(ints(9, -9, 0, 5) * 10**4, (1e-6, 0)),
    )
    yield case(
        "SVDF",
        q(2, 5),
        weights(8, 5),
        filters,
        bias,
        State(zeros.astype("int16"), (1e-3, 0)),
        o=o,
        q=(0.04, 3),
    )


RARE_CASES = [
    *_conversions(), *_complex_numbers(), *_signals(), *_random_numbers(), *_selections(), *_segments(),
    *_ties(), *_text(), *_stablehlo(), *_products(), *_blocks(), *_recurrent(),
]  # fmt: skip
