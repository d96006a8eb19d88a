import itertools

from hypothesis import given
from hypothesis import strategies as st

from nnjit.compiler.arena import Block, arrange, share_buffers
from nnjit.compiler.graph import dims

N, M = dims.symbol("n"), dims.symbol("m")
BLOCKS = st.lists(
    st.builds(
        lambda nbytes, first, life: Block(
            nbytes, dims.evaluate(nbytes, {"n": 5, "m": 5}), first, first + life
        ),
        st.builds(
            lambda a, b: a * b, st.integers(0, 300), st.sampled_from([1, 1, N, M, N * M, N // 2, N * N])
        ),
        st.integers(0, 8),
        st.integers(0, 4),
    ),
    max_size=12,
)


def live_together(a, b):
    return max(a.first, b.first) <= min(a.last, b.last)


def arranged(blocks, **sizes):
    def define(size):
        sizes[name := f"defined{len(sizes)}"] = dims.evaluate(size, sizes)
        return dims.symbol(name) if isinstance(size, dims.Expr) else size

    offsets, total = arrange(blocks, 64, define)
    lengths = [dims.evaluate(block.nbytes, sizes) for block in blocks]
    return [dims.evaluate(offset, sizes) for offset in offsets], lengths, dims.evaluate(total, sizes)


@given(BLOCKS, st.integers(0, 40), st.integers(0, 40))
def test_an_order_for_typical_sizes_is_valid_for_all(blocks, n, m):
    offsets, lengths, total = arranged(blocks, n=n, m=m)
    assert all(
        offset % 64 == 0 and 0 <= offset <= total - n for offset, n in zip(offsets, lengths, strict=True)
    )
    for i, j in itertools.combinations(range(len(blocks)), 2):
        overlap = max(offsets[i], offsets[j]) < min(offsets[i] + lengths[i], offsets[j] + lengths[j])
        assert not (overlap and live_together(blocks[i], blocks[j]))


@given(BLOCKS)
def test_blocks_that_live_together_get_different_buffers(blocks):
    numbers = share_buffers(blocks)
    for (a, one), (b, other) in itertools.combinations(zip(blocks, numbers, strict=True), 2):
        assert one != other or not live_together(a, b)


def test_a_long_chain_needs_two_blocks():
    chain = [Block(64 * N, 640, n, n + 1) for n in range(5000)]
    assert arranged(chain, n=7)[2] == 2 * 64 * 7 and len(set(share_buffers(chain))) == 2


def test_the_bytes_freed_last_are_taken_first():
    lives = [(0, 0), (0, 9), (0, 1), (0, 9), (2, 3)]
    offsets = arranged([Block(64, 64, *life) for life in lives])[0]
    assert offsets[4] == offsets[2]
