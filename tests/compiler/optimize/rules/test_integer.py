import numpy as np
import pytest

from nnjit.compiler.graph import Origin, constant, originating_from
from nnjit.compiler.ops.elementwise import Map, apply, cast, clip, relu
from nnjit.compiler.ops.fused import Fused
from nnjit.compiler.ops.indexing import Gather
from nnjit.compiler.ops.matmuls import MatMul, less_zero_point
from nnjit.compiler.ops.movement import concat, move_axis, pad, reshape, transpose
from nnjit.compiler.ops.reduction import reduce
from nnjit.compiler.ops.resize import Sampling, resize
from nnjit.compiler.ops.windows import Conv, Window, average_pool, conv_transpose
from nnjit.compiler.optimize import float_leftovers
from tests.compiler.optimize.support import conv, dequantize, fused, optimized, pool, quantize, weights

IMAGE = (np.uint8, ("n", 5, 5, 4))
ALL_BYTES = np.arange(256, dtype=np.uint8)
LOWEST = np.finfo(np.float32).min


def quantized_weights(*shape, dtype=np.int8, zero_point=0):
    return dequantize(weights(*shape, dtype=dtype), np.linspace(0.01, 0.02, shape[-1]), zero_point)


def stores_no_floats(result):
    return all(node.output.dtype.itemsize == 1 for node in result.nodes)


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(
    ("stored", "zero_point", "steps"),
    [(np.int8, 0, np.int8), (np.uint8, 128, np.int8), (np.uint8, 9, np.int16)],
)
def test_a_convolution_has_the_shortest_epilogue(dtype, groups, stored, zero_point, steps):
    def network(x):
        w = quantized_weights(3, 3, 4 // groups, 8, dtype=stored, zero_point=zero_point)
        bias = dequantize(weights(8, dtype=np.int32), np.float32(0.02) * w.producer.inputs[1].array)
        y = conv(pad(dequantize(x, 0.02, 7), [(0, 0), (1, 0), (0, 2), (0, 0)]), 8, 3, groups, w)
        return quantize(clip(y + bias, 0, 6), 0.1, 3, dtype)

    (node,) = fused(network, (dtype, IMAGE[1]), tolerance=1).nodes
    assert (node.op.core.fill, node.inputs[0].dtype, node.inputs[1].dtype) == (7, dtype, steps)
    assert repr(node.op.epilogue) == "cast(min(max(add(round(mul(cast(add(x0, x1)), x2)), 3.0), 3.0), 63.0))"


@pytest.mark.parametrize("shape", [("n", 4, 5, 5), ("n", 1, "t")])
def test_an_integer_convolution_of_a_planar_input_multiplies_bytes(shape):
    def network(x, zero_point):
        w = less_zero_point(weights(*[3] * (x.rank - 2), shape[1], 8, dtype=np.uint8), constant(9, np.uint8))
        return conv(move_axis(less_zero_point(x, zero_point), 1, -1), 8, 3, w=w)

    assert optimized(network, (np.uint8, shape), (np.uint8, ())).only(Conv).inputs[0].dtype == np.uint8


def test_a_bias_off_the_grid_is_added_as_a_float():
    result = optimized(
        lambda x: conv(dequantize(x, 0.5), 3, w=quantized_weights(1, 1, 4, 3)) + weights(3), IMAGE
    )
    assert result.nodes[-1].op.function == "add" and result.only(Conv).output.dtype == np.int32


@pytest.mark.parametrize(("offset", "biases"), [(2**31 - 2**20, 1), (0, 5)])
def test_biases_never_overflow_the_integer_sum(offset, biases):
    def network(x):
        operands = (less_zero_point(y, None) for y in (x, weights(4, 3, dtype=np.int8)))
        y = cast(MatMul.of(*operands) + offset, np.float32) * 0.5
        return sum([2.0**28 - 1024] * biases, y)

    assert "overflow" in optimized(network, IMAGE).reason("add_bias_as_integers")


def test_scales_stay_apart_if_their_product_overflows():
    def network(x):
        return MatMul.of(dequantize(x, 4), dequantize(weights(4, 3, dtype=np.int8), 4)) * LOWEST

    assert optimized(network, np.zeros((2, 4), np.uint8)).kinds["mul"] == 2


@pytest.mark.parametrize("scale", [np.nan, np.inf])
def test_weights_without_a_finite_scale_stay_in_float(scale):
    def network(x):
        return MatMul.of(dequantize(x, 1), dequantize(weights(4, 2, dtype=np.int8), [1, scale]))

    assert "finite" in optimized(network, IMAGE).reason("multiply_integers")


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("zero_point", ["none", "constant", "run time"])
def test_integer_convolutions_are_exact(zero_point, padded):
    def network(x, given):
        zero = {"none": None, "constant": constant(200, np.uint8), "run time": given}[zero_point]
        w = less_zero_point(weights(3, 3, 4, 5, dtype=np.uint8), weights(5, dtype=np.uint8))
        return Conv.of(less_zero_point(x, zero), w, window=Window.of([3, 3], pads=[(padded, 0)] * 2))

    assert optimized(network, IMAGE, (np.uint8, ()), tolerance=0).only(Conv).inputs[0].dtype == np.uint8


@pytest.mark.parametrize("zero_shape", [(), (3, 1)], ids=["per tensor", "per row"])
@pytest.mark.parametrize("shape", [(64, 5), (2, 64, 5)], ids=["matrix", "batch"])
def test_integer_products_are_exact(shape, zero_shape):
    def network(x, zero_point):
        return MatMul.of(
            less_zero_point(x, zero_point), less_zero_point(weights(*shape, dtype=np.int8), None)
        )

    result = optimized(network, (np.uint8, (3, 64)), (np.uint8, zero_shape), tolerance=0)
    assert [x.dtype for x in result.only(MatMul).inputs] == [np.uint8, np.int8]


def test_weights_are_found_behind_transposes_and_concats():
    def network(x):
        parts = [dequantize(weights(3, 4, dtype=np.int8), [[0.1], [0.2], [scale]]) for scale in (0.3, 0.4)]
        return MatMul.of(dequantize(x, 0.1, 9), transpose(concat(parts, 0), (1, 0)))

    assert optimized(network, IMAGE).only(MatMul).output.dtype == np.int32


def test_a_transposed_convolution_is_an_integer_kernel_for_each_kind_of_phase():
    def network(x):
        window = Window.of([3, 3], [2, 2], pads=[(1, 0)] * 2)
        return quantize(
            conv_transpose(dequantize(x, 0.02, 99), quantized_weights(3, 3, 4, 3), window) + weights(3),
            0.1,
            9,
        )

    result = fused(network, IMAGE, tolerance=1)
    assert stores_no_floats(result) and "Map" not in result.kinds
    assert [node.inputs[1].dtype for node in result.nodes if isinstance(node.op, Fused)] == [np.int8] * 4


LEFTOVERS = {
    "the weights' scale varies": lambda x: (dequantize(x, 1), transpose(quantized_weights(3, 4), (1, 0))),
    "quantised per channel": lambda x: (dequantize(x, [1, 2, 3, 4]), quantized_weights(4, 3)),
    "its input is not quantised": lambda x: (apply("exp", dequantize(x, 0.01)), quantized_weights(4, 3)),
    "the weights are not quantised": lambda x: (dequantize(x, 1), weights(4, 3)),
    "the weights are int16": lambda x: (dequantize(x, 1), quantized_weights(4, 3, dtype=np.int16)),
    "not constant": lambda x: (dequantize(x, 1), dequantize(transpose(x, (0, 1, 3, 2)), 2)),
}


@pytest.mark.parametrize("reason", LEFTOVERS)
def test_what_stays_in_float_is_reported(reason):
    def network(x):
        operands = LEFTOVERS[reason](x)
        with originating_from(Origin("layer", "MatMul")):
            return MatMul.of(*operands)

    ((name, found),) = float_leftovers(optimized(network, IMAGE).graph)
    assert name == "layer" and reason in found


def test_sums_that_could_overflow_stay_in_float():
    def network(x):
        return MatMul.of(dequantize(x, 1), dequantize(constant(np.full((70_000, 1), -128, np.int8)), 1))

    assert "overflow" in optimized(network, np.full((1, 70_000), 255, np.uint8)).reason("multiply_integers")


MOVES = {
    "views": lambda x: reshape(transpose(x, (0, 2, 1, 3)), (-1, 4)),
    "max pool": lambda x: pool(x, "maximum", 1),
    "pad": lambda x: pad(x, [(0, 0), (1, 1), (0, 0), (0, 3)]),
    "concat": lambda x: concat([x, x], 1),
    "nearest": lambda x: resize(x, {1: 10, 2: 7}, Sampling()),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_movement_needs_no_conversion(move):
    result = fused(lambda x: quantize(move(dequantize(x, 0.3, 17)), 0.3, 17), IMAGE, tolerance=0)
    assert stores_no_floats(result) and not any(isinstance(node.op, Map | Fused) for node in result.nodes)


ARITHMETIC = {
    "add": lambda a, b: relu(a + b),
    "sub": lambda a, b: a - b * 0.5,
    "mul": lambda a, b: a * b,
    "concat": lambda a, b: concat([a, b], 3),
    "mean": lambda a, b: reduce("mean", a, [1, 2]),
    "pad off the grid": lambda a, b: pad(a, [(0, 0), (1, 1), (0, 0), (0, 0)], fill=0.777),
    "leaky": lambda a, b: apply("where", a < 0, a * 0.1, a),
}


@pytest.mark.parametrize("build", ARITHMETIC.values(), ids=ARITHMETIC)
def test_arithmetic_goes_from_8_bits_to_8_bits_without_a_division(build):
    def network(x, y):
        return quantize(build(dequantize(x, 0.03, 117), dequantize(y, 0.02, 90)), 0.047, 101)

    result = fused(network, IMAGE, IMAGE, tolerance=1)
    assert stores_no_floats(result) and not any("div" in node.op.name for node in result.nodes)


@pytest.mark.parametrize("shape", [("n", 5, 5, 4), (1, "h", "w", 4)], ids=["static", "open"])
@pytest.mark.parametrize("pads", [0, 1])
def test_an_average_pool_sums_integers(pads, shape):
    def network(x):
        return quantize(
            average_pool(dequantize(x, 0.1, 30), Window.of([3, 3], pads=[(pads, pads)] * 2)), 0.09, 9
        )

    node = fused(network, (np.uint8, shape), tolerance=1).only(Fused)
    assert (node.inputs[0].dtype, node.output.dtype) == (np.int32, np.uint8)


def test_a_residual_keeps_its_roundings_and_stores_bytes():
    def layer(x, scale):
        return dequantize(quantize(conv(x, 4, w=quantized_weights(1, 1, 4, 4)), scale, 120), scale, 120)

    def network(x):
        first = layer(dequantize(x, 0.02, 128), 0.5)
        return [quantize(first + layer(first, 2), 0.3, 128), quantize(first * first, 0.7)]

    result = fused(network, IMAGE, tolerance=0)
    assert stores_no_floats(result) and len(result.nodes) == 3


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_costly_function_becomes_one_table(dtype):
    def network(x):
        real = dequantize(x, 0.05, 20)
        gate = dequantize(quantize(apply("sigmoid", real), 1 / 256), 1 / 256)
        return quantize(real * gate, 0.03, 11, dtype)

    assert fused(network, ALL_BYTES.view(dtype), tolerance=0).kinds == {"Gather": 1}


def test_a_function_of_two_tensors_is_no_table():
    def network(x, y):
        return quantize(apply("tanh", dequantize(x, 0.01) - dequantize(y, 0.01)), 0.01, 128)

    assert fused(network, IMAGE, IMAGE, tolerance=1).kinds == {"Map": 1}


def test_a_lone_quantize_divides_so_that_ties_go_to_even():
    ties = (np.arange(-300, 300, dtype=np.float32) + 0.5) * np.float32(0.3)
    assert "div" in fused(lambda x: quantize(relu(x), 0.3, -5, np.int8), ties, tolerance=0).nodes[0].op.name


@pytest.mark.parametrize("masked", [lambda m: dequantize(m, 1) * LOWEST, lambda m: dequantize(m, LOWEST)])
def test_a_division_joins_no_factor_that_it_would_overflow(masked):
    def network(x, mask):
        return quantize(dequantize(x, 0.1) + masked(mask), 0.1)

    assert "div" in fused(network, ALL_BYTES, ALL_BYTES % 2, tolerance=0).nodes[-1].op.name


@pytest.mark.parametrize(("low", "high"), [(-99, 99), (2, 1), (50, 60), (-60, -50), (0.26, 0.74)])
def test_any_clamp_joins_the_quantised_one(low, high):
    result = fused(lambda x: quantize(clip(x, low, high), 0.1, 40), (99,), tolerance=0)
    assert repr(result.nodes[0].op.term).count("max") == 1


def test_a_round_trip_keeps_its_rounding():
    result = fused(lambda x: dequantize(quantize(x, 0.01, 200), 0.01, 200), (99,), tolerance=0)
    assert repr(result.nodes[0].op.term).startswith("mul(min(max(round(div(x0")


@pytest.mark.parametrize("scale", [0.1, [[0.1], [0.2], [0.3]], [0.1, 0.2]], ids=["one", "rows", "columns"])
def test_an_embedding_table_stays_narrow(scale):
    def network(ids):
        return Gather.of(dequantize(weights(3, 2, dtype=np.int8), scale), ids, axis=0)

    result = optimized(network, np.array([[2, -3, 1, 1]]))
    assert any(isinstance(node.op, Gather) and node.output.dtype == np.int8 for node in result.nodes)
