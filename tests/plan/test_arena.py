import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnjit.compiler.arena import Arrangement, Block, arrange, validate
from nnjit.errors import BackendError

BLOCKS = st.lists(
    st.builds(
        lambda nbytes, alignment, first, life: Block("block", nbytes, alignment, first, first + life),
        st.integers(0, 300),
        st.sampled_from([1, 16, 64]),
        st.integers(0, 8),
        st.integers(0, 4),
    ),
    max_size=12,
)


def collide(blocks, offsets):
    return any(
        max(a.first, b.first) <= min(a.last, b.last) and max(x, y) < min(x + a.nbytes, y + b.nbytes)
        for (a, x), (b, y) in itertools.combinations(zip(blocks, offsets, strict=True), 2)
    )


@given(BLOCKS)
def test_arrangements_are_valid(blocks):
    arrangement = arrange(blocks)
    validate(blocks, arrangement)
    assert not collide(blocks, arrangement.offsets)


@given(BLOCKS, st.randoms(use_true_random=False))
def test_the_validator_agrees_with_comparing_all_pairs(blocks, random):
    arrangement = Arrangement([64 * random.randrange(16) for _ in blocks], 2000)
    if collide(blocks, arrangement.offsets):
        with pytest.raises(BackendError):
            validate(blocks, arrangement)
    else:
        validate(blocks, arrangement)


def test_a_long_chain_needs_two_blocks():
    chain = [Block(str(n), 640, 64, n, n + 1) for n in range(20_000)]
    arrangement = arrange(chain)
    validate(chain, arrangement)
    assert arrangement.nbytes == 1280


def test_the_bytes_freed_last_are_taken_first():
    lives = [(0, 0), (0, 9), (0, 1), (0, 9), (2, 3)]
    offsets = arrange([Block("block", 64, 64, *life) for life in lives]).offsets
    assert offsets[4] == offsets[2]


@pytest.mark.parametrize(
    ("offsets", "words"),
    [
        ([0, 64], "'a' and 'b'"),
        ([64, 0], "'a' and 'b'"),
        ([0, 0], "'a' and 'b'"),
        ([0, 130], "'b' at 130 is not aligned"),
        ([0, 192], "'b' spans"),
        ([-128, 0], "'a' spans"),
        ([0], r"1 offsets place the blocks \['a', 'b'\]"),
    ],
    ids=[
        "head overlaps",
        "tail overlaps",
        "inside",
        "misaligned",
        "past the end",
        "before the start",
        "unplaced",
    ],
)
def test_a_bad_plan_names_its_blocks(offsets, words):
    with pytest.raises(BackendError, match=words):
        validate([Block("a", 128, 64, 0, 1), Block("b", 100, 64, 1, 2)], Arrangement(offsets, 256))
