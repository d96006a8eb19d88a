from tests.compiler.formats.onnx.microsoft.support import Case, each, i64, u8

BLOCK_BYTES = {0: 1024, 1: 512, 2: 144, 6: 176, 8: 272, 13: 176, 14: 210, 20: 144, 23: 136, 30: 512, 42: 72}
"""For 256 weights."""


def lookup(kind, **settings):
    table = u8(4, 2 * BLOCK_BYTES[kind])
    table[:, 1::2] &= 0xBF  # Keeps every scale finite.
    return Case("GatherPacked", table, i64([[3, -1], [4, 1]]), K=512, packed_type=kind, fed=[1], **settings)


CASES = [*(lookup(kind, output_dtype=1) for kind in BLOCK_BYTES), lookup(2, output_dtype=10)]


@each(CASES)
def test_operator(case, way):
    case.check(way)
