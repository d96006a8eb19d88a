"""Prints terms as vector code."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from nnjit.compiler.cpu.kernel import KernelBuilder, stored_as
from nnjit.compiler.cpu.requantize import shorten
from nnjit.compiler.graph import DType, is_float
from nnjit.compiler.llvm import bfloat16
from nnjit.compiler.llvm.vector import BOOL, F32, Vector
from nnjit.compiler.ops.functions import REDUCTIONS
from nnjit.compiler.ops.maths import EXPANSIONS, expand
from nnjit.compiler.ops.terms import Term
from nnjit.host import Target

_ARITHMETIC = {"add", "sub", "mul", "div", "neg", "abs", "sign", "max", "min"}
_COMPARISONS = {"eq", "ne", "lt", "le"}
_ON_ANY_TYPE = {"input", "literal", "cast", "bitcast", "where", *_ARITHMETIC, *_COMPARISONS, *REDUCTIONS}
_ON_FLOATS = {"fma", "floor", "ceil", "round", "sqrt"}
_ON_INTEGERS = {"rem", "mod", "and", "or", "xor", "not", "shl", "shr"}


def term_reason(term: Term, target: Target) -> str | None:
    for t in term.walk():
        is_native = t.dtype.type.__module__ == "numpy" and t.dtype.kind in "biuf"
        if not (is_native or t.dtype.name == "bfloat16") or (
            t.dtype == np.float16 and not target.converts_float16
        ):
            return f"the {target.name} target has no {t.dtype.name} arithmetic"
        if t.function == "bitcast" and BOOL in (t.dtype, t.args[0].dtype):
            return "there is no kernel for the bits of a bool"
        has_expansion = is_float(t.dtype) and t.dtype.itemsize <= 4 and t.function in EXPANSIONS
        known = _ON_FLOATS if is_float(t.dtype) else _ON_INTEGERS
        if not (has_expansion or t.function in _ON_ANY_TYPE or t.function in known):
            return f"there is no kernel for {t.function} of {t.dtype.name}"
    return None


def is_plain(dtype: DType) -> bool:
    """Whether every target computes with this type as it is stored."""
    return dtype.type.__module__ == "numpy" and dtype.kind in "biuf" and dtype != np.float16


def printable(term: Term, target: Target) -> Term:
    """`term` in the functions that `evaluate` knows."""
    return expand(shorten(term), target.has_fma)


@functools.lru_cache(maxsize=256)
def cost(term: Term) -> int:
    """About how many instructions the term takes."""
    return sum(3 if t.function in ("div", "sqrt") else 1 for t in expand(shorten(term)).walk() if t.args)


def computed_as(dtype: DType) -> DType:
    """Narrow floats are held as float32, and rounded after each function."""
    return F32 if is_float(dtype) and dtype.itemsize == 2 else dtype


def evaluate(
    k: KernelBuilder, term: Term, lanes: int, load: Callable[[int], Vector], known: dict[Term, Vector]
) -> Vector:
    """A printable `term`. `load` gives an input as it is stored; `known` gains every subterm."""
    if term not in known:
        dtype = computed_as(term.dtype)
        if term.function == "input":
            known[term] = _from_stored(load(term.value), term.dtype)
        elif term.function == "literal":
            known[term] = k.full(term.value, dtype, lanes)
        else:
            args = [evaluate(k, arg, lanes, load, known) for arg in term.args]
            if term.function == "bitcast":
                result = _from_stored(
                    to_stored(args[0], term.args[0].dtype).bitcast(stored_as(term.dtype)), term.dtype
                )
            else:
                result = args[0].cast(dtype) if term.function == "cast" else apply(term.function, *args)
            known[term] = (
                result if dtype == term.dtype else _from_stored(to_stored(result, term.dtype), term.dtype)
            )
    return known[term]


def apply(function: str, *args: Vector) -> Vector:
    x = args[0]
    match function:
        case "where":
            return x.where(args[1], args[2])
        case "max" | "min":
            return x.extreme(function, args[1])
        case "neg":
            return -x
        case "not":
            return x.binary("xor", 1 if x.dtype == BOOL else -1)
        case "sign":
            return x.like(0).binary("lt", x).where(x.like(1), x.binary("lt", 0).where(x.like(-1), x))
        case "abs" if x.dtype.kind != "f":
            return x.binary("lt", 0).where(-x, x)
        case "abs" | "fma" | "floor" | "ceil" | "round" | "sqrt":
            return x.real(function, *args[1:])
        case "div" | "rem" | "mod" if x.dtype.kind != "f":
            return _divide_integers(function, x, args[1])
        case "shl" | "shr":
            return _shift(function, x, args[1])
    return x.binary(function, args[1])


def to_stored(value: Vector, dtype: DType) -> Vector:
    if dtype.name == "bfloat16":
        return bfloat16.narrow(value)
    return value.cast(dtype) if dtype == np.float16 else value


def _from_stored(value: Vector, dtype: DType) -> Vector:
    if dtype.name == "bfloat16":
        return bfloat16.widen(value)
    return value.cast(F32) if dtype == np.float16 else value


def _divide_integers(function: str, x: Vector, y: Vector) -> Vector:
    """Neither 0 nor -1 reaches the instruction, which would trap on the first and on the least x."""
    if y.literal is not None and y.literal > 0:
        result = x.binary("div" if function == "div" else "rem", y)
    else:
        is_zero = y.binary("eq", 0)
        is_odd_one = is_zero.binary("or", y.binary("eq", -1)) if x.dtype.kind == "i" else is_zero
        result = x.binary("div" if function == "div" else "rem", is_odd_one.where(y.like(1), y))
        result = is_odd_one.where(x * y, result) if function == "div" else result
    if function == "mod" and x.dtype.kind == "i":
        crosses = result.binary("ne", 0).binary("and", result.binary("xor", y).binary("lt", 0))
        return crosses.where(result + y, result)
    return result


def _shift(function: str, x: Vector, count: Vector) -> Vector:
    """A count beyond the width shifts everything out."""
    bits = x.dtype.itemsize * 8
    if count.literal is not None and 0 <= count.literal < bits:
        return x.binary(function, count)
    inside = count.bitcast(np.dtype(f"u{x.dtype.itemsize}")).binary("lt", bits)
    emptied = x.binary("shr", bits - 1) if function == "shr" and x.dtype.kind == "i" else x.like(0)
    return inside.where(x.binary(function, count.binary("and", bits - 1)), emptied)
