import numpy as np

from tests.compiler.formats.onnx.microsoft.support import Case, each, f, f32, u8

CASES = [
    Case("CDist", f(5, 3), f(4, 3)),
    Case("CDist", np.float64(f(5, 3)), np.float64(f(4, 3)), metric="euclidean"),
    *(Case("Inverse", f(*shape), tolerance=1e-4) for shape in ([1, 1], [3, 2, 2], [2, 3, 5, 5])),
    Case("Inverse", np.eye(4)[[2, 0, 3, 1]] * [1, 2, 3, 4]),
    *(Case("DynamicTimeWarping", f(*shape)) for shape in ([1, 1], [1, 4], [4, 1], [5, 9], [1, 9, 5])),
    Case("DynamicTimeWarping", f32(u8(7, 8) % 3)),
]


@each(CASES)
def test_operator(case, way):
    case.check(way)
