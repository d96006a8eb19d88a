"""Decides which code keeps subnormal floats.

A run counts them as zero, because x86 takes about a hundred times as long to multiply them. That is harmless
in a sum of products. But a logarithm, a division or a comparison makes a large difference of a tiny one. So
element-wise kernels and pools keep subnormals, and so do the epilogues in which they could matter.
"""

from __future__ import annotations

import numpy as np

from nnjit.compiler.cpu.scalars import computed_as
from nnjit.compiler.graph import is_float
from nnjit.compiler.ops.terms import Term

_STEEP_AT_ZERO = {"log": 0, "sqrt": 0, "pow": 0, "div": 1}  # in this argument
_JUMPING_AT_ZERO = {"eq", "ne", "lt", "le", "sign", "floor", "ceil"}


def has_float_arithmetic(term: Term) -> bool:
    return any(is_float(arg.dtype) for t in term.walk() for arg in t.args)


def matter_in_epilogue(term: Term) -> bool:
    """Whether `term` has a subnormal literal, or would magnify a subnormal in one of its operands.

    Comparisons of the sums do not count: those have lost their subnormals, and leaky activations are common.
    """
    from_sums: set[Term] = set()
    from_operands: set[Term] = set()
    for t in term.walk():
        if t.function == "input" and (t.value == 0 or is_float(t.dtype)):
            (from_operands if t.value else from_sums).add(t)
        for found in (from_sums, from_operands):
            if not found.isdisjoint(t.args):
                found.add(t)
        is_steep = t.function in _STEEP_AT_ZERO and t.args[_STEEP_AT_ZERO[t.function]] in from_operands
        jumps = t.function in _JUMPING_AT_ZERO or (t.function == "cast" and t.dtype == np.bool_)
        if _is_subnormal(t) or is_steep or (jumps and t in from_operands and t not in from_sums):
            return True
    return False


def _is_subnormal(t: Term) -> bool:
    return (
        t.function == "literal"
        and is_float(t.dtype)
        and 0 < abs(t.value) < np.finfo(computed_as(t.dtype)).tiny
    )
