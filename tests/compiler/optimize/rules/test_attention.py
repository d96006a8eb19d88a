import numpy as np
import pytest

from nnjit.compiler.graph import constant
from nnjit.compiler.ops.elementwise import apply, cast, where
from nnjit.compiler.ops.matmuls import Attention, MatMul
from nnjit.compiler.ops.movement import broadcast, move_axis, reshape, unsqueeze
from nnjit.compiler.ops.reduction import softmax
from tests.compiler.optimize.support import optimized, weights

LOWEST = np.finfo(np.float32).min
HEADS = ("n", 3, "t", 4)
KEEP = np.tril(np.ones((7, 7), bool), -1)  # The first row is fully masked.


def scores(q, k):
    return MatMul.of(q, move_axis(k, -1, -2))


def guarded(p):
    return where(apply("ne", p, p), 0, p)


def merged(x):
    return reshape(x, (-1, *x.shape[2:]))


WEIGHTS = {
    "plain": lambda q, k, m, keep: softmax(scores(q, k), -1),
    "scaled scores": lambda q, k, m, keep: softmax(scores(q, k) / 3 + m, -1),
    "scaled after the mask": lambda q, k, m, keep: softmax((m + scores(q, k)) * 0.3, -1),
    "scaled operands": lambda q, k, m, keep: softmax(MatMul.of(q * 0.7, move_axis(k, -1, -2) * 0.6) + m, -1),
    "scaled before a view": lambda q, k, m, keep: softmax(scores(q, k * 0.6), -1),
    "where": lambda q, k, m, keep: softmax(where(keep, scores(q, k), LOWEST) + m, -1),
    "masked fill": lambda q, k, m, keep: softmax(where(~keep, -np.inf, scores(q, k)), -1),
    "mild fill": lambda q, k, m, keep: softmax(where(keep, scores(q, k), -4) * 0.5, -1),
    "two fills": lambda q, k, m, keep: softmax(where(m < 0, -9, where(keep, scores(q, k) + m, -4)), -1),
    "guard": lambda q, k, m, keep: guarded(softmax(scores(q, k) + where(keep, m, -np.inf), -1)),
}


def attend(build):
    def network(q, k, v, mask):
        keep = apply("ne", weights(7, 7) * KEEP, 0)
        return build(q, k, v, mask, keep)

    return optimized(network, *[("n", 3, 7, 4)] * 3, ("n", 1, 1, 7))


@pytest.mark.parametrize("form", WEIGHTS)
def test_attention(form):
    result = attend(lambda q, k, v, m, keep: MatMul.of(WEIGHTS[form](q, k, m, keep), v))
    attention = result.only(Attention)
    assert attention.inputs[:3] == tuple(result.graph.inputs[:3])
    assert attention.op.zero_nan == (form == "guard")


@pytest.mark.parametrize("added", [LOWEST, -np.inf])
@pytest.mark.parametrize("inverted", [False, True])
def test_a_fill_replaces_the_masks_before_it(added, inverted):
    def network(q, k, v, m, keep):
        s = scores(q, k) + where(m < 0, added, m)
        return MatMul.of(softmax(where(~keep, LOWEST, s) if inverted else where(keep, s, LOWEST), -1), v)

    assert attend(network).kinds["Attention"] == 1


@pytest.mark.parametrize("garbage", [np.nan, np.inf, 1e37])
def test_only_a_fill_hides_any_score(garbage):
    def network(q, k, v):
        s = where(constant(np.arange(7) != 5), scores(q, k), -1e30) + np.where(np.arange(7) == 6, -np.inf, 0)
        return MatMul.of(softmax(s, -1), v)

    k = np.ones((2, 7, 4), np.float32)
    k[0, 5] = k[1, 6] = garbage
    assert optimized(network, (2, 3, 4), k, (2, 7, 4)).kinds == {"Attention": 1}


@pytest.mark.parametrize("masked", [True, False])
def test_heads_merged_into_the_batch(masked):
    def network(q, k, v, mask):
        s = scores(merged(q), merged(k))
        s = merged(reshape(s, (*q.shape[:3], -1)) + mask) if masked else s
        return reshape(MatMul.of(softmax(s, -1), merged(v)), v.shape)

    assert optimized(network, HEADS, HEADS, HEADS, ("n", 1, "t", "t")).kinds == {"Attention": 1}


def test_a_fill_replaces_a_mask_that_was_added_to_merged_heads():
    def network(q, k, v, m):
        s = reshape(scores(merged(q), merged(k)) + where(m < 0, LOWEST, m), (2, 3, 7, 7))
        return MatMul.of(softmax(where(constant(KEEP), s, LOWEST), -1), v)

    assert optimized(network, *[(2, 3, 7, 4)] * 3, (6, 7, 7)).kinds["Attention"] == 1


def test_masks_for_heads_and_for_windows():
    def network(q, k, v):
        s = scores(merged(q), merged(k)) + weights(3, 5, 5)
        s = merged(reshape(s, (-1, 2, 3, 5, 5)) + weights(2, 1, 5, 5))
        return reshape(MatMul.of(softmax(s, -1), merged(v)), v.shape)

    assert optimized(network, *[("n", 2, 3, 5, 4)] * 3).kinds == {"Attention": 1}


@pytest.mark.parametrize("mask", [("n", 1, "t", "t"), (6, 1, "t"), ("t",)])
def test_grouped_queries_read_their_keys_in_place(mask):
    def repeated(x):
        n, heads, *rest = x.shape
        return reshape(broadcast(unsqueeze(x, 2), (n, heads, 2, *rest)), (n, 2 * heads, *rest))

    def network(q, k, v, mask):
        return MatMul.of(softmax(scores(q, repeated(k)) + mask, -1), repeated(v))

    attention = optimized(network, ("n", 6, "t", 4), HEADS, HEADS, mask).only(Attention)
    assert [x.op.name for x in attention.inputs[1:3]] == ["Broadcast", "Broadcast"]


def test_keys_and_values_shared_by_the_heads():
    shared = ("n", 1, "t", 4)
    result = optimized(lambda q, k, v: MatMul.of(softmax(scores(q, k), -1), v), HEADS, shared, shared)
    assert result.kinds == {"Attention": 1}


LOOK_ALIKES = {
    "other axis": lambda q, k, v, m, keep: MatMul.of(softmax(scores(q, k), -2), v),
    "log": lambda q, k, v, m, keep: MatMul.of(softmax(scores(q, k), -1, log=True), v),
    "varying fill": lambda q, k, v, m, keep: MatMul.of(softmax(where(keep, scores(q, k), m), -1), v),
    "fill over a regrouped mask": lambda q, k, v, m, keep: MatMul.of(
        softmax(where(keep, merged(scores(q, k) + where(m < 0, LOWEST, m)), LOWEST), -1), merged(v)
    ),
    "scale per key": lambda q, k, v, m, keep: MatMul.of(softmax(scores(q, k) * weights(7), -1), v),
    "weights returned": lambda q, k, v, m, keep: [p := softmax(scores(q, k), -1), MatMul.of(p, v)],
    "scores returned": lambda q, k, v, m, keep: [s := scores(q, k), MatMul.of(softmax(s + m, -1), v)],
    "mask widens": lambda q, k, v, m, keep: MatMul.of(softmax(scores(q, k) + weights(2, 1, 1, 1, 7), -1), v),
}


@pytest.mark.parametrize("build", LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_look_alikes_are_no_attention(build):
    assert "Attention" not in attend(build).kinds


@pytest.mark.parametrize("dtype", [np.float16, np.int16])
def test_a_softmax_in_float32_within_a_16_bit_model(dtype):
    def through(x):
        return cast(cast(x, dtype), np.float32)

    def network(q, k, v, mask):
        return MatMul.of(through(softmax(through(scores(q, k) + mask), -1)), v)

    result = optimized(network, *[("n", 3, 7, 4)] * 3, ("n", 1, 1, 7), tolerance=2.0**-9)
    assert result.kinds["Attention"] == (dtype == np.float16)


@pytest.mark.parametrize("form", WEIGHTS)
def test_weights_on_the_right(form):
    def network(q, k, v, m, keep):
        return MatMul.of(move_axis(v, -1, -2), move_axis(WEIGHTS[form](q, k, m, keep), -1, -2))

    result = attend(network)
    assert result.only(Attention).inputs[:3] == tuple(result.graph.inputs[:3])


@pytest.mark.parametrize("axis", [-1, -2])
def test_weights_on_the_right_need_a_softmax_over_their_rows(axis):
    def network(q, k, v, m, keep):
        return MatMul.of(move_axis(v, -1, -2), softmax(where(keep, scores(k, q) / 3, -4) + m, axis))

    assert attend(network).kinds["Attention"] == (axis == -2)
