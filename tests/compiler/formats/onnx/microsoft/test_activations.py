from tests.compiler.formats.onnx.microsoft.support import Case, each, f, f16

CASES = [
    Case("Gelu", f(3, 5)),
    Case("BiasGelu", f(3, 5), f(5)),
    Case("FastGelu", 3 * f(3, 5), f(5)),
    Case("QuickGelu", f(3, 5), alpha=1.5),
    Case("ScaledSiLU", f(3, 5), alpha=1.5),
    Case("ScaledSiLU", f(3, 5), f16(), alpha=1.5),
]


@each(CASES)
def test_operator(case, way):
    case.check(way)
