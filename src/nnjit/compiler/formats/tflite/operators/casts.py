"""Conversions between element types, and the parts of complex numbers."""

from __future__ import annotations

import numpy as np

from nnjit.compiler.formats.tflite.emitter import Call
from nnjit.compiler.formats.tflite.registry import Domain, builtin, custom
from nnjit.compiler.graph import DType, Value, constant, integer_range, is_float, is_integer, same_shape
from nnjit.compiler.ops.complex import complex_of, is_complex, parts
from nnjit.compiler.ops.elementwise import Map, apply, cast, clip, where, widened
from nnjit.compiler.ops.movement import full, reshape, stack, unsqueeze
from nnjit.compiler.ops.reduction import reduce
from nnjit.compiler.ops.terms import input_term
from nnjit.errors import require


@builtin("CAST", Domain.STORED)
def cast_to_output(x: Value, *, node: Call) -> Value:
    """Floats saturate. A complex number gives its real part."""
    dtype = node.output.dtype
    require(not (x.dtype.hasobject or dtype.hasobject), "cannot cast strings")
    if not is_complex(dtype):
        x = parts(x)[0] if is_complex(x.dtype) else x
        return _saturated(x, dtype) if is_float(x.dtype) and is_integer(dtype) else cast(x, dtype)
    x = cast(x, f"f{dtype.itemsize // 2}")
    # From a complex input, the emitter brings one part at a time.
    return x if is_complex(node.tensor(0).dtype) else complex_of(x, full(x.shape, 0, x.dtype))


def _saturated(x: Value, dtype: DType) -> Value:
    """Truncate to the nearest integer of `dtype`. NaN gives the greatest, as in LiteRT."""
    x, (low, high) = widened(x), integer_range(dtype)
    is_inside = x < float(high + 1)
    return where(is_inside, cast(where(is_inside, clip(x, float(low), None), 0), dtype), high)


@builtin("BITCAST", Domain.STORED)
def bitcast(x: Value, *, node: Call) -> Value:
    return reinterpret(x, node.output.dtype)


def reinterpret(x: Value, dtype: DType) -> Value:
    """Return the same bytes as `dtype`. A narrower type adds a last axis, and a wider one consumes it."""
    if is_complex(x.dtype):
        return reshape(
            reinterpret(stack(parts(x), -1), dtype), (*x.shape, x.dtype.itemsize // dtype.itemsize)
        )
    require(
        all(each.kind in "biuf" or is_float(each) for each in (x.dtype, dtype)), f"cannot read {x} as {dtype}"
    )
    before, after = x.dtype.itemsize, dtype.itemsize
    bits = _same_width(x, np.dtype(f"u{before}"))
    shifts = constant(np.arange(0, max(before, after), min(before, after)) * 8, f"u{max(before, after)}")
    if before > after:
        bits = cast(unsqueeze(bits, -1) >> shifts, f"u{after}")
    elif before < after:
        require(same_shape(x.shape[-1:], shifts.shape), f"the rows of {x} are not {after} bytes long")
        bits = reduce("sum", cast(bits, shifts.dtype) << shifts, [-1], keep=False)
    return _same_width(bits, dtype)


def _same_width(x: Value, dtype: DType) -> Value:
    if x.dtype.kind in "biu" and dtype.kind in "biu":
        return cast(x, dtype)
    return Map.of(x, term=input_term(0, x.dtype).bitcast(dtype))


@builtin("DEQUANTIZE", Domain.STORED)
@builtin("QUANTIZE", Domain.STORED)
def convert(x: Value, *, node: Call) -> Value:
    """The emitter gives the real numbers the output's type."""
    return node.real(0)


@builtin("FAKE_QUANT")
def fake_quant(x: Value, *, low: float, high: float, num_bits: int, narrow_range: bool) -> Value:
    """Rounds to a grid from about `low` to `high`, which is moved so that 0 lies on it."""
    require(low < high and 1 < num_bits < 32, f"cannot cover {low} to {high} with {num_bits} bits")
    steps = np.float32(2**num_bits - 1 - narrow_range)
    scale = (np.float32(high) - np.float32(low)) / steps
    zero = np.floor(np.clip(-np.float32(low) / scale, 0, steps) + np.float32(0.5))
    least, most = float(-zero * scale), float((steps - zero) * scale)
    return apply("floor", (clip(x, least, most) - least) * float(1 / scale) + 0.5) * float(scale) + least


@custom("NumericVerify")
def numeric_verify(quantized: Value, reference: Value) -> Value:
    """The quantisation debugger's probe, which gives each element's error."""
    return cast(quantized, reference.dtype) - reference


@builtin("DENSIFY", Domain.STORED)
def densify(x: Value) -> Value:
    """A sparse constant is made dense when it is read."""
    return x


@builtin("REAL")
def real(x: Value) -> Value:
    return parts(x)[0]


@builtin("IMAG")
def imaginary(x: Value) -> Value:
    return parts(x)[1]


@builtin("COMPLEX_ABS")
def magnitude(x: Value) -> Value:
    """Divides by the larger part first, so that no square overflows or vanishes."""
    a, b = (apply("abs", part) for part in parts(x))
    larger, smaller = apply("max", a, b), apply("min", a, b)
    ratio = where(smaller < larger, smaller / larger, 1)
    return larger * apply("sqrt", ratio * ratio + 1)
