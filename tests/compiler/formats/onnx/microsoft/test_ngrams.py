import numpy as np

from tests.compiler.formats.onnx.microsoft.support import Case, each, f, i32, i64, u8

RUNS = {"max_ngram_size": 4, "n_head_per_ngram": 2, "pad_id": 9}
HASHING = i64([2**62 + 11, -(2**50) - 7, 12345678901, 77]), i64([101, 103, 107, 109, 113, 127])
TOKENS, PAST = i64(u8(2, 12) % 6), i64([[3, 0, 5], [0, 4, 2], [1, 1, 0]])
SEGMENTS = i32([[0, 0, 1, 1, 1, 0, 0, 0, 0, 2, 2, 2], [4, 5, 5, 5, 5, 5, 5, 5, 5, 5, 5, 6]])
PACKED = TOKENS.ravel(), *HASHING, i32([0, 1, 14, 24])
SOURCE = i64([1, 5, 3, 4, 5, 3, 7, 2, 2])

CASES = [
    *(Case("MurmurHash3", (99 * f(2, 3)).astype(dtype), seed=7) for dtype in ("i4", "i8", "f4", "f8")),
    Case("MurmurHash3", np.array(["", "a", "four", "naïve café", "seven\0\0"], object), positive=0, seed=-3),
    Case("NGramHashMapping", TOKENS, *HASHING, outputs=2, **RUNS),
    Case("NGramHashMapping", i32(TOKENS[:, :2]), *(x.astype(np.int32) for x in HASHING), outputs=2, **RUNS),
    *(
        Case(
            "NGramHashMapping", TOKENS, *HASHING, past, i64(u8(6)), end, SEGMENTS, reset_on_eos=reset,
            outputs=2, **RUNS,
        )
        for past in (None, PAST[:2])
        for end, reset in ((i64(0), 1), (i64(0), 0), (None, 1))
    ),
    Case("VarlenNGramHashMapping", *PACKED, outputs=2, **RUNS),
    Case("VarlenNGramHashMapping", *PACKED, PAST, None, None, SEGMENTS.ravel(), outputs=3, **RUNS),
    Case(
        "VarlenNGramHashMapping", *PACKED, PAST, i64(u8(6)), i64(0), SEGMENTS.ravel(),
        i32([[0, 0, 0], [0, 1, 0], [4, 5, 5]]), i32([3, 2, 7]), reset_on_eos=1, state_update_capacity=4,
        outputs=4, **RUNS,
    ),
    *(Case("NGramRepeatBlock", TOKENS % 3, f(2, 4), ngram_size=n, fed=(0, 1)) for n in (1, 2, 3, 13)),
    *(
        Case("BifurcationDetector", SOURCE, i64(tokens), i64(0), outputs=2)
        for tokens in ([4], [5, 3], [1, 5, 3], [9, 5, 3], [8], [7, 2], [2, 2], [3, 7])
    ),
    *(
        Case(
            "BifurcationDetector", SOURCE, i64([2, 4]), i64([4]), i64(predicted), min_ngram_size=2, outputs=2,
        )
        for predicted in ([5, 3, 4, 0, 0, 0], [5, 3, 7, 2, 2, 6], [1, 3, 7, 2, 2, 6])
    ),
]  # fmt: skip


@each(CASES)
def test_operator(case, way):
    case.check(way)
