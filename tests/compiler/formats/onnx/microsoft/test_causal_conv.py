from tests.compiler.formats.onnx.microsoft.support import Case, each, f, i32

OFFSETS = i32([0, 1, 7, 9])

CASES = [
    Case("CausalConvWithState", f(2, 3, 5), f(3, 1, 4), outputs=2),
    Case("CausalConvWithState", f(2, 3, 1), f(3, 1, 4), f(3), f(2, 3, 3), activation="silu", outputs=2),
    Case("CausalConvWithState", f(2, 3, 5), f(3, 1, 1), outputs=2),
    Case(
        "CausalConvWithState", f(2, 5, 2, 3), f(6, 1, 3), None, f(2, 4, 2, 3), dilation=2, channels_last=1,
        outputs=2,
    ),
    Case(
        "VarlenCausalConvWithState", f(9, 4), f(4, 1, 3), OFFSETS, f(4), f(3, 4, 2), activation="swish",
        outputs=2,
    ),
    Case("VarlenCausalConvWithState", f(9, 4), f(4, 1, 1), OFFSETS, None, f(3, 4, 0), outputs=2),
    Case(
        "VarlenCausalConvWithState", f(9, 4), f(4, 1, 3), OFFSETS, None, f(3, 4, 4), i32([2, 5, -1]),
        dilation=2, state_update_capacity=3, outputs=3,
    ),
]  # fmt: skip


@each(CASES)
def test_operator(case, way):
    case.check(way)
