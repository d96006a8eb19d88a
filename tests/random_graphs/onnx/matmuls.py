"""Matrix products, and the patterns of transformers and recurrent networks."""

import numpy as np

from tests.random_graphs.growing import require
from tests.random_graphs.onnx.elementwise import ACTIVATIONS, binary, with_constant
from tests.random_graphs.onnx.operands import (
    either_way,
    is_never_empty,
    partner,
    static_size,
    swap_last_axes,
    written,
)

_MASKS = (-1e4, -1e9, float(np.finfo(np.float32).min), -np.inf)


def dense(g, x, weights=None):
    """`weights(shape, axis)` makes the matrix, whose output channels lie along `axis`."""
    depth = static_size(x, -1)
    shape = [depth, g.pick(depth, g.width())]
    if weights:
        y = g.op("MatMul", x, weights(shape, 1))
    elif g.chance(0.12):
        rows = static_size(x, -2)
        y = g.op("MatMul", g.normal([g.width(), rows], rows), x)
    elif g.chance(0.15):
        (batch,) = g.broadcast_shapes([[size or 1 for size in x.shape[:-2]]])
        y = g.op("MatMul", x, g.normal([*batch, *shape], depth))
    else:
        y = g.op("MatMul", x, g.normal(shape[:1] if x.rank > 1 and g.chance(0.05) else shape, depth))
    return either_way(g, "Add", y, g.normal([y.shape[-1] or 1])) if g.chance() else y


def feed_forward(g, x):
    y = dense(g, g.extend(dense(g, x), [*ACTIVATIONS, gelu]))
    return either_way(g, "Add", x, y) if y.shapes == x.shapes else y


def sibling_products(g, x):
    ending = g.pick(None, with_constant, binary, *ACTIVATIONS)
    results = [dense(g, x) for _ in range(g.integer(2, 3))]
    return [ending(g, y) for y in results] if ending else results


def product_of_tensors(g, x):
    require(x.rank > 1)
    return g.op("Mul", either_way(g, "MatMul", x, swap_last_axes(g, partner(g, x))), 0.125)


def gemm(g, x):
    x = x if x.rank == 2 else g.op("Flatten", x, axis=g.pick(1, -1))
    turns_x, turns_w, width = g.pick(0, 0, 1), g.integer(0, 1), g.width()
    depth = static_size(x, 1 - turns_x)
    w = g.normal([width, depth] if turns_w else [depth, width], depth)
    bias = g.pick(None, g.normal(g.pick([width], [1, width], [], [1])))
    factors = {"alpha": g.pick(1.0, 0.5), "beta": g.pick(1.0, 0.0, 2.0)}
    return g.op("Gemm", x, w, bias, transA=turns_x, transB=turns_w, **factors)


def einsum(g, x):
    letters, axis = "abcdef"[: x.rank], g.axis(x, static=True)
    result = "".join(g.shuffled(letters.replace(letters[axis], "z")))
    w = g.normal([g.width(), x.shape[axis]], x.shape[axis])
    return g.op("Einsum", x, w, equation=f"{letters},z{letters[axis]}->{result}")


def recurrent(g, x):
    require(x.rank == 3 and is_never_empty(x))
    (op, gates), hidden = g.pick(("LSTM", 4), ("GRU", 3), ("RNN", 1)), g.width()
    direction, ways = g.pick(("forward", 1), ("reverse", 1), ("bidirectional", 2))
    w, r = (g.normal([ways, gates * hidden, depth], depth) for depth in (static_size(x, 2), hidden))
    lengths = g.tensor(g.rng.integers(1, steps + 1, batch, np.int32) for steps, batch, _ in x.shapes)
    start = g.input([(ways, batch, hidden) for batch in x.sizes(1)])
    optional = [g.pick(None, item) for item in (g.normal([ways, 2 * gates * hidden]), lengths, start)]
    reset = {"linear_before_reset": g.integer(0, 1)} if op == "GRU" else {}
    return g.op(op, x, w, r, *optional, hidden_size=hidden, direction=direction, results=2, **reset)


def layer_norm(g, x):
    axis = g.pick(-1, -1, written(g, x, g.axis(x)))
    require(all(shape := x.shape[axis:]))
    if g.chance(0.3):
        return g.op("RMSNormalization", x, g.normal(shape), axis=axis, epsilon=0.01)
    return g.op(
        "LayerNormalization", x, g.normal(shape), g.pick(None, g.normal(shape)), axis=axis, epsilon=0.01
    )


def spelled_out_norm(g, x):
    """Layer or RMS normalisation as exporters write it, with an occasional slip."""
    require(x.rank and is_never_empty(x))
    axis = g.pick(-1, -1, g.axis(x))

    def mean(y):
        return g.op(
            "ReduceSum" if g.chance(0.08) else "ReduceMean", y, [g.axis(x) if g.chance(0.12) else axis]
        )

    centered = g.op("Sub", x, mean(x)) if g.chance(0.7) else x
    square = g.op("Pow", centered, 2.0) if g.chance() else g.op("Mul", centered, centered)
    deviation = g.op("Sqrt", either_way(g, "Add", mean(square), g.pick(0.01, 0.01, [0.3], [[[[0.1]]]])))
    top = x if g.chance(0.1) else centered
    y = (
        g.op("Div", top, deviation)
        if g.chance(0.7)
        else either_way(g, "Mul", top, g.op("Reciprocal", deviation))
    )
    return [centered, y] if g.chance(0.2) else y


def gelu(g, x):
    """GELU by `Erf` or by `Tanh`, with its factors in any order and an occasional slip."""

    def nearly(number):
        return g.pick(*[number] * 6, number * 1.02, -number, [[[number]]])

    if g.chance(0.3):
        cubic = g.op("Add", x, either_way(g, "Mul", g.op("Pow", x, 3.0), nearly(0.044715)))
        curve = g.op("Tanh", either_way(g, "Mul", cubic, nearly((2 / np.pi) ** 0.5)))
    else:
        scaled = g.op("Div", x, nearly(2**0.5)) if g.chance() else either_way(g, "Mul", x, nearly(0.5**0.5))
        curve = g.op("Erf", scaled)
    factors = [partner(g, x) if g.chance(0.12) else x, either_way(g, "Add", curve, nearly(1.0)), nearly(0.5)]
    a, b, c = g.shuffled(factors)
    return either_way(g, "Mul", g.op("Mul", a, b), c)


def attention(g, x):
    """Attention to `x` itself or to new inputs, which may broadcast over the batch."""
    require(x.rank > 1)
    if g.chance(0.4):
        return _attend(g, x, swap_last_axes(g, x), x)
    lengths = np.resize(g.rng.integers(1, 41, g.pick(1, g.run_count)), g.run_count).tolist()
    batches, width = [shape[:-2] for shape in x.shapes], g.width()
    key_batches = g.broadcast_shapes(batches, keep=0.8)
    value_batches = key_batches if g.chance(0.8) else g.broadcast_shapes(batches)
    keys = g.input([(*b, depth, n) for b, depth, n in zip(key_batches, x.sizes(-1), lengths, strict=True)])
    values = g.input([(*b, n, width) for b, n in zip(value_batches, lengths, strict=True)])
    return _attend(g, x, keys, values)


def multi_head_attention(g, x):
    require(x.rank == 3)
    depth, heads, size = static_size(x, 2), g.pick(2, 3, 4), g.pick(1, 4, 8, 16, 20, 32)
    counts = [heads, *[g.pick(1, heads, heads, heads)] * 2]
    q, k, v = (g.op("MatMul", x, g.normal([depth, count * size], depth)) for count in counts)
    if g.chance(0.15):
        require(is_never_empty(x))
        return g.op(
            "Attention", q, k, v, q_num_heads=heads, kv_num_heads=counts[1], is_causal=g.integer(0, 1)
        )
    orders = [0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]
    split = [
        g.op("Transpose", g.op("Reshape", y, [0, 0, count, size]), perm=order)
        for y, count, order in zip((q, k, v), counts, orders, strict=True)
    ]
    return g.op("Reshape", g.op("Transpose", _attend(g, *split), perm=orders[0]), [0, 0, heads * size])


def _attend(g, queries, keys, values):
    scores = g.op("MatMul", g.op("Mul", queries, g.pick(0.3, -0.3)) if g.chance(0.3) else queries, keys)
    for _ in range(g.integer(0, 3)):
        scores = g.pick(_scaled, _scaled, _biased, _masked, _masked, _filled, _filled)(g, scores)
    return g.op("MatMul", g.op("Softmax", scores, axis=-2 if g.chance(0.12) else -1), values)


def _scaled(g, scores):
    return g.op(g.pick("Mul", "Div"), scores, g.pick(0.25, 3.0, 3.0, [[2.0]], -1.5))


def _biased(g, scores):
    return either_way(g, g.pick("Add", "Add", "Sub"), scores, g.input(g.broadcast_shapes(scores.shapes, 0.7)))


def _masked(g, scores):
    """Add a mask. A moderate one spares a key in each row, or else its rounding would decide the result."""
    shapes, fill = g.broadcast_shapes(scores.shapes, 0.7), g.choice(_MASKS)
    require(shapes[0])

    def draw(shape):
        is_kept = g.rng.random(shape) < 0.7
        is_kept[..., :1] |= fill > -1e30
        return np.where(is_kept, 0, fill).astype(np.float32)

    return either_way(g, "Add", scores, g.input(shapes, draw))


def _filled(g, scores):
    is_kept = g.input(g.broadcast_shapes(scores.shapes, 0.7), lambda shape: g.rng.random(shape) < 0.6)
    return g.op("Where", is_kept, *g.shuffled([scores, g.choice(_MASKS)]))


PIECES = [*[dense] * 3, feed_forward, sibling_products, product_of_tensors, gemm, einsum, recurrent]
PIECES += [layer_norm, spelled_out_norm, spelled_out_norm, gelu, attention, attention, multi_head_attention]
