"""Scalar expressions: the one language of element-wise maths, which every code generator prints."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nnjit.compiler.graph import Array, DType, Infix
from nnjit.compiler.ops.functions import FUNCTIONS, REDUCTIONS, convert, reduce
from nnjit.errors import ModelError, require

_interned: weakref.WeakValueDictionary[tuple[object, ...], Term] = weakref.WeakValueDictionary()
_interning = threading.Lock()
if hasattr(os, "register_at_fork"):  # A child must not inherit it in the hands of a thread that it lacks.
    os.register_at_fork(
        before=_interning.acquire, after_in_parent=_interning.release, after_in_child=_interning.release
    )


class Term(Infix):
    """A function of terms, or a leaf: "input" number `value`, or the "literal" `value`.

    Equal terms are one object, so shared subexpressions are computed once and comparing is free.
    """

    __slots__ = ("__weakref__", "args", "dtype", "function", "value")
    function: str
    dtype: DType
    args: tuple[Term, ...]
    value: Any

    def __new__(cls, function: str, dtype: DType, args: tuple[Term, ...] = (), value: Any = None) -> Term:
        key = (function, dtype, args, repr(value))  # repr tells -0.0 from 0.0, and NaN equals itself
        with _interning:
            term = _interned.get(key)
            if term is None:
                term = _interned[key] = super().__new__(cls)
                term.function, term.dtype, term.args, term.value = function, dtype, args, value
            return term

    def __repr__(self) -> str:
        if self.args:
            return f"{self.function}({', '.join(map(repr, self.args))})"
        return f"x{self.value}" if self.function == "input" else repr(self.value)

    def cast(self, dtype: Any) -> Term:
        return self if self.dtype == dtype else Term("cast", np.dtype(dtype), (self,))

    def bitcast(self, dtype: Any) -> Term:
        return Term("bitcast", np.dtype(dtype), (self,))

    def walk(self) -> list[Term]:
        """Each distinct subterm, after its arguments; this term is last."""
        order: dict[Term, None] = {}

        def visit(term: Term) -> None:
            if term not in order:
                for arg in term.args:
                    visit(arg)
                order[term] = None

        visit(self)
        return list(order)

    def rewrite(self, change: Callable[[Term], Term]) -> Term:
        """Apply `change` to each subterm, from the leaves up."""
        done: dict[Term, Term] = {}
        for term in self.walk():
            args = tuple(done[arg] for arg in term.args)
            done[term] = change(Term(term.function, term.dtype, args, term.value))
        return done[self]

    def substitute(self, inputs: Mapping[int, Term]) -> Term:
        return self.rewrite(lambda t: inputs.get(t.value, t) if t.function == "input" else t)

    @property
    def is_reduced(self) -> bool:
        """Whether every input lies beneath a reduction."""
        varies: set[Term] = set()
        for term in self.walk():
            if term.function == "input" or (term.function not in REDUCTIONS and varies & set(term.args)):
                varies.add(term)
        return self not in varies

    def evaluate(self, inputs: Sequence[Array], axes: tuple[int, ...] = ()) -> Array:
        """The NumPy reference. Each subterm is rounded to its own type."""
        shape = np.broadcast_shapes(*(x.shape for x in inputs))
        results: dict[Term, Array] = {}
        for term in self.walk():
            args = [results[arg] for arg in term.args]
            if not args:
                result = inputs[term.value] if term.function == "input" else term.value
            elif term.function in REDUCTIONS:
                result = reduce(term.function, np.broadcast_to(args[0], shape), axes)
            elif term.function == "cast":
                result = convert(args[0], term.dtype)
            elif term.function == "bitcast":
                result = args[0].view(term.dtype)
            else:
                result = FUNCTIONS[term.function].reference(*args)
            results[term] = np.asarray(result).astype(term.dtype, copy=False)
        return results[self]


def input_term(index: int, dtype: Any) -> Term:
    return Term("input", np.dtype(dtype), value=index)


def literal(value: Any, dtype: Any) -> Term:
    return Term("literal", np.dtype(dtype), value=np.asarray(value, dtype).item())


def call(function: str, *operands: Term | float) -> Term:
    """Apply a function or a reduction. Python numbers take the type of the other operands."""
    start = 1 if function == "where" else 0
    dtype = next(operand.dtype for operand in operands[start:] if isinstance(operand, Term))
    args = tuple(x if isinstance(x, Term) else literal(x, dtype) for x in operands)
    if function in REDUCTIONS:
        require(dtype.kind != "O", f"{function} is not defined for strings")
        require(dtype.kind != "c", f"{function} is not defined for {dtype.name}")
        return Term(function, dtype, args)
    spec = FUNCTIONS[function]
    is_uniform = all(arg.dtype == dtype for arg in args[start:])
    fits = len(args) == spec.arity and spec.accepts(dtype) and (not start or args[0].dtype == np.bool_)
    if not (is_uniform and fits):
        problem = "is not defined for" if is_uniform else "needs one type, got"
        raise ModelError(f"{function} {problem} {' and '.join(arg.dtype.name for arg in args)}")
    return Term(function, np.dtype(np.bool_) if spec.compares else dtype, args)


Term.build = call
