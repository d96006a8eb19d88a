from tests.compiler.formats.onnx.microsoft.support import Case, each, f, f32, i32, i64, u8

CASES = [
    Case("ExpandDims", f(2, 3), i32(-1)),
    Case("ExpandDims", f(2, 3), i32(1)),
    Case("GatherND", f(3, 4, 2), i32([[[2, 1]], [[0, -1]]])),
    Case("Pad", f(2, 3), i64([[0, 2, 1, -1]]), f32([7])),
    Case("Pad", f(2, 3), i64([1, 2, 1, 0]), mode="reflect"),
    Case("Range", i32([2]), i32([7])),
    Case("Range", f32(1), f32(-1), f32(-0.3)),
    Case("Trilu", f(2, 3, 4), i64(-1), upper=0),
    Case("UnfoldTensor", f(2, 9, 3), size=4, dim=1, step=2),
    Case("UnfoldTensor", i64(u8(2, 5)), size=5),
    Case("Unique", f32([2, 1, 1, 3, 4, 3]), outputs=3),
]


@each(CASES)
def test_operator(case, way):
    case.check(way)
