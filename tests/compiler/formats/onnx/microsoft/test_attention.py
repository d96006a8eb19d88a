import numpy as np

from tests.compiler.formats.onnx.microsoft.support import Case, Way, each, f, i8, i32, scales, u8

PADDING = i32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
X, STEP, PROJECTION = f(2, 5, 8), f(2, 1, 8), (f(8, 24) / 2, f(24))
BUFFER, BEAMS = f(2, 2, 2, 6, 4), i32([[[0, 1, 1, 0, 0, 0], [1, 0, 1, 1, 0, 0]]])
QUANTIZED = u8(2, 5, 8), i8(8, 24), f(24), scales(), scales()
SHARED = {"num_heads": 2, "past_present_share_buffer": 1}


def filled(outputs):
    """The first four positions of each cache."""
    return [outputs[0], *(cache[..., :4, :] for cache in outputs[1:3]), *outputs[3:]]


CASES = [
    Case("Attention", X, *PROJECTION, num_heads=2),
    Case("Attention", X, *PROJECTION, PADDING, None, f(1, 2, 5, 5), num_heads=2, scale=0.2),
    Case("Attention", X, f(8, 28), f(28), i32([5, 2]), num_heads=2, qkv_hidden_sizes=[8, 8, 12]),
    *(
        Case("Attention", X, *PROJECTION, i32(mask), num_heads=2, mask_filter_value=-3.0)
        for mask in ([5, 4, 1, 0], [5, 2, 0, 5, 10, 0, 5, 10], [[0], [1]], f(2, 5, 5) > 0)
    ),
    Case(
        "Attention", f(2, 2, 8), *PROJECTION, PADDING, f(2, 2, 2, 3, 4), num_heads=2, unidirectional=1,
        outputs=2,
    ),
    Case(
        "Attention", STEP, *PROJECTION, None, BUFFER, None, i32([3]), outputs=2, defined=filled, **SHARED,
        like=Case("Attention", STEP, *PROJECTION, None, BUFFER[..., :3, :], num_heads=2, outputs=2),
    ),
    Case("QAttention", *QUANTIZED, PADDING, np.uint8(128), np.int8(0), num_heads=2),
    Case("QAttention", *QUANTIZED, None, np.uint8(128), do_rotary=1, **SHARED),
    Case(
        "QAttention", *QUANTIZED[:4], scales(24), None, np.uint8(128), None, BUFFER, num_heads=2,
        unidirectional=1, outputs=2,
    ),
    Case("MultiHeadAttention", f(2, 3, 8), f(2, 5, 8), f(2, 5, 12), f(28), PADDING, num_heads=2),
    Case("MultiHeadAttention", f(2, 3, 8), *f(2, 2, 2, 5, 4), f(24), num_heads=2),
    Case("MultiHeadAttention", *f(3, 2, 5, 8), None, i32([5, 2, 0, 5, 10, 0, 5, 10]), num_heads=2),
    *(
        Case("MultiHeadAttention", f(2, n, 8), *f(2, 2, 5, 8), num_heads=2, unidirectional=1)
        for n in (1, 3, 5)
    ),
    Case("MultiHeadAttention", STEP, *f(2, 2, 2, 5, 4), num_heads=2, unidirectional=1),
    Case(
        "MultiHeadAttention", *f(3, 2, 2, 8), f(24), PADDING, f(2, 1, 2, 5), *f(2, 2, 2, 3, 4),
        num_heads=2, unidirectional=1, outputs=4,
    ),
    *(
        Case(
            "MultiHeadAttention", *f(3, 2, 1, 8), None, None, None, *BUFFER, i32([3]), beams, num_heads=2,
            outputs=3, defined=filled,
        )
        for beams in (None, BEAMS)
    ),
    Case(
        "MultiHeadAttention", (packed := f(2, 5, 2, 3, 4)), num_heads=2,
        like=Case("MultiHeadAttention", *np.moveaxis(packed, 3, 0).reshape(3, 2, 5, 8), num_heads=2),
    ),
    Case(
        "DecoderMaskedMultiHeadAttention", STEP, *f(2, 2, 2, 5, 4), PADDING, *[None] * 6, f(24), num_heads=2,
    ),
    *(
        Case(
            "DecoderMaskedMultiHeadAttention", *f(3, 2, 1, 8), PADDING[:, :4], f(1, 2, 1, 4), *BUFFER,
            i32([3]),
            *beams, f(24), output_qk=1, outputs=4, **SHARED,
        )
        for beams in ([None, None], [i32([2]), BEAMS])
    ),
    Case(
        "DecoderMaskedMultiHeadAttention", (packed := f(2, 1, 24)), *[None] * 4, *BUFFER, i32([3]), outputs=3,
        **SHARED,
        like=Case(
            "DecoderMaskedMultiHeadAttention", *np.split(packed, 3, 2), None, None, *BUFFER, i32([3]),
            outputs=3, **SHARED,
        ),
    ),
]  # fmt: skip


@each(CASES)
def test_operator(case, way):
    case.check(way)


@each([case for case in CASES if case.outputs == 4])
def test_a_mask_has_an_open_length_of_its_own(case):
    case.check(Way(["reference"], is_open=True))
