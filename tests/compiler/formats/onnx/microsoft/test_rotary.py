import numpy as np

from tests.compiler.formats.onnx.microsoft.support import Case, each, f, i64, u8

ANGLES = np.cos(f(12, 8)), np.sin(f(12, 8))
PLACES = i64(u8(3, 2, 3) % 12)

CASES = [
    Case("RotaryEmbedding", f(2, 3, 32), i64([4]), *ANGLES, scale=2.0),
    Case(
        "RotaryEmbedding", f(2, 2, 3, 20), PLACES[0], *ANGLES, interleaved=1, rotary_embedding_dim=16,
        num_heads=2,
    ),
    Case("RotaryEmbedding", f(1, 18, 32), PLACES.reshape(1, 18), *ANGLES, is_packed_batching=1),
    Case("MRotaryEmbedding", f(2, 3, 32), PLACES, *ANGLES, mrope_section=[2, 3, 3], num_heads=2),
    Case(
        "MRotaryEmbedding", f(2, 2, 3, 16), PLACES, *ANGLES, mrope_section=[5, 2, 1], mrope_layout=1,
        interleaved=1,
    ),
    Case(
        "MRotaryEmbedding", f(2, 3, 40), PLACES, *ANGLES, mrope_section=[3, 3, 2], mrope_layout=1,
        num_heads=2,
        rotary_embedding_dim=16, scale=0.5,
    ),
]  # fmt: skip


@each(CASES)
def test_operator(case, way):
    case.check(way)
