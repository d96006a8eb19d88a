from tests.compiler.formats.onnx.microsoft.support import Case, each, f, i8, i32, i64, u8

ACTIVATIONS = {
    "Relu": [],
    "Tanh": [],
    "Sigmoid": [],
    "HardSwish": [],
    "LeakyRelu": [0.1],
    "Clip": [-1.0, 2.0],
    "HardSigmoid": [0.3, 0.4],
}


def masked(shape, mask_shape, **settings):
    return Case("MaxpoolWithMask", f(*shape), i32(u8(*mask_shape) > 60), **settings)


CASES = [
    Case("FusedConv", f(1, 2, 5, 5), f(3, 2, 3, 3), f(3), f(1, 3, 3, 3), activation="Relu"),
    *(
        Case("FusedConv", f(1, 2, 5, 5), f(3, 2, 3, 3), activation=name, activation_params=numbers or None)
        for name, numbers in ACTIVATIONS.items()
    ),
    Case(
        "ConvTransposeWithDynamicPads",
        f(1, 4, 3, 3),
        f(4, 3, 3, 3),
        i64([1, 0, 2, 1]),
        f(6),
        group=2,
        strides=[2, 2],
        output_padding=[1, 0],
    ),
    Case("NhwcMaxPool", u8(2, 6, 7, 3), kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 0], ceil_mode=1),
    Case("NhwcMaxPool", i8(1, 9, 3), kernel_shape=[3], dilations=[2]),
    masked([2, 3, 9], [1, 1, 9], kernel_shape=[3], strides=[2], pads=[1, 1]),
    masked([2, 2, 5, 7], [1, 3, 5, 7], kernel_shape=[2, 3], strides=[2, 1], auto_pad="SAME_UPPER"),
    masked([1, 2, 3, 4, 5], [1, 1, 3, 4, 5], kernel_shape=[2, 2, 2]),
]


@each(CASES)
def test_operator(case, way):
    case.check(way)
