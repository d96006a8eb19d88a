from tests.compiler.formats.onnx.microsoft.support import Case, each, f, f16

GROUPED, FLAT = f(2, 3, 4, 5), f(2, 3, 20)

CASES = [
    Case("GatedAdd", f(2, 3, 5), f(2, 3, 5), f(2, 3, 1)),
    Case("BranchwiseRMSNorm", GROUPED),
    *(
        Case("BranchwiseRMSNorm", FLAT, f(*shape), num_branches=4, epsilon=0.1)
        for shape in ([20], [4, 5], [5])
    ),
    Case("BranchwiseRMSNorm", GROUPED, f16(4, 5)),
    *(Case("HyperConnectionPreMix", GROUPED, f(2, 3, *shape)) for shape in ([4], [4, 1], [4, 5])),
    *(Case("HyperConnectionPreMix", FLAT, f(2, 3, n), num_branches=4, reduction_scale=0.25) for n in (4, 20)),
    *(
        Case("HyperConnectionPostMix", GROUPED, f(2, 3, 5), f(2, 3, *shape))
        for shape in ([4], [4, 1], [4, 5])
    ),
    Case("HyperConnectionPostMix", FLAT, f(2, 3, 5), f(2, 3, 4), f(2, 3, 4, 4), num_branches=4),
    Case("EngramGate", GROUPED, f(2, 3, 4, 5), f(2, 3, 5), *f(3, 4, 5), epsilon=0.1, outputs=2),
    Case("EngramGate", GROUPED * 0, GROUPED, f(2, 3, 5), *f(2, 4, 5)),
]


@each(CASES)
def test_operator(case, way):
    case.check(way)
