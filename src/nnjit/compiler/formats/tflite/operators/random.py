"""Random numbers. With a seed they are TensorFlow's own, bit for bit.

A seeded operator counts the blocks that it has drawn in a variable, so an execution never repeats one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from nnjit.compiler.formats.tflite.emitter import Call
from nnjit.compiler.formats.tflite.operators.arguments import sizes
from nnjit.compiler.formats.tflite.records import Operator
from nnjit.compiler.formats.tflite.registry import Domain, builtin, custom
from nnjit.compiler.graph import Dim, Value, ceil_div, constant, dims, product
from nnjit.compiler.ops.cumulative import accumulate
from nnjit.compiler.ops.elementwise import apply, cast, clip, where
from nnjit.compiler.ops.movement import Iota, narrow, reshape, select, stack, unsqueeze
from nnjit.compiler.ops.random import Random
from nnjit.compiler.ops.random_bits import halves, philox, threefry
from nnjit.compiler.ops.reduction import reduce
from nnjit.errors import require

_SCRAMBLING_KEY = (0x3EC8F720, 0x02461E29)
_WORDS_PER_BLOCK = 4


def counter_of(operator: Operator) -> str | None:
    """Return the name of the variable that a seeded operator counts in."""
    return (
        f"{operator.name} counter" if operator.options.get("seed") or operator.options.get("seed2") else None
    )


@builtin("RANDOM_UNIFORM")
def random_uniform(shape: Value, *, seed: int, seed2: int, node: Call) -> Value:
    wanted = sizes(shape)
    words = _draw(node, seed, seed2, ceil_div(product(wanted), _WORDS_PER_BLOCK))
    return _interleaved([*map(_uniform, words)], wanted)


@builtin("RANDOM_STANDARD_NORMAL")
def random_standard_normal(shape: Value, *, seed: int, seed2: int, node: Call) -> Value:
    """Box and Muller's method, which makes two numbers of each two words."""
    wanted = sizes(shape)
    words = _draw(node, seed, seed2, ceil_div(product(wanted), _WORDS_PER_BLOCK))
    radii = [apply("sqrt", -2 * apply("log", clip(_uniform(word), 1e-7, None))) for word in words[::2]]
    angles = [_uniform(word) * (2 * math.pi) for word in words[1::2]]
    pairs = zip(radii, angles, strict=True)
    return _interleaved(
        [radius * apply(wave, angle) for radius, angle in pairs for wave in ("sin", "cos")], wanted
    )


@builtin("MULTINOMIAL")
def multinomial(logits: Value, count: Value, *, seed: int, seed2: int, node: Call) -> Value:
    """Draws `count` classes for each row. A logit that is not finite is never drawn."""
    require(logits.rank == 2 and logits.shape[1] > 0, f"needs logits [batch, classes], got {logits}")
    batch, (samples,) = logits.shape[0], sizes(count, 1)
    reserved = batch * dims.round_up(samples, 4) * 512  # TensorFlow's margin, which decides the next run.
    words = _draw(node, seed, seed2, ceil_div(batch * samples, 2), reserved)
    mantissas = [(high & 2**20 - 1) << 32 | low for high, low in (words[:2], words[2:])]
    fractions = _interleaved([cast(x, np.float64) * 2.0**-52 for x in mantissas], (batch, samples, 1))
    logits = where(apply("abs", logits) < math.inf, logits, -math.inf)
    weights = apply("exp", logits - reduce("maximum", logits, [1]))
    totals = unsqueeze(accumulate("add", cast(weights, np.float64), 1), 1)
    is_passed = totals <= fractions * narrow(totals, 2, logits.shape[1] - 1, 1)
    return reduce("sum", cast(is_passed, node.output.dtype), [2], keep=False)


@builtin("STABLEHLO_RNG_BIT_GENERATOR", Domain.STORED)
def random_bits(state: Value, *, algorithm: str, node: Call) -> list[Value]:
    """The state is a key, a counter, and for Philox perhaps the counter's upper half."""
    output, per_block = node.outputs[-1], 2 if algorithm == "THREEFRY" else _WORDS_PER_BLOCK
    fits = state.dtype == np.uint64 and state.shape in ((2,), (3,)) and output.dtype.kind in "iu"
    require(fits and output.dtype.itemsize >= 4, f"cannot draw {output.type_name} from the state {state}")
    key, start, *upper = (select(state, 0, i) for i in range(int(state.size)))
    count = ceil_div(product(output.shape) * output.dtype.itemsize // 4, per_block)
    counter = _counters(start, count)
    if algorithm == "THREEFRY":
        words = threefry(counter, halves(key))
    else:
        words = philox([*counter, *halves(upper[0] if upper else key)], halves(key))
    if output.dtype.itemsize == 8:
        words = [low | high << 32 for low, high in zip(words[::2], words[1::2], strict=True)]
    bits = _interleaved([cast(word, output.dtype) for word in words], output.shape)
    return [stack([key, start + count, *upper], 0), bits]


@custom("StatelessRandomUniform")
def stateless_random_uniform(shape: Value, seed: Value) -> Value:
    require(seed.shape == (2,) and seed.dtype.kind == "i", f"needs a seed of two integers, got {seed}")
    wanted, scrambler = sizes(shape), [constant(word, np.uint64) for word in _SCRAMBLING_KEY]
    mixed = philox([half for i in (0, 1) for half in halves(cast(select(seed, 0, i), np.uint64))], scrambler)
    counter = _counters(constant(0, np.uint64), ceil_div(product(wanted), _WORDS_PER_BLOCK))
    return _interleaved([*map(_uniform, philox([*counter, *mixed[2:]], mixed[:2]))], wanted)


def _draw(node: Call, seed: int, seed2: int, blocks: Dim, reserved: Dim | None = None) -> list[Value]:
    """Return the four words of each of `blocks` blocks, and advance the counter by `reserved` or by those.

    Without a seed, or in a loop that cannot carry the counter, each run has a fresh key.
    """
    variables, name = node.emitter.variables, counter_of(node.operator)
    if name is not None and name in variables:
        start = variables[name]
        variables[name] = start + (blocks if reserved is None else reserved)
        seeds = [half for each in (seed, seed2) for half in halves(constant(each % 2**64, np.uint64))]
    else:
        start = constant(0, np.uint64)
        fresh = Random.of(distribution="uniform", shape=(4,), dtype=np.dtype(np.float64))
        seeds = [select(cast(fresh * 2.0**32, np.uint64), 0, i) for i in range(4)]
    return philox([*_counters(start, blocks), *seeds[2:]], seeds[:2])


def _counters(start: Value, count: Dim) -> list[Value]:
    return halves(cast(Iota.of(length=count), np.uint64) + start)


def _uniform(word: Value) -> Value:
    return cast(cast(word & 2**23 - 1, np.int32), np.float32) * 2.0**-23


def _interleaved(columns: Sequence[Value], shape: Sequence[Dim]) -> Value:
    """Fill `shape` with the first element of each column, then the second, and so on."""
    rows = stack(columns, 1)
    return reshape(narrow(reshape(rows, [rows.size]), 0, 0, product(shape)), shape)
