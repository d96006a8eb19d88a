from tests.compiler.formats.onnx.microsoft.support import Case, each, f, f32, i32

BOXES = f32([[0, 0, 1, 1], [0.9, 0.2, 0.1, 0.7], [-0.3, 0.45, 0.8, 1.4]])

CASES = [
    *(
        Case(
            "GridSample", f(2, 3, 4, 5), f(2, 3, 6, 2), mode=mode, padding_mode=padding, align_corners=aligned
        )
        for mode, padding, aligned in (
            ("bilinear", "zeros", 0),
            ("nearest", "border", 1),
            ("bicubic", "reflection", 0),
        )
    ),
    *(
        Case(
            "CropAndResize",
            f(2, 3, 6, 8),
            BOXES,
            i32([1, 0, 1]),
            i32(crop),
            mode=mode,
            extrapolation_value=-9.0,
        )
        for mode in ("bilinear", "nearest")
        for crop in ([3, 7], [1, 2])
    ),
]


@each(CASES)
def test_operator(case, way):
    case.check(way)
