from tests.compiler.formats.onnx.microsoft.support import Case, each, f, i32, scales, u8

PADDING = i32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
WORDS = i32([[3, 1, 4, 1, 5], [2, 6, 5, 0, 0], [0, 3, 0, 0, 0], [4, 0, 0, 0, 0]])

CASES = [
    Case(
        "EmbedLayerNormalization", PADDING * 3, PADDING, f(9, 8), f(7, 8), f(2, 8), f(8), f(8), PADDING,
        outputs=3,
    ),
    Case(
        "QEmbedLayerNormalization", PADDING * 3, PADDING, u8(9, 8), u8(7, 8), u8(2, 8), u8(8), u8(8), PADDING,
        *scales(5), *u8(5), outputs=2,
    ),
    Case(
        "WordConvEmbedding", WORDS, f(6, 1, 2, 3), f(6), f(7, 3), conv_window_size=2,
        defined=lambda y: [y[0][[0, 1, 3]]],
    ),
]  # fmt: skip


@each(CASES)
def test_operator(case, way):
    case.check(way)
