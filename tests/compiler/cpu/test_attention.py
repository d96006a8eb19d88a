"""What attention for language models compiles to."""

import numpy as np
import pytest

from nnjit.compiler.formats.onnx.microsoft.attention import multi_head_attention
from nnjit.compiler.formats.onnx.microsoft.grouped_attention import group_query_attention
from nnjit.compiler.formats.onnx.operators.attention import attend, attention
from nnjit.compiler.graph import constant, size_tensor
from nnjit.compiler.ops.elementwise import cast
from nnjit.compiler.ops.matmuls import Attention
from nnjit.compiler.ops.movement import reshape
from tests.compiler.optimize.support import optimized
from tests.guarded import Guarded

ANGLES = np.arange(64, dtype=np.float32).reshape(16, 4)


def grouped(x, **options):
    total = size_tensor(x.shape[1])
    tables = constant(np.cos(ANGLES)), constant(np.sin(ANGLES))
    heads = {"num_heads": 4, "kv_num_heads": 1}
    return group_query_attention(x, *[None] * 4, reshape(total - 1, [1]), total, *tables, **heads, **options)[
        0
    ]


CAUSAL = {
    "GroupQueryAttention": grouped,
    "window, cap and sinks": lambda x: grouped(x, local_window_size=3, softcap=2.0, smooth_softmax=1),
    "Attention": lambda x: attention(x, x, x, is_causal=1, q_num_heads=2, kv_num_heads=2, outputs=1)[0],
    "MultiHeadAttention": lambda x: multi_head_attention(x, x, x, num_heads=2, unidirectional=1, outputs=1)[
        0
    ],
}


@pytest.mark.parametrize("build", CAUSAL.values(), ids=CAUSAL)
def test_causal_attention_has_bounds_and_no_mask(build):
    node = optimized(build, (1, "t", 48)).only(Attention)
    masks, _, bounds = node.op.scoring(node.inputs[3:])
    assert (len(masks), len(bounds)) == (0, 2)


def test_packed_queries_and_keys_turn_in_one_step(check, normal):
    guarded = check(lambda x: grouped(x, do_rotary=1), normal(1, 5, 48), optimized=True)
    assert [step.label for step in guarded.program.steps].count("mul+add") == 1


def test_a_float16_cache_is_read_in_place_and_alike_on_any_threads(compiler, normal):
    if not compiler.target.converts_float16:
        pytest.skip("the target has no float16")

    def step(q, k, v):
        return attend(q, cast(k, np.float32), cast(v, np.float32), None, None)

    inputs = normal(1, 6, 1, 16), *normal(2, 1, 2, 700, 16).astype(np.float16)
    one, two = (Guarded(compiler, step, *inputs, threads=threads) for threads in (1, 2))
    assert {step.label for step in one.program.steps} == {"Attention"}
    one.check(*inputs)
    np.testing.assert_array_equal(one.run(*inputs), two.run(*inputs))


def test_skipping_masked_keys_changes_no_result(check, normal):
    def inputs(queries, keys, shown, hiding=-1e9):
        mask = np.where(shown(*np.ogrid[:queries, :keys]), normal(queries, keys), np.float32(hiding))
        return [normal(2, queries, 8), normal(2, keys, 8), normal(2, keys, 8), mask]

    causal = inputs(300, 300, lambda query, key: key <= query)
    guarded = check(lambda *x: Attention.of(*x, scale=0.3), *causal, dynamic_axes=[(1,), (1,), (1,), (0, 1)])
    for hiding in (-np.inf, np.finfo("f").min, -1e9):
        guarded.check(*inputs(70, 400, lambda query, key: (key > 150) & (key < 200 + query), hiding))
        guarded.check(
            *inputs(70, 160, lambda query, key: (key < 90) & (query != 66), hiding)
        )  # One sees none.
    for operand, value in [(1, np.nan), (1, 1e12), (2, np.nan)]:
        padded = inputs(40, 100, lambda query, key: key < 50)
        padded[operand][1, 77, 3] = value
        guarded.check(*padded)
