"""Models of one TFLite operator, with inputs: for the importer's tests, and as seeds for the fuzzer."""

from dataclasses import dataclass, field

import numpy as np

from tests.tflite_writer import RELU, RELU6, RELU_N1_TO_1, SAME, TANH, VALID, Writer, custom_options, options

_rng = np.random.default_rng(0)


@dataclass
class Fed:
    """An input of the model. Operands that are plain arrays are constants."""

    array: np.ndarray
    quantization: tuple | None = None


@dataclass
class Held(Fed):
    """A quantised constant."""


@dataclass
class State(Fed):
    """A variable of the array's shape and type."""


@dataclass
class Case:
    op: str
    operands: tuple
    options: dict | None
    results: list
    """The type and the quantisation of each output."""
    label: str
    steps: int
    """How far an integer may be from LiteRT's."""
    intermediates: list = field(default_factory=list)
    body: str | None = None
    """The one operator, or "" for none, of a subgraph 1 that combines two elements."""
    shapes: tuple = ()
    """Of the outputs, where LiteRT needs them recorded."""

    @property
    def inputs(self):
        return [x.array for x in self.operands if type(x) is Fed]

    def writer(self, *, circle=False):
        writer = Writer(circle=circle)

        def tensor(index, x):
            if isinstance(x, Held):
                return writer.constant(x.array, x.quantization)
            if isinstance(x, State):
                return writer.variable(x.array.shape, x.array.dtype, x.quantization)
            return (
                writer.input(f"x{index}", x.array.shape, x.array.dtype, x.quantization)
                if isinstance(x, Fed)
                else x
            )

        inputs = [tensor(*pair) for pair in enumerate(self.operands)]
        shapes = self.shapes or [()] * len(self.results)
        outputs = [writer.tensor(f"y{i}", shapes[i], *result) for i, result in enumerate(self.results)]
        if self.body is not None:
            body, dtype = writer.subgraph(), self.results[0][0]
            a, b = (body.input(name, (), dtype) for name in "ab")
            body.output(body.op(self.body, a, b, dtype=dtype) if self.body else b)
        inner = {"intermediates": [writer.tensor(None, (0,), *result) for result in self.intermediates]}
        writer.output(
            *writer.op(self.op, *inputs, options={**(self.options or {}), **inner}, outputs=outputs)
        )
        return writer


def case(op, *operands, o=None, out=None, q=None, count=1, label="", steps=None, **more):
    """The outputs are like the first fed operand, unless `out` gives a type or a list of types.

    An item of that list may also be a type and its own quantisation.
    """
    first = next(x for x in operands if type(x) is Fed)
    types = out if isinstance(out, list) else [out or first.array.dtype] * count
    q = q or (first.quantization if out is None else None)
    label = "-".join(filter(None, [op, first.quantization and str(first.array.dtype), label]))
    steps = int(q is not None and q != first.quantization) if steps is None else steps
    results = [each if isinstance(each, tuple) else (each, q) for each in types]
    return Case(op, operands, o, results, label, steps, **more)


def reals(*shape, low=-2.0, high=2.0):
    return _rng.uniform(low, high, shape).astype(np.float32)


def integers(*shape, dtype="int32", low=None, high=None):
    limits = np.iinfo(dtype)
    return _rng.integers(limits.min + 1 if low is None else low, high or limits.max, shape).astype(dtype)


def f(*shape, **bounds):
    return Fed(reals(*shape, **bounds))


def i(*shape, dtype="int32", low=-9, high=9):
    return Fed(integers(*shape, dtype=dtype, low=low, high=high))


def b(*shape):
    return Fed(_rng.random(shape) < 0.5)


def q(*shape, dtype="int8", scale=None, zero=None):
    usual = {"int8": (0.02, -7), "uint8": (0.02, 120), "int16": (1e-4, 0)}[dtype]
    return Fed(integers(*shape, dtype=dtype), (scale or usual[0], usual[1] if zero is None else zero))


def ints(*items):
    return np.array(items, np.int32)


def one(item, dtype="int32"):
    return np.array(item, dtype)


def weights(*shape, axis=None, dtype="int8"):
    scale = 0.004 if axis is None else reals(shape[axis], low=0.002, high=0.006)
    return Held(integers(*shape, dtype=dtype), (scale, 131 if dtype == "uint8" else 0, axis or 0))


def product(op, x, w, o, *, before=(), scale=0.1, zero=3, label=""):
    """A quantised convolution or product, with the bias that goes with its operands."""
    channels = w.array.shape[-1 if op == "DEPTHWISE_CONV_2D" else 0]
    kind = "int64" if x.array.dtype == np.int16 else "int32"
    bias = Held(
        integers(channels, dtype=kind, low=-3000, high=3000), (x.quantization[0] * w.quantization[0], 0)
    )
    operands = (*before, w, x, bias) if before else (x, w, bias)
    return case(op, *operands, o=o, q=(scale, zero), label=label)


def _elementwise():
    for op in [
        "ABS",
        "CEIL",
        "COS",
        "ELU",
        "EXP",
        "FLOOR",
        "HARD_SWISH",
        "LOGISTIC",
        "NEG",
        "RELU",
        "RELU_0_TO_1",
        "RELU_N1_TO_1",
    ]:
        yield case(op, f(3, 11, low=-5, high=5))
    for op in ["RELU6", "SIGN", "SIN", "SQUARE", "TANH", "ZEROS_LIKE"]:
        yield case(op, f(3, 11, low=-8, high=8))
    for op in ["LOG", "RSQRT", "SQRT"]:
        yield case(op, f(3, 11, low=0.1))
    for op in [
        "ADD",
        "DIV",
        "FLOOR_DIV",
        "FLOOR_MOD",
        "MAXIMUM",
        "MINIMUM",
        "MUL",
        "SQUARED_DIFFERENCE",
        "SUB",
    ]:
        yield case(op, f(2, 1, 5), f(3, 1))
    for op in ["DIV", "FLOOR_DIV", "FLOOR_MOD", "MUL"]:
        yield case(op, i(8, 4), Fed(ints(-4, -1, 2, 3)), label="int32")
    for op in ["EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "NOT_EQUAL"]:
        yield case(op, i(4, 6, low=0, high=3), i(6, low=0, high=3), out="bool")
    yield case("GREATER", q(40), q(40, scale=0.0317, zero=9), out="bool")
    yield case("ROUND", Fed(np.float32([-2.5, -1.5, -0.5, 0.4, 0.5, 1.5, 2.5, 2.6])))
    yield case("POW", f(3, 4, low=0.1), f(4))
    yield case("POW", i(3, 4), ints(0, 1, 2, 3), label="int32")
    yield case("ATAN2", f(3, 4), f(3, 4))
    yield case("BITWISE_XOR", i(9), i(9))
    yield case("RIGHT_SHIFT", i(5, low=-999, high=999), Fed(ints(-1, 0, 3, 31, 40)))
    yield case("LOGICAL_AND", b(3, 4), b(4))
    yield case("LOGICAL_OR", b(3, 4), b(4))
    yield case("LOGICAL_NOT", b(3, 4))
    yield case("ADD_N", f(2, 3), f(2, 3), f(2, 3))
    yield case("GELU", f(40, low=-5, high=5))
    yield case("GELU", f(40, low=-5, high=5), o=options("Gelu", approximate=True), label="tanh")
    yield case("LEAKY_RELU", f(20), o=options("LeakyRelu", alpha=1.7))
    yield case("PRELU", f(1, 3, 4, 5), reals(1, 1, 5))
    yield case("PRELU", q(1, 3, 4, 5), weights(1, 1, 5), q=(0.03, 2))
    yield case("SELECT", b(3, 3), f(3, 3), f(3, 3), out="float32")
    yield case("SELECT", Fed(np.array([True, False, True])), f(3, 3), f(3, 3), out="float32", label="rows")
    yield case("SELECT_V2", b(3), f(3, 3), f(3, 1), out="float32")
    for source, target in [
        (f(9, low=-9, high=9), "int32"),
        (i(9), "bool"),
        (b(9), "float32"),
        (q(9), "float32"),
    ]:
        yield case("CAST", source, out=target, label=f"{source.array.dtype}-to-{target}")
    for op, activation in [("Add", RELU), ("Sub", RELU6), ("Mul", RELU_N1_TO_1), ("Div", RELU)]:
        fused = options(op, fusedActivationFunction=activation)
        yield case(op.upper(), f(4, 9, low=-9, high=9), f(9), o=fused, label="fused")
    yield case("ADD", i(20), i(20), o=options("Add", fusedActivationFunction=RELU6), label="int32-fused")
    for dtype, scale, zero in [("int8", 0.03, 5), ("uint8", 0.03, 100), ("int16", 3e-4, 0)]:
        for op in ("Add", "Sub", "Mul"):
            fused = options(
                op, fusedActivationFunction=RELU, **{} if op == "Mul" else {"potScaleInt16": False}
            )
            yield case(op.upper(), q(4, 9, dtype=dtype), q(9, dtype=dtype), o=fused, q=(scale, zero))
        yield case("QUANTIZE", f(50, low=-5, high=5), out=dtype, q=(scale, zero), label=f"to-{dtype}")
        yield case("DEQUANTIZE", q(50, dtype=dtype), out="float32")
        yield case("RELU6", q(50, dtype=dtype), q=(scale, zero))
    yield case("QUANTIZE", q(50, dtype="uint8"), out="int8", q=(0.015, -3))
    yield case("QUANTIZE", f(4, 3), out="int8", q=([0.01, 0.02, 0.03], [0, 1, -2], 1), label="per-axis")
    yield case("DEQUANTIZE", Fed(reals(9).astype(np.float16)), out="float32", label="float16")
    yield case("LOGISTIC", q(90), q=(1 / 256, -128))
    yield case("TANH", q(90, dtype="uint8"), q=(1 / 128, 128))
    yield case("HARD_SWISH", q(90), q=(0.012, -90))
    yield case("MAXIMUM", q(20), q(20))


def _conv(kind, padding, stride=(1, 1), **fields):
    return options(kind, padding=padding, strideH=stride[0], strideW=stride[1], **fields)


def _products():
    dilated = {"dilationHFactor": 2, "dilationWFactor": 3}
    relu6 = {"fusedActivationFunction": RELU6}
    yield case(
        "CONV_2D", f(2, 8, 9, 3), reals(5, 3, 2, 3), reals(5), o=_conv("Conv2D", SAME, (2, 3), **relu6)
    )
    o = _conv("Conv2D", VALID, **dilated)
    yield case("CONV_2D", f(1, 9, 9, 6), reals(4, 2, 3, 3), reals(4), o=o, label="grouped-dilated")
    yield case("CONV_2D", f(1, 5, 5, 2), f(3, 3, 3, 2), f(3), o=_conv("Conv2D", SAME), label="fed-weights")
    o = _conv("DepthwiseConv2D", SAME, (2, 1), depthMultiplier=2, **dilated)
    yield case("DEPTHWISE_CONV_2D", f(1, 8, 9, 3), reals(1, 3, 2, 6), reals(6), o=o)
    o = _conv("Conv3D", SAME, (2, 1), strideD=3, dilationDFactor=1, dilationWFactor=2, **relu6)
    yield case("CONV_3D", f(1, 5, 6, 7, 2), reals(2, 3, 2, 2, 4), reals(4), o=o)
    for padding, shape, label in [
        (SAME, (7, 12), "same"),
        (VALID, (9, 13), "valid"),
        (VALID, (10, 14), "longer"),
    ]:
        o = _conv("TransposeConv", padding, (2, 3), **relu6)
        yield case(
            "TRANSPOSE_CONV", ints(1, *shape, 5), reals(5, 3, 4, 2), f(1, 4, 4, 2), reals(5), o=o, label=label
        )
    o = _conv("TransposeConv", SAME, (3, 3))
    yield case("TRANSPOSE_CONV", ints(1, 9, 8, 2), reals(2, 2, 1, 3), f(1, 3, 3, 3), o=o, label="gaps")
    o = _conv("TransposeConv", SAME, (2, 2))
    yield product("TRANSPOSE_CONV", q(1, 4, 4, 3), weights(5, 3, 3, 3, axis=0), o, before=[ints(1, 8, 8, 5)])
    for dtype, axis, result in [
        ("int8", 0, {}),
        ("uint8", None, {"zero": 99}),
        ("int16", 0, {"scale": 1e-3, "zero": 0}),
    ]:
        kind = {"dtype": "uint8" if dtype == "uint8" else "int8"}
        x = q(1, 6, 7, 4, dtype=dtype)
        yield product(
            "CONV_2D", x, weights(5, 3, 3, 4, axis=axis, **kind), _conv("Conv2D", SAME, **relu6), **result
        )
        o, w = (
            _conv("DepthwiseConv2D", SAME, (2, 2), depthMultiplier=1),
            weights(1, 3, 3, 4, axis=axis if axis is None else 3, **kind),
        )
        yield product("DEPTHWISE_CONV_2D", x, w, o, **result)
        yield product("FULLY_CONNECTED", x, weights(5, 28, **kind), options("FullyConnected"), **result)
    yield product(
        "FULLY_CONNECTED", q(3, 9), weights(5, 9, axis=0), options("FullyConnected"), label="per-channel"
    )
    yield case("FULLY_CONNECTED", f(2, 3, 4), reals(5, 6), reals(5), o=options("FullyConnected", **relu6))
    o = options("FullyConnected", keepNumDims=True)
    yield case("FULLY_CONNECTED", f(2, 3, 4), reals(5, 4), None, o=o, label="keep-dims")
    yield case("BATCH_MATMUL", f(2, 1, 3, 4), f(3, 4, 5), o=options("BatchMatMul"))
    yield case(
        "BATCH_MATMUL", f(2, 4, 3), f(5, 4), o=options("BatchMatMul", adjX=True, adjY=True), label="adjoint"
    )
    yield case("BATCH_MATMUL", q(2, 3, 4), q(2, 4, 5), o=options("BatchMatMul"), q=(0.1, 4))
    for op in ("AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D"):
        for padding in (SAME, VALID):
            o = _conv(
                "Pool2D", padding, (2, 3), filterHeight=3, filterWidth=4, fusedActivationFunction=RELU_N1_TO_1
            )
            yield case(op, f(2, 8, 10, 3, low=-1.5, high=1.2), o=o, label=("same", "valid")[padding])
            if op != "L2_POOL_2D" and padding == SAME:
                yield case(op, q(1, 8, 10, 3, scale=0.009), o=o, steps=int(op == "AVERAGE_POOL_2D"))


def _reductions():
    for op in ["MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "SUM"]:
        yield case(op, f(2, 3, 4), ints(-1, 0, 2), o=options("Reducer"))
    yield case("SUM", i(2, 3, 4), Fed(one(1)), o=options("Reducer", keepDims=True), label="fed-axis")
    yield case("MEAN", i(6, 7), ints(1), o=options("Reducer"), label="int32")
    yield case("MEAN", q(1, 5, 5, 8), ints(1, 2), o=options("Reducer", keepDims=True), q=(0.004, 3))
    yield case("REDUCE_MAX", q(5, 8), ints(0), o=options("Reducer"))
    yield case("REDUCE_ANY", b(9, 2), ints(1), o=options("Reducer"))
    yield case("REDUCE_ALL", b(9, 2), ints(1), o=options("Reducer", keepDims=True))
    yield case("CUMSUM", f(3, 5), one(-1), o=options("Cumsum", exclusive=True, reverse=True))
    yield case("SOFTMAX", f(2, 3, 7), o=options("Softmax", beta=0.7))
    yield case("SOFTMAX", q(3, 7), o=options("Softmax", beta=1.0), q=(1 / 256, -128))
    yield case("LOG_SOFTMAX", f(3, 7))
    yield case("L2_NORMALIZATION", Fed(reals(3, 7) * np.float32([[1], [0], [1e-8]])), o=options("L2Norm"))
    yield case("L2_NORMALIZATION", q(3, 7), o=options("L2Norm"), q=(1 / 128, 0))
    o = options("LocalResponseNormalization", radius=2, bias=1.5, alpha=0.4, beta=0.7)
    yield case("LOCAL_RESPONSE_NORMALIZATION", f(1, 2, 3, 7), o=o)
    yield case("ARG_MAX", i(4, 9, low=0, high=3), ints(1), o=options("ArgMax", outputType=4), out="int64")
    yield case("ARG_MIN", f(4, 3, 2), ints(-2), o=options("ArgMin", outputType=2), out="int32")
    yield case("TOPK_V2", i(3, 12, low=0, high=5), one(4), out=["int32", "int32"])


def _strided(label, shape, begin, end, strides, **masks):
    o = options("StridedSlice", **masks)
    return case("STRIDED_SLICE", f(*shape), ints(*begin), ints(*end), ints(*strides), o=o, label=label)


def _movement():
    yield case("SHAPE", f(2, 3), o=options("Shape", outType=4), out="int64")
    yield case("RANK", f(2, 3), out="int32")
    yield case("BROADCAST_ARGS", Fed(ints(3, 1)), ints(2, 1, 4))
    yield case("BROADCAST_TO", f(3, 1), ints(2, 3, 4))
    yield case("FILL", ints(2, 3), f())
    yield case("FILL", Fed(ints(2, 3)), one(7, "float32"), out="float32", label="fed-shape")
    yield case("RANGE", Fed(one(9)), Fed(one(-2)), one(-3))
    yield case("RANGE", one(0.5, "float32"), Fed(one(3, "float32")), one(0.75, "float32"), label="float32")
    yield case("RESHAPE", f(2, 3, 4), ints(4, -1))
    yield case("RESHAPE", f(2, 3, 4), Fed(ints(-1, 8)), label="fed-shape")
    yield case(
        "RESHAPE", q(2, 3, 4), o=options("Reshape", newShape=[-1, 2]), q=(0.5, 1), steps=0, label="option"
    )
    yield case("RESHAPE", f(1, 1), ints(), label="scalar")
    yield case("SQUEEZE", f(1, 3, 1, 2), o=options("Squeeze"))
    yield case("SQUEEZE", f(1, 3, 1, 2), o=options("Squeeze", squeezeDims=[-2]), label="axes")
    yield case("EXPAND_DIMS", f(2, 3), one(-1))
    yield case("TRANSPOSE", q(2, 3, 4), ints(2, 0, 1))
    yield case("REVERSE_V2", f(2, 3, 4), ints(1, 2))
    yield case("TILE", f(2, 3, 2), ints(2, 1, 3))
    yield case("CONCATENATION", f(2, 3), f(2, 1), reals(2, 2), o=options("Concatenation", axis=-1))
    parts = q(2, 9, dtype="uint8"), q(3, 9, dtype="uint8", scale=0.031, zero=60)
    yield case("CONCATENATION", *parts, o=options("Concatenation"), steps=1)
    yield case("PACK", f(2, 3), f(2, 3), o=options("Pack", valuesCount=2, axis=-1))
    yield case("UNPACK", f(2, 3, 4), o=options("Unpack", num=3, axis=-2), count=3)
    yield case("SPLIT", one(-1), f(2, 6), o=options("Split", numSplits=3), count=3)
    yield case("SPLIT_V", f(7, 2), ints(2, -1, 1), one(0), o=options("SplitV", numSplits=3), count=3)
    yield case("SLICE", f(4, 5, 6), ints(1, 0, 2), ints(2, 5, -1))
    yield case("SLICE", f(4, 5), Fed(ints(1, 2)), ints(2, 2), label="fed-begin")
    yield _strided("backwards", (5, 6), (-1, 9), (0, -99), (-2, -1))
    yield _strided(
        "masks", (4, 5, 6), (2, -2, 3), (3, 0, 1), (1, 1, -1), beginMask=1, endMask=4, shrinkAxisMask=2
    )
    yield _strided(
        "ellipsis", (2, 3, 4), (1, 0, 0, 1), (2, 0, 0, 3), (1, 1, 1, 1), ellipsisMask=2, newAxisMask=4
    )
    yield _strided("offset", (6, 7), (1, 2), (3, 4), (1, 1), offset=True)
    yield _strided("empty", (6, 7), (4, 0), (2, 7), (1, 1))
    amounts = ints([0, 1], [2, 0], [1, 2])
    yield case("PAD", f(2, 3, 4), amounts)
    yield case("PAD", q(2, 3, 4), amounts.astype(np.int64))
    yield case("PADV2", f(2, 3, 4), amounts, f(1))
    yield case("MIRROR_PAD", f(2, 3, 4), amounts, o=options("MirrorPad", mode=0), label="reflect")
    yield case("MIRROR_PAD", f(2, 3, 4), amounts, o=options("MirrorPad", mode=1), label="symmetric")
    yield case("SPACE_TO_DEPTH", f(2, 4, 6, 3), o=options("SpaceToDepth", blockSize=2))
    yield case("DEPTH_TO_SPACE", f(2, 2, 3, 18), o=options("DepthToSpace", blockSize=3))
    yield case("SPACE_TO_BATCH_ND", q(2, 5, 4, 3), ints(2, 3), ints([0, 1], [1, 1]))
    yield case("SPACE_TO_BATCH_ND", f(2, 5, 3), ints(3), ints([0, 1]), label="1d")
    yield case("BATCH_TO_SPACE_ND", f(12, 3, 2, 3), ints(2, 3), ints([0, 1], [2, 1]))
    for op, kind in [
        ("RESIZE_BILINEAR", "ResizeBilinear"),
        ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
    ]:
        for flag in ("alignCorners", "halfPixelCenters", ""):
            o = options(kind, **{flag: True} if flag else {})
            yield case(op, f(2, 3, 8, 2), ints(9, 5), o=o, label=flag)
        yield case(op, q(1, 3, 4, 2), Fed(ints(6, 8)), o=options(kind), steps=int(op == "RESIZE_BILINEAR"))


def _indexing():
    yield case("GATHER", f(3, 4, 5), i(2, 2, low=0, high=4), o=options("Gather", axis=-2))
    o = options("Gather", axis=2, batchDims=1)
    yield case("GATHER", q(2, 3, 4, 5), i(2, 6, 2, low=0, high=4, dtype="int64"), o=o, label="batch")
    yield case("GATHER_ND", f(3, 4, 5), i(6, 2, low=0, high=3))
    yield case("SCATTER_ND", i(7, 2, low=0, high=2), f(7, 3), ints(2, 3, 3), out="float32")
    yield case("EMBEDDING_LOOKUP", i(4, low=0, high=6), reals(6, 3), out="float32")
    yield case("EMBEDDING_LOOKUP", i(4, low=0, high=6), weights(6, 3, axis=0), out="float32", label="hybrid")
    yield case(
        "HASHTABLE_LOOKUP", Fed(ints(5, -2, 4, 90)), ints(-2, 5, 90), reals(3, 2), out=["float32", "uint8"]
    )
    yield case("DYNAMIC_UPDATE_SLICE", f(4, 5, 6), f(1, 5, 3), Fed(ints(2, 1, 5)))
    yield case(
        "ONE_HOT",
        i(2, 3, low=-1, high=5),
        one(4),
        one(2, "f"),
        one(-1, "f"),
        o=options("OneHot", axis=1),
        out="float32",
    )
    yield case("WHERE", b(3, 4), out="int64")
    anchors = np.concatenate([reals(200, 2, low=0, high=1), reals(200, 2, low=0.4, high=0.8)], 1)
    scales = {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0, "num_classes": 3}
    for label, most, classes, overlap, more in [
        ("fast", 8, 1, 0.2, {}),
        ("two-classes", 5, 2, 0.5, {}),
        ("regular", 9, 1, 0.3, {"use_regular_nms": True, "detections_per_class": 2}),
    ]:
        more |= {"nms_score_threshold": 0.1, "nms_iou_threshold": overlap}
        o = custom_options(max_detections=most, max_classes_per_detection=classes, **scales, **more)
        operands = f(1, 200, 6), f(1, 200, 4, low=0, high=1), anchors
        yield case("TFLite_Detection_PostProcess", *operands, o=o, count=4, label=label)
    stored = Held(np.rint(anchors * 255).astype(np.uint8), (1 / 255, 0))
    operands = q(1, 200, 4, dtype="uint8"), q(1, 200, 3, dtype="uint8", scale=0.005, zero=9), stored
    o = custom_options(
        max_detections=6, max_classes_per_detection=1, **scales, **more | {"use_regular_nms": False}
    )
    yield case("TFLite_Detection_PostProcess", *operands, o=o, out="float32", count=4)


def lstm_operands(x, batch, *, cifg=False, peephole=False, projection=False, norm=False):
    cells, width = 5, 4 if projection else 5

    def per_gate(*shape, present=True):
        return [
            reals(*shape, low=-1, high=1) if present and (gate or not cifg) else None for gate in range(4)
        ]

    matrices = [*per_gate(cells, x.array.shape[-1]), *per_gate(cells, width)]
    projecting = [reals(width, cells), reals(width)] if projection else [None, None]
    states = State(np.zeros((batch, width), "f")), State(np.zeros((batch, cells), "f"))
    peepholes, norms = per_gate(cells, present=peephole)[:3], per_gate(cells, present=norm)
    return x, *matrices, *peepholes, *per_gate(cells), *projecting, *states, *norms


def _integer_lstm(*, cifg=False, peephole=False, projection=False, norm=False, memory_bits=12, clip=0.0):
    x, hidden, cells = q(2, 6, 3), (1 / 128, -3), 16

    def per_gate(make, present=True):
        return [make() if present and (gate or not cifg) else None for gate in range(4)]

    def words(scale):
        return Held(integers(cells, dtype="int16"), (scale, 0))

    def bias():
        return Held(integers(cells, low=-9000, high=9000), (x.quantization[0] * 0.004, 0))

    matrices = [*per_gate(lambda: weights(cells, 3)), *per_gate(lambda: weights(cells, cells))]
    projecting = [weights(cells, cells), bias()] if projection else [None, None]
    zeros = np.zeros((2, cells), "int8")
    states = State(zeros, hidden), State(zeros.astype("int16"), (2.0**-memory_bits, 0))
    peepholes, norms = per_gate(lambda: words(3e-5), peephole)[:3], per_gate(lambda: words(4e-5), norm)
    operands = x, *matrices, *peepholes, *per_gate(bias), *projecting, *states, *norms
    o = options("UnidirectionalSequenceLSTM", fusedActivationFunction=TANH, cellClip=clip, projClip=clip)
    inner = [("int16", (3e-4, 0)) if norm else ("float32", None)] * 4
    inner.append(("int8", (0.007, 0) if projection else hidden))
    kinds = {"cifg": cifg, "peephole": peephole, "projection": projection, "norm": norm, "clip": clip}
    label = "-".join([*filter(kinds.get, kinds), f"Q{memory_bits}"])
    op = "UNIDIRECTIONAL_SEQUENCE_LSTM"
    return case(op, *operands, o=o, q=hidden, intermediates=inner, label=label, steps=int(norm))


def _recurrent():
    layer = reals(5, 3), reals(5, 5, low=-0.5, high=0.5), reals(5), State(np.zeros((2, 5), "f"))
    yield case("RNN", f(2, 3), *layer, o=options("RNN", fusedActivationFunction=RELU))
    yield case(
        "UNIDIRECTIONAL_SEQUENCE_RNN",
        f(2, 4, 3),
        *layer,
        o=options("SequenceRNN", fusedActivationFunction=TANH),
    )
    everything = {"cifg": True, "peephole": True, "projection": True, "norm": True}
    clipped = {"fusedActivationFunction": TANH, "cellClip": 0.6, "projClip": 0.9}
    yield case("LSTM", *lstm_operands(f(2, 3), 2), o=options("LSTM", fusedActivationFunction=RELU6))
    yield case(
        "LSTM", *lstm_operands(f(2, 3), 2, **everything), o=options("LSTM", **clipped), label="everything"
    )
    op, kind = "UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTM"
    yield case(
        op, *lstm_operands(f(2, 6, 3), 2, peephole=True), o=options(kind, fusedActivationFunction=TANH)
    )
    o = options(kind, timeMajor=True, **clipped)
    yield case(op, *lstm_operands(f(6, 2, 3), 2, **everything), o=o, label="everything")
    yield from (_integer_lstm(memory_bits=bits) for bits in (9, 12, 15))
    yield _integer_lstm(cifg=True, peephole=True)
    yield _integer_lstm(projection=True, clip=0.6)
    yield _integer_lstm(norm=True)


CASES = [*_elementwise(), *_products(), *_reductions(), *_movement(), *_indexing(), *_recurrent()]
