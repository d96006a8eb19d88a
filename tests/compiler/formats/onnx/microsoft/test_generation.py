"""A small hybrid language model, with open sizes, run from its prompt on, step by step."""

import numpy as np
import pytest

import nnjit
from tests.compiler.formats.onnx.microsoft.support import f, i32, scales, u8
from tests.onnx_writer import parse, peer

MODEL = """
step (float[B, S, 32] x, int32[B] last, int32 total, float[B, 1, P, 16] k, float[B, 1, P, 16] v,
      float[B, 2, 32] taps, float[B, 2, 16, 16] state) => (y, next_k, next_v, next_taps, next_state) {
    qkv = com.microsoft.MatMulNBits<K=32, N=64, block_size=32>(x, codes, steps)
    a, next_k, next_v = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1, local_window_size=4>(
        qkv, , , k, v, last, total, , , , , sinks)
    c, next_taps = com.microsoft.CausalConvWithState<channels_last=1, activation="silu">(a, kernel, , taps)
    rate = Sigmoid(c)
    decay = Neg(rate)
    h, next_state = com.microsoft.LinearAttention<q_num_heads=2, kv_num_heads=2, update_rule="gated">(
        c, a, x, state, decay)
    rows = Flatten<axis=2>(h)
    logits = MatMul(rows, router)
    y = com.microsoft.QMoE<k=2, activation_type="swiglu", swiglu_fusion=1>(
        h, logits, up, up_steps, , down, down_steps)
}
"""


@pytest.mark.parametrize("backends", [["reference"], pytest.param(None, marks=pytest.mark.slow)])
def test_every_step_is_like_the_peers(backends):
    layers = {"codes": u8(64, 1, 16), "steps": scales(64), "sinks": f(2), "kernel": f(32, 1, 3)}
    experts = {
        "up": u8(4, 64, 16),
        "up_steps": scales(4, 64),
        "down": u8(4, 32, 16),
        "down_steps": scales(4, 32),
    }
    model = parse(MODEL, router=f(32, 4), **layers, **experts)
    carried = {"k": f(2, 1, 0, 16), "v": f(2, 1, 0, 16), "taps": f(2, 2, 32), "state": f(2, 2, 16, 16)}
    judge = peer(model)
    with nnjit.load(model, backends) as net:
        for length in (5, 1, 1, 1):
            total = carried["k"].shape[2] + length
            feed = {"x": f(2, length, 32), "last": i32([total - 1] * 2), "total": i32(total), **carried}
            results = list(net.run(feed).values())
            for actual, expected in zip(results, judge.run(None, feed), strict=True):
                np.testing.assert_allclose(actual, expected, 1e-4, 1e-5)
            carried = dict(zip(carried, results[1:], strict=True))
