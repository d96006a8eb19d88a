"""ONNX Runtime's own operators, against ONNX Runtime."""

import numpy as np
import pytest

from tests.onnx_writer import assert_like_peer, distance, peer, run, single

rng = np.random.default_rng(0)


def f(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def u8(*shape):
    return rng.integers(0, 256, shape, np.uint8)


def i8(*shape):
    """Seven bits, with which ONNX Runtime's products cannot saturate."""
    return rng.integers(-64, 64, shape, np.int8)


def scales(*shape):
    return rng.uniform(0.01, 0.03, shape).astype(np.float32)


def quantized(*shape):
    return u8(*shape), scales(), np.uint8(rng.integers(100, 150))


def i32(values):
    return np.array(values, np.int32)


def case(op, *inputs, outputs=1, **attributes):
    name = op if op == "SimplifiedLayerNormalization" else f"com.microsoft.{op}"
    return pytest.param(*single(name, inputs, outputs, **attributes), id=op)


OUT = np.float32(0.04), np.uint8(121)
PADDING = i32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
ANGLES = np.cos(f(12, 8)), np.sin(f(12, 8))
GROUPS = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}

CASES = [
    case("Gelu", f(3, 5)),
    case("BiasGelu", f(3, 5), f(5)),
    case("FastGelu", 3 * f(3, 5), f(5)),
    case("QuickGelu", f(3, 5), alpha=1.5),
    case("FusedMatMul", f(2, 4, 3), f(2, 5, 4), alpha=0.5, transA=1, transB=1),
    case("FusedMatMul", f(3, 2, 4), f(4, 2, 5), transBatchA=1, transBatchB=1),
    case("FusedGemm", f(3, 4), f(5, 4), f(5), transB=1, activation="LeakyRelu", activation_alpha=0.2),
    case("FusedConv", f(1, 2, 5, 5), f(3, 2, 3, 3), f(3), f(1, 3, 3, 3), activation="Relu"),
    case("FusedConv", f(1, 2, 5, 5), f(3, 2, 3, 3), activation="Clip", activation_params=[-1.0, 2.0]),
    case("SimplifiedLayerNormalization", f(2, 3, 8), f(8), axis=-1, epsilon=1e-3),
    case("SkipLayerNormalization", f(2, 3, 8), f(2, 3, 8), f(8), f(8), f(8), outputs=[0, None, None, 3]),
    case("SkipSimplifiedLayerNormalization", f(2, 3, 8), f(2, 3, 8), f(8), outputs=[0, None, None, 3]),
    case(
        "EmbedLayerNormalization",
        PADDING * 3,
        PADDING,
        f(9, 8),
        f(7, 8),
        f(2, 8),
        f(8),
        f(8),
        PADDING,
        outputs=3,
    ),
    case(
        "QEmbedLayerNormalization",
        PADDING * 3,
        PADDING,
        u8(9, 8),
        u8(7, 8),
        u8(2, 8),
        u8(8),
        u8(8),
        PADDING,
        *scales(5),
        *u8(5),
        outputs=2,
    ),
    case("Attention", f(2, 5, 8), f(8, 24), f(24), num_heads=2),
    case("Attention", f(2, 5, 8), f(8, 24), f(24), PADDING, None, f(1, 2, 5, 5), num_heads=2, scale=0.2),
    case("Attention", f(2, 5, 8), f(8, 28), f(28), i32([5, 2]), num_heads=2, qkv_hidden_sizes=[8, 8, 12]),
    case("Attention", f(2, 5, 8), f(8, 24), f(24), i32([5, 4, 1, 0]), num_heads=2),
    case(
        "Attention",
        f(2, 2, 8),
        f(8, 24),
        f(24),
        PADDING,
        f(2, 2, 2, 3, 4),
        num_heads=2,
        unidirectional=1,
        outputs=2,
    ),
    case(
        "QAttention",
        u8(2, 5, 8),
        i8(8, 24),
        f(24),
        scales(),
        scales(),
        PADDING,
        np.uint8(128),
        np.int8(0),
        num_heads=2,
    ),
    case("MultiHeadAttention", f(2, 3, 8), f(2, 5, 8), f(2, 5, 12), f(28), PADDING, num_heads=2),
    case("MultiHeadAttention", f(2, 3, 8), f(2, 2, 5, 4), f(2, 2, 5, 4), f(24), num_heads=2),
    case(
        "MultiHeadAttention",
        *f(3, 2, 2, 8),
        None,
        None,
        f(2, 1, 2, 5),
        *f(2, 2, 2, 3, 4),
        num_heads=2,
        unidirectional=1,
        outputs=3,
    ),
    case(
        "GroupQueryAttention", f(2, 5, 64), *f(2, 2, 5, 32), *f(2, 2, 2, 0, 16), i32([4, 4]), i32(5), **GROUPS
    ),
    case(
        "GroupQueryAttention",
        f(1, 3, 64),
        *f(2, 1, 3, 32),
        *f(2, 1, 2, 4, 16),
        i32([6]),
        i32(7),
        *ANGLES,
        do_rotary=1,
        **GROUPS,
    ),
    case(
        "GroupQueryAttention",
        f(2, 1, 128),
        None,
        None,
        *f(2, 2, 2, 6, 16),
        i32([6, 6]),
        i32(7),
        *ANGLES,
        do_rotary=1,
        rotary_interleaved=1,
        local_window_size=3,
        softcap=2.0,
        **GROUPS,
    ),
    case("RotaryEmbedding", f(2, 3, 32), np.array([4]), *ANGLES),
    case(
        "RotaryEmbedding",
        f(2, 2, 3, 20),
        np.array([[1, 5, 2], [0, 1, 2]]),
        *ANGLES,
        interleaved=1,
        rotary_embedding_dim=16,
        num_heads=2,
    ),
    case("MatMulNBits", f(3, 40), u8(5, 3, 8), scales(15), K=40, N=5, bits=4, block_size=16),
    case(
        "MatMulNBits",
        f(2, 3, 48),
        u8(5, 3, 8),
        scales(5, 3),
        u8(5, 2),
        None,
        f(5),
        K=48,
        N=5,
        bits=4,
        block_size=16,
    ),
    case("MatMulNBits", f(3, 32), u8(5, 2, 8), scales(5, 2), f(5, 2) + 8, K=32, N=5, bits=4, block_size=16),
    case("MatMulNBits", f(3, 64), u8(5, 2, 32), scales(5, 2), u8(5, 2), K=64, N=5, bits=8, block_size=32),
    case(
        "GatherBlockQuantized", u8(6, 16), np.array([[5, 0]]), scales(6, 2), u8(6, 1), block_size=16, fed=[1]
    ),
    case("GatherBlockQuantized", u8(6, 16), np.array([[5, 0]]), scales(6, 2), block_size=16, fed=[1]),
    case("MatMulIntegerToFloat", u8(3, 9), i8(9, 4), scales(), scales(4), np.uint8(7), i8(4) // 32, f(4)),
    case("DynamicQuantizeMatMul", f(2, 3, 9), i8(9, 4), scales(4), None, f(4)),
    case(
        "QGemm",
        *quantized(3, 9),
        i8(4, 9),
        scales(4),
        np.zeros(4, np.int8),
        i32([900, -700, 0, 50]),
        *OUT,
        transB=1,
        alpha=0.5,
    ),
    case("QGemm", *quantized(9, 3), i8(9, 4), scales(), np.int8(0), transA=1),
    case("QLinearAdd", *quantized(3, 5), *quantized(5), *OUT),
    case("QLinearMul", *quantized(3, 5), *quantized(3, 1), *OUT),
    case("QLinearSigmoid", *quantized(3, 5), np.float32(1 / 256), np.uint8(0)),
    case("QLinearLeakyRelu", *quantized(3, 5), *OUT, alpha=0.3),
    case("QLinearSoftmax", *quantized(2, 3, 4), np.float32(1 / 256), np.uint8(0), axis=1, opset=13),
    case("QLinearConcat", *OUT, *quantized(2, 3), *quantized(2, 4), axis=1, fed=[2]),
    case("QLinearWhere", f(3, 5) > 0, *quantized(3, 5), *quantized(3, 5), *OUT),
    case("QLinearGlobalAveragePool", *quantized(2, 3, 4, 5), *OUT, channels_last=1),
    case(
        "QLinearAveragePool",
        *quantized(1, 3, 6, 5),
        *OUT,
        kernel_shape=[3, 3],
        pads=[1, 1, 1, 1],
        strides=[2, 2],
    ),
]


@pytest.mark.parametrize(("model", "feed"), CASES)
def test_operator(model, feed):
    assert_like_peer(model, feed)


def test_sequences_of_a_batch_keep_their_own_lengths():
    """Beyond its length, a sequence's cache is undefined."""
    inputs = [f(2, 1, 64), *f(2, 2, 1, 32), *f(2, 2, 2, 6, 16), i32([6, 3]), i32(7), *ANGLES]
    model, feed = single("com.microsoft.GroupQueryAttention", inputs, do_rotary=1, fed=range(7), **GROUPS)
    for actual, expected in zip(run(model, feed), peer(model).run(None, feed), strict=True):
        assert distance(actual[0], expected[0]) < 1e-5
        assert distance(actual[1, :, :4], expected[1, :, :4]) < 1e-5


def test_a_dynamically_quantized_lstm_differs_by_the_rounding_of_its_state():
    weights = [i8(2, 6, 20), i8(2, 5, 20), f(2, 40), None, None, None, None]
    parameters = [scales(2) / 2, np.zeros(2, np.int8), scales(2, 20) / 2, np.zeros((2, 20), np.int8)]
    inputs = [f(7, 3, 6), *weights, *parameters]
    model, feed = single(
        "com.microsoft.DynamicQuantizeLSTM", inputs, 3, hidden_size=5, direction="bidirectional"
    )
    for actual, expected in zip(run(model, feed), peer(model).run(None, feed), strict=True):
        assert distance(actual, expected) < 1 / 255
