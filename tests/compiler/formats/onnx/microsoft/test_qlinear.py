import numpy as np

from tests.compiler.formats.onnx.microsoft.support import Case, each, f, i8, i32, scales, u8


def quantized(*shape):
    return u8(*shape), scales(), u8() // 5 + np.uint8(100)


OUT = np.float32(0.04), np.uint8(121)
POOL = {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1], "strides": [2, 2]}

CASES = [
    Case("QuantizeLinear", f(3, 5), scales(5) / 99, np.int16(i8(5))),
    Case("DequantizeLinear", u8(3, 5), scales(3), u8(3), axis=0),
    Case("MatMulIntegerToFloat", u8(3, 9), i8(9, 4), scales(), scales(4), np.uint8(7), i8(4) // 32, f(4)),
    Case("DynamicQuantizeMatMul", f(2, 3, 9), i8(9, 4), scales(4), None, f(4)),
    Case(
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
    Case("QGemm", *quantized(9, 3), i8(9, 4), scales(), np.int8(0), transA=1),
    *(
        Case(
            "QLinearConv",
            *quantized(1, 4, 5, 4),
            i8(6, 2, 3, 3),
            scales(6) / 4,
            np.int8(0),
            *OUT,
            i32(i8(6)),
            group=2,
            channels_last=last,
            **POOL,
        )
        for last in (0, 1)
    ),
    Case("QLinearAdd", *quantized(3, 5), *quantized(5), *OUT),
    Case("QLinearMul", *quantized(3, 5), *quantized(3, 1), *OUT),
    Case("QLinearSigmoid", *quantized(3, 5), np.float32(1 / 256), np.uint8(0)),
    Case("QLinearLeakyRelu", *quantized(3, 5), *OUT, alpha=0.3),
    Case("QLinearSoftmax", *quantized(2, 3, 4), np.float32(1 / 256), np.uint8(0), axis=1, opset=13),
    Case("QLinearSoftmax", *quantized(2, 3, 4), np.float32(1 / 256), np.uint8(0), opset=11),
    Case("QLinearConcat", *OUT, *quantized(2, 3), *quantized(2, 4), axis=1, fed=[2]),
    Case("QLinearWhere", f(3, 5) > 0, *quantized(3, 5), *quantized(3, 5), *OUT),
    Case("QLinearGlobalAveragePool", *quantized(2, 3, 4, 5), *OUT, channels_last=1),
    *(
        Case("QLinearAveragePool", *quantized(1, 3, 6, 5), *OUT, channels_last=last, **POOL)
        for last in (0, 1)
    ),
    Case("QLinearAveragePool", *quantized(1, 3, 6, 6), *OUT, ceil_mode=1, count_include_pad=1, **POOL),
]


@each(CASES)
def test_operator(case, way):
    case.check(way)
