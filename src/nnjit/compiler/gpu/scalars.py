"""Prints terms as C. Integers wrap and never trap, and floats round as the reference does."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnjit.compiler.graph import DType, is_float
from nnjit.compiler.ops.maths import EXPANSIONS, expand
from nnjit.compiler.ops.terms import Term
from nnjit.devices.device import Device

F32, I32 = np.dtype(np.float32), np.dtype(np.int32)

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_OPERATORS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_LIBRARY_NAMES = {"abs": "fabs", "round": "rint", "rem": "fmod"}


def term_reason(term: Term, device: Device) -> str | None:
    for t in term.walk():
        if not (is_narrow(t.dtype) or _is_native(t.dtype)):
            return f"there is no {t.dtype.name} arithmetic"
        if t.function in EXPANSIONS and not (is_float(t.dtype) and t.dtype.itemsize <= 4):
            return f"there is no kernel for {t.function} of {t.dtype.name}"
    if not device.has_float64 and any(t.dtype == np.float64 for t in expand(term).walk()):
        return f"{device.name} has no float64 arithmetic"
    return None


def is_narrow(dtype: DType) -> bool:
    """Such floats are held as float32, and rounded after each function."""
    return dtype.name in ("float16", "bfloat16")


def computed_type(dtype: DType) -> str:
    return "f32" if is_narrow(dtype) else stored_type(dtype)


def stored_type(dtype: DType) -> str:
    return f"{dtype.kind if _is_native(dtype) and dtype.kind != 'b' else 'u'}{8 * dtype.itemsize}"


def summed_as(dtype: DType) -> DType:
    """The type in which a kernel accumulates."""
    return dtype if dtype.itemsize >= 4 else F32 if is_float(dtype) else I32


def from_stored(value: str, dtype: DType) -> str:
    return f"from_{dtype.name}({value})" if is_narrow(dtype) else value


def to_stored(value: str, dtype: DType) -> str:
    return f"to_{dtype.name}({value})" if is_narrow(dtype) else f"({stored_type(dtype)}){value}"


def literal(value: Any, dtype: DType) -> str:
    type = computed_type(dtype)
    if not is_float(dtype):
        return f"({type}){int(value):d}" if abs(value) < 2**31 else f"({type}){int(value) % 2**64:#x}"
    if not math.isfinite(value):
        return f"({type})BITCAST(f32, {np.float32(value).view(np.uint32):#x}u)"
    return f"({float(value)!r}{'f' * (type == 'f32')})"


def stored_literal(value: Any, dtype: DType) -> str:
    if is_narrow(dtype):
        value, dtype = np.asarray(value, dtype).view(np.uint16).item(), np.dtype(np.uint16)
    return literal(value, dtype)


def define(term: Term, leaves: Sequence[Term]) -> tuple[str, str]:
    """The result type, and the parameters and body, of a function that gives `term` from `leaves`."""
    names = {leaf: f"x{index}" for index, leaf in enumerate(leaves)}
    parameters = ", ".join(f"{computed_type(leaf.dtype)} {name}" for leaf, name in names.items())
    lines: list[str] = []

    def visit(t: Term) -> str:
        if t.function == "literal":
            return literal(t.value, t.dtype)
        if t not in names:
            value = _expression(t, [visit(arg) for arg in t.args])
            names[t] = f"t{len(lines)}"
            lines.append(f"    const {computed_type(t.dtype)} {names[t]} = {value};\n")
        return names[t]

    result = visit(term)
    return computed_type(term.dtype), f"({parameters or 'void'}) {{\n{''.join(lines)}    return {result};\n}}"


def leaves_of(term: Term, known: Sequence[Term] = ()) -> list[Term]:
    """The inputs and the `known` subterms that `term` is computed from."""
    needed = {term}
    for t in reversed(order := term.walk()):
        if t in needed and t not in known:
            needed.update(t.args)
    return [t for t in order if t in needed and (t.function == "input" or t in known)]


def apply(function: str, dtype: DType, *args: str) -> str:
    """One of `FUNCTIONS` that has no expansion. Arguments may be evaluated several times."""
    type, x, y = computed_type(dtype), args[0], args[-1]
    match function:
        case "where":
            return f"({x} ? {args[1]} : {y})"
        case "max" | "min" if type == "f32":
            return f"{function}_f32({x}, {y})"
        case "max" | "min":
            is_nan = f" || {x} != {x}" * is_float(dtype)
            return f"({x} {'>' if function == 'max' else '<'} {y}{is_nan} ? {x} : {y})"
        case "sign":
            return f"({x} > 0 ? ({type})1 : {x} < 0 ? ({type})-1 : {x})"
        case "eq" | "ne" | "lt" | "le" | "and" | "or" | "xor":
            return f"({x} {_OPERATORS[function]} {y})"
    return (
        _apply_to_floats(function, *args) if is_float(dtype) else _apply_to_integers(function, dtype, *args)
    )


def _expression(term: Term, args: Sequence[str]) -> str:
    dtype, source = term.dtype, term.args[-1].dtype
    if term.function == "bitcast":
        return from_stored(f"BITCAST({stored_type(dtype)}, {to_stored(args[0], source)})", dtype)
    if term.function != "cast":
        value = apply(term.function, source, *args)
    elif dtype == np.bool_:
        value = f"{args[0]} != 0"
    else:
        through = "(i32)" * (is_float(source) and not is_float(dtype) and dtype.itemsize < 4)
        value = f"({computed_type(dtype)}){through}{args[0]}"
    return from_stored(to_stored(value, dtype), dtype) if is_narrow(dtype) else value


def _apply_to_floats(function: str, *args: str) -> str:
    x, y = args[0], args[-1]
    if function in _OPERATORS:
        return f"({x} {_OPERATORS[function]} {y})"
    if function == "neg":
        return f"(-{x})"
    if function == "mod":
        return _with_sign_of_divisor(f"fmod({x}, {y})", y)
    return f"{_LIBRARY_NAMES.get(function, function)}({', '.join(args)})"


def _apply_to_integers(function: str, dtype: DType, *args: str) -> str:
    """Signed overflow is undefined in C, so whatever may wrap is computed unsigned."""
    type, bits, is_signed = computed_type(dtype), 8 * dtype.itemsize, dtype.kind == "i"
    x, y = args[0], args[-1]
    unsigned = [f"(u{max(bits, 32)}){arg}" for arg in args]
    would_trap = f"({y} == 0 || {y} == -1)" if is_signed else f"({y} == 0)"
    divisor = f"({would_trap} ? ({type})1 : {y})"
    match function:
        case "add" | "sub" | "mul":
            return f"({type})({unsigned[0]} {_OPERATORS[function]} {unsigned[1]})"
        case "fma":
            return f"({type})({unsigned[0]} * {unsigned[1]} + {unsigned[2]})"
        case "neg":
            return f"({type})(0 - {unsigned[0]})"
        case "abs":
            return f"({x} < 0 ? {apply('neg', dtype, x)} : {x})" if is_signed else x
        case "not":
            return f"(!{x})" if dtype == np.bool_ else f"({type})~{x}"
        case "div":
            return f"({would_trap} ? {apply('mul', dtype, x, y)} : {x} / {divisor})"
        case "rem" | "mod":
            remainder = f"({x} % {divisor})"
            return _with_sign_of_divisor(remainder, y) if function == "mod" and is_signed else remainder
        case "shl":
            return f"({unsigned[1]} < {bits} ? ({type})({unsigned[0]} << {y}) : 0)"
        case "shr":
            return f"({unsigned[1]} < {bits} ? {x} >> {y} : {f'{x} >> {bits - 1}' if is_signed else 0})"
    raise AssertionError(f"{function} is not defined for {dtype}")


def _with_sign_of_divisor(remainder: str, y: str) -> str:
    return f"({remainder} != 0 && ({remainder} < 0) != ({y} < 0) ? {remainder} + {y} : {remainder})"


def _is_native(dtype: DType) -> bool:
    return dtype.type.__module__ == "numpy" and dtype.kind in "biuf" and dtype.itemsize <= 8 and dtype != "f2"
