from tests.compiler.formats.onnx.microsoft.support import Case, each, f, f16
from tests.onnx_writer import assert_like_peer, single

SUM_TOO = [0, None, None, 3]

CASES = [
    Case("SkipLayerNormalization", f(2, 3, 8), f(2, 3, 8), f(8), f(8), f(8), outputs=SUM_TOO),
    Case("SkipLayerNormalization", f(2, 3, 8), f(3, 8), f(8)),
    Case("SkipSimplifiedLayerNormalization", f(2, 3, 8), f(2, 3, 8), f(8), f(8), outputs=SUM_TOO),
    Case("GatedRMSNorm", f(2, 3, 8), f(4), f(2, 3, 8), epsilon=0.1),
    Case("GatedRMSNorm", f16(2, 8), f16(8), f16(2, 8), activation="sigmoid"),
]


@each(CASES)
def test_operator(case, way):
    case.check(way)


def test_the_simplified_normalization_of_the_default_domain():
    assert_like_peer(*single("SimplifiedLayerNormalization", [f(2, 3, 8), f(8)], axis=-1, epsilon=1e-3))
