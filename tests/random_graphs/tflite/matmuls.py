"""Matrix products, attention and recurrent layers."""

import numpy as np
from ml_dtypes import int4

from tests.random_graphs.growing import MOST_ELEMENTS, require
from tests.random_graphs.tflite.elementwise import on_fixed_grid
from tests.random_graphs.tflite.operands import (
    activation,
    as_float,
    computed,
    constant_like,
    indices_below,
    is_float,
    is_never_empty,
    moved,
    partner,
    reach,
    reshaped,
    select,
    sizes_of,
    static_size,
    typed,
    weights,
)
from tests.random_graphs.tflite.writing import Kind
from tests.tflite_writer import RELU6, TANH, Blockwise


def fully_connected(g, x, width=None):
    depth = static_size(x, -1)
    w, bias = weights(g, x, [width or g.pick(depth, g.width()), depth], 0)
    if is_float(x) and depth % 16 == 0 and g.chance(0.4):
        block = g.choice(n for n in (16, 32, 64) if depth % n == 0)
        scales = np.float16(g.rng.uniform(0.1, 0.3, (w.shape[0], depth // block)) / depth**0.5)
        kind = Kind("int4", Blockwise(block, scales), meets_floats=True)
        w = g.constant(g.rng.integers(-8, 8, w.shape), int4, kind)
    fields = {"table": "FullyConnected", "keepNumDims": bool(width) or g.chance(0.7), **activation(g)}
    return computed(g, x, reach(x), "FULLY_CONNECTED", x, w, g.pick(bias, bias, None), **fields)


def siblings(g, x):
    return [fully_connected(g, x) for _ in range(g.integer(2, 3))]


def _product(g, a, b, largest, **fields):
    require(2 <= min(a.rank, b.rank) <= max(a.rank, b.rank) <= 5 and a.dtype != np.uint8)
    return computed(g, a, largest, "BATCH_MATMUL", a, b, table="BatchMatMul", **fields)


def batch_matmul(g, x):
    require(x.rank > 1 and is_never_empty(x))
    if g.chance():
        y = partner(g, x)
        require(y.rank > 1 and y.sizes(-1) == x.sizes(-1) and is_never_empty(y))
        return _product(g, x, y, reach(x) * reach(y) * 4, adjY=True)
    turns_x, turns_y = g.chance(0.2), g.chance(0.3)
    depth, (batch,) = static_size(x, -1 - turns_x), g.broadcast_shapes([[n or 1 for n in x.shape[:-2]]])
    sides = [g.width(), depth] if turns_y else [depth, g.width()]
    return _product(
        g, x, constant_like(g, x, g.normal([*batch, *sides], depth)), reach(x), adjX=turns_x, adjY=turns_y
    )


def attention(g, x):
    require(x.rank == 3 and is_never_empty(x) and max(n * m * m for n, m, _ in x.shapes) < MOST_ELEMENTS // 4)
    heads, depth, outer = g.pick(1, 2, 3, 4), g.pick(4, 8, 16, 20, 32), sizes_of(g, x)[:2]

    def split_heads(y):
        y = reshaped(g, y, [*outer, heads, depth])
        return moved(g, y, "TRANSPOSE", y, [0, 2, 1, 3])

    q, k, v = (split_heads(fully_connected(g, x, heads * depth)) for _ in range(3))
    scores = _product(g, q, k, reach(q) * reach(k) * 2, adjY=True)
    if g.chance(0.7):
        scores = computed(g, x, reach(scores) / 4, "MUL", scores, constant_like(g, x, np.float32(0.25)))
    if is_float(x) and g.chance():
        shapes, fill = g.broadcast_shapes(scores.shapes, 0.7), g.pick(-1e4, -1e9)
        is_kept = g.input(shapes, lambda shape: np.asarray(g.rng.random(shape) < 0.7))
        scores = select(g, is_kept, scores, fill)
    require(x.dtype != np.int16)
    y = _product(g, on_fixed_grid(g, "unit", "SOFTMAX", scores, table="Softmax", beta=1.0), v, reach(v))
    return reshaped(g, moved(g, y, "TRANSPOSE", y, [0, 2, 1, 3]), [*outer, heads * depth])


def embedding(g, x):
    require(x.rank == 2 and is_float(x))
    rows = g.integer(1, 40)
    table, _ = weights(g, x, [rows, static_size(x, 1)], 0)
    ids = indices_below(g, rows, [shape[:1] for shape in x.shapes])
    return moved(g, x, "ADD", x, moved(g, x, "EMBEDDING_LOOKUP", ids, table))


def _state(g, *shape):
    return g.constant(np.zeros(shape, np.float32), declared=Kind("float32", is_variable=True))


def recurrent(g, x):
    require(x.rank == 3 and is_never_empty(x))
    x, time_major, cells = as_float(g, x), g.chance(), g.width()
    batch, depth = static_size(x, int(time_major)), static_size(x, 2)
    fields = {"timeMajor": time_major, "fusedActivationFunction": g.pick(TANH, TANH, RELU6)}

    def rnn():
        return (
            g.normal([cells, depth], depth),
            g.normal([cells, cells], 4 * cells),
            g.normal([cells]),
            _state(g, batch, cells),
        )

    is_coupled, has_peepholes, projected = g.chance(0.2), g.chance(0.3), g.chance(0.3) and g.width()

    def lstm():
        def per_gate(*shape, fan_in=1):
            return [None if is_coupled and not gate else g.normal(shape, fan_in) for gate in range(4)]

        width = projected or cells
        matrices = *per_gate(cells, depth, fan_in=depth), *per_gate(cells, width, fan_in=4 * width)
        peepholes = per_gate(cells)[:3] if has_peepholes else [None] * 3
        projection = [g.normal([width, cells], cells), g.normal([width])] if projected else [None] * 2
        return [
            *matrices,
            *peepholes,
            *per_gate(cells),
            *projection,
            _state(g, batch, width),
            _state(g, batch, cells),
        ]

    match g.integer(0, 3):
        case 0:
            return moved(g, x, "UNIDIRECTIONAL_SEQUENCE_RNN", x, *rnn(), table="SequenceRNN", **fields)
        case 1:
            fields |= {"table": "BidirectionalSequenceRNN", "mergeOutputs": True}
            return moved(g, x, "BIDIRECTIONAL_SEQUENCE_RNN", x, *rnn(), *rnn(), *[None] * 3, **fields)
        case 2:
            fields |= {"table": "UnidirectionalSequenceLSTM", "cellClip": g.pick(0.0, 2.0)}
            return moved(g, x, "UNIDIRECTIONAL_SEQUENCE_LSTM", x, *lstm(), **fields)
    ahead, back = lstm(), lstm()
    operands = x, *ahead[:-2], *back[:-2], *ahead[-2:], *back[-2:], *[None] * 9
    return moved(
        g, x, "BIDIRECTIONAL_SEQUENCE_LSTM", *operands, count=2, table="BidirectionalSequenceLSTM", **fields
    )


def svdf(g, x):
    require(x.rank == 2)
    x, (batch, depth) = as_float(g, x), (static_size(x, axis) for axis in (0, 1))
    units, rank, length = g.width(), g.pick(1, 2), g.pick(1, 4)
    filters = g.normal([units * rank, depth], depth), g.normal([units * rank, length])
    operands = x, *filters, g.normal([units]), _state(g, batch, units * rank * length)
    return moved(g, x, "SVDF", *operands, table="SVDF", rank=rank, **activation(g))


def spectrum(g, x):
    require(x.rank >= 2 and is_never_empty(x))
    x = as_float(g, x)
    z = typed(g, "complex64", "RFFT2D", x, [g.pick(1, 1, 2, 8), g.pick(2, 8, 32)])
    if g.chance():
        z = reshaped(g, z, [-1, z.shape[-1]])
    if g.chance(0.3):
        z = moved(g, z, "MUL", z, np.complex64(g.normal(z.shape[-1:]) + 1j * g.normal(z.shape[-1:])))
    return typed(g, "float32", g.pick("REAL", "IMAG", "COMPLEX_ABS"), z)


PIECES = [
    *[fully_connected] * 4,
    siblings,
    batch_matmul,
    batch_matmul,
    attention,
    attention,
    embedding,
    recurrent,
    svdf,
    spectrum,
]
