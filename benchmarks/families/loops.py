"""ONNX's Loop and TFLite's WHILE, with trips that data counts or ends."""

from pathlib import Path

import numpy as np

from benchmarks.families.model import Model, save_module, save_text, seeded_torch

_CELLS, _WORDS, _LONGEST = 256, 100, 120


def alignment(path):
    """Three nested TorchScript loops that fill a 2 × 40 × 8 alignment, one element at a time."""
    torch = seeded_torch()

    class Alignment(torch.nn.Module):
        def forward(self, durations, x):
            chosen = torch.zeros(durations.size(0), 40, durations.size(1))
            for batch in range(durations.size(0)):
                frame = 0
                for token in range(durations.size(1)):
                    for _ in range(int(durations[batch, token])):
                        chosen[batch, frame, token] = 1.0
                        frame += 1
            return chosen @ x

    save_module(torch.jit.script(Alignment()), _alignment_inputs, path)


def _alignment_inputs(rng):
    return {"durations": rng.integers(1, 6, (2, 8)), "x": rng.standard_normal((2, 8, 16), np.float32)}


def halting(path):
    """A recurrence that stops when its halting scores have used up a budget, after about 1,000 trips."""
    graph = """halting (float[1, 64] x, float budget) => (float[1, 64] y) <bool yes = {1}> {
        y, rest = Loop(, yes, x, budget) <body = step (int64 trip, bool on, float[1, 64] h, float left)
            => (bool more, float[1, 64] next, float less) <float zero = {0}> {
            a = MatMul(h, w)  b = Add(a, x)  next = Tanh(b)
            gates = Sigmoid(next)  score = ReduceMean<keepdims = 0>(gates)
            less = Sub(left, score)  more = Greater(less, zero) }> }"""
    save_text(graph, {"w": np.random.default_rng(0).standard_normal((64, 64), np.float32) / 16}, path)


def _halting_inputs(rng):
    return {"x": rng.standard_normal((1, 64), np.float32), "budget": np.array(rng.uniform(400, 600), "f")}


def keras_bilstm(path):
    """A bidirectional LSTM tagger as tf2onnx writes it: a Loop for each direction, with dynamic sizes."""

    def direction(name, x):
        return f"""
        {name}_n, {name}_h, {name}_c, {name} = Loop(steps, yes, start, zeros, zeros) <body = {name}_body
            (int64 trip, bool on, int32 i, float[?,?] h, float[?,?] c)
            => (bool more, int32 next, float[?,?] h2, float[?,?] c2, float[?,?] out) {{
            item = Gather({x}, i)  a = MatMul(item, {name}_w)  b = MatMul(h, {name}_r)
            s = Add(a, b)  z = Add(s, {name}_bias)  zi, zf, zc, zo = Split<axis=1>(z)
            gi = Sigmoid(zi)  gf = Sigmoid(zf)  gc = Tanh(zc)  go = Sigmoid(zo)
            old = Mul(gf, c)  new = Mul(gi, gc)  c2 = Add(old, new)  t = Tanh(c2)  h2 = Mul(go, t)
            out = Identity(h2)  next = Add(i, one)  more = Less(next, steps32) }}>"""

    graph = f"""tagger (int64[batch, length] tokens) => (float[length, batch, 16] tags)
        <bool yes = {{1}}, int32 start = {{0}}, int32 one = {{1}}, int64 first = {{0}},
         int64[1] second = {{1}}, int64[1] cells = {{{_CELLS}}}, int64[1] back = {{-1}},
         int64[1] end = {{-999999}}, int64[1] time = {{0}}> {{
        e = Gather(table, tokens)  x = Transpose<perm=[1,0,2]>(e)  shape = Shape(x)
        steps = Gather(shape, first)  steps32 = Cast<to=6>(steps)  rows = Gather(shape, second)
        size = Concat<axis=0>(rows, cells)  zeros = ConstantOfShape(size)
        flipped = Slice(x, back, end, time, back)
        {direction("forward", "x")}  {direction("backward", "flipped")}
        aligned = Slice(backward, back, end, time, back)
        both = Add(forward, aligned)  tags = MatMul(both, head) }}"""
    rng, shapes = np.random.default_rng(0), {"table": (_WORDS, _CELLS), "head": (_CELLS, 16)}
    for name in ("forward", "backward"):
        shapes |= dict.fromkeys([f"{name}_w", f"{name}_r"], (_CELLS, 4 * _CELLS))
        shapes[f"{name}_bias"] = (4 * _CELLS,)
    save_text(graph, {name: rng.standard_normal(shape, "f") / 16 for name, shape in shapes.items()}, path, 13)


def _tagger_inputs(rng):
    return {"tokens": rng.integers(0, _WORDS, (1, rng.integers(80, _LONGEST)))}


def _save_lstm_loop(path, is_greedy):
    """Write a WHILE around an LSTM cell, as TFLite's converter does.

    It reads `length` of the tokens or, if it `is_greedy`, writes each token's likeliest successor after it.
    """
    from tests.tflite_writer import Writer, options

    rng, writer, row = np.random.default_rng(0), Writer(), (1, _CELLS)
    kinds = {"i": ((), "int32"), "length": ((), "int32"), "tokens": ((_LONGEST + 1,), "int32")}
    kinds |= {"h": (row, "float32"), "c": (row, "float32")}
    condition, body = writer.subgraph(), writer.subgraph()
    i, length, *_ = (condition.input(name, *kind) for name, kind in kinds.items())
    condition.output(condition.op("LESS", i, length, dtype="bool"))

    def weights(*shape):
        return rng.standard_normal(shape, np.float32) / 16

    def dense(x, width):
        operands = x, weights(width, _CELLS), weights(width)
        return body.op("FULLY_CONNECTED", *operands, options=options("FullyConnected"), shape=(1, width))

    def each(op, *operands):
        return body.op(op, *operands, shape=row)

    def vector(scalar):
        return body.op("RESHAPE", scalar, np.int32([1]), shape=(1,), dtype="int32")

    one = np.array(1, np.int32)
    i, length, tokens, h, c = (body.input(name, *kind) for name, kind in kinds.items())
    token = body.op("GATHER", tokens, vector(i), options=options("Gather"), shape=(1,), dtype="int32")
    x = body.op("GATHER", 16 * weights(_WORDS, _CELLS), token, options=options("Gather"), shape=row)
    z = body.op("ADD", dense(x, 4 * _CELLS), dense(h, 4 * _CELLS), shape=(1, 4 * _CELLS))
    parts = [body.tensor(shape=row) for _ in range(4)]
    zi, zf, zc, zo = body.op("SPLIT", one, z, options=options("Split", numSplits=4), outputs=parts)
    c = each("ADD", each("MUL", each("LOGISTIC", zf), c), each("MUL", each("LOGISTIC", zi), each("TANH", zc)))
    h = each("MUL", each("LOGISTIC", zo), each("TANH", c))
    i = body.op("ADD", i, one, dtype="int32")
    if is_greedy:
        as_int32 = options("ArgMax", outputType=2)
        best = body.op("ARG_MAX", dense(h, _WORDS), one, options=as_int32, shape=(1,), dtype="int32")
        tokens = body.op(
            "DYNAMIC_UPDATE_SLICE", tokens, best, vector(i), shape=(_LONGEST + 1,), dtype="int32"
        )
    body.output(i, length, tokens, h, c)

    given = [writer.input(name, *kinds[name]) for name in ("length", "tokens")]
    first = np.array(0, np.int32), *given, np.zeros(row, "f"), np.zeros(row, "f")
    last = [writer.tensor(f"last_{name}", *kind) for name, kind in kinds.items()]
    bodies = options("While", condSubgraphIndex=condition.index, bodySubgraphIndex=body.index)
    writer.output(*writer.op("WHILE", *first, options=bodies, outputs=last)[2:4])
    Path(path).write_bytes(writer.to_bytes())


def while_lstm(path):
    _save_lstm_loop(path, is_greedy=False)


def while_decoder(path):
    _save_lstm_loop(path, is_greedy=True)


def _while_inputs(rng):
    length = np.array(rng.integers(20, _LONGEST), np.int32)
    return {"length": length, "tokens": rng.integers(0, _WORDS, _LONGEST + 1, np.int32)}


MODELS = [
    Model("alignment", alignment, _alignment_inputs),
    Model("halting", halting, _halting_inputs),
    Model("keras_bilstm", keras_bilstm, _tagger_inputs),
    Model("while_lstm", while_lstm, _while_inputs, format="tflite"),
    Model("while_decoder", while_decoder, _while_inputs, format="tflite"),
]
