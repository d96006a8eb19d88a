"""What the attention kernels share: their operands as views, and the functions of their scores."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from nnjit.compiler.cpu import scalars
from nnjit.compiler.cpu.kernel import KernelBuilder, Tensor
from nnjit.compiler.graph import Dim, product
from nnjit.compiler.llvm.index import Size, larger, smaller
from nnjit.compiler.llvm.vector import F32, Vector
from nnjit.compiler.ops.maths import exp_of_nonpositive, expand
from nnjit.compiler.ops.terms import Term, call, input_term
from nnjit.compiler.views import View

_X = input_term(0, F32)


class Operands(NamedTuple):
    """The inputs and the result of `Attention`, all with the same leading axes."""

    q: View
    keys: View
    values: View
    target: View
    masks: tuple[View, ...]
    sinks: tuple[View, ...]
    bounds: tuple[View, ...]

    @property
    def views(self) -> list[View]:
        """Those that a step's traffic is counted from, with the result first."""
        return [self.target, self.q, self.keys, self.values]

    @property
    def flops(self) -> Dim:
        """As if no key were skipped."""
        rows = product(self.target.shape[:-1])
        return 2 * rows * self.keys.shape[-2] * (self.keys.shape[-1] + self.values.shape[-1])

    def changed(self, change: Callable[[View], View]) -> Operands:
        q, keys, values, target = map(change, self[:4])
        masks, sinks, bounds = (tuple(map(change, views)) for views in self[4:])
        return Operands(q, keys, values, target, masks, sinks, bounds)

    def at(self, indices: Sequence[Dim]) -> Operands:
        """Return the operands at these indices of the first axes, which go."""
        return self.changed(lambda view: view.item(indices[0])).at(indices[1:]) if indices else self

    def of_queries(self, start: Dim, count: Dim) -> Operands:
        narrowed = self.changed(lambda view: view.narrow(-2, start, count))
        return narrowed._replace(keys=self.keys, values=self.values)

    def of_keys(self, start: Dim, count: Dim) -> Operands:
        """Return the operands for a range of the keys. The bounds still count from the first of all."""
        keys, values = (view.narrow(-2, start, count) for view in (self.keys, self.values))
        masks = tuple(mask.narrow(-1, start, count) for mask in self.masks)
        return self._replace(keys=keys, values=values, masks=masks)

    def key_range(self, k: KernelBuilder, *query: Size) -> tuple[Size, Size]:
        """Return the first key that the query at these indices sees, and the end, which is not below it."""
        count = k.size(self.keys.shape[-2])
        if not self.bounds:
            return 0, count
        first, end = (smaller(Tensor(k, bound).load([*query, 0], 1).lane(0), count) for bound in self.bounds)
        return larger(first, 0), larger(end, larger(first, 0))


def capped(k: KernelBuilder, scores: Vector, softcap: float) -> Vector:
    """Return the scores under a soft cap, unless that is 0."""
    return _evaluate(k, call("tanh", _X * (1 / softcap)) * softcap, scores) if softcap else scores


def shift_for(peak: Vector) -> Vector:
    """Return what to take off scores with this highest one. If all are -inf, they get weights of 0."""
    return peak.binary("eq", -math.inf).where(peak.like(0), peak)


def exp(k: KernelBuilder, x: Vector) -> Vector:
    """Return the exponential of numbers that are not positive."""
    return _evaluate(k, exp_of_nonpositive(_X), x)


def _evaluate(k: KernelBuilder, term: Term, x: Vector) -> Vector:
    return scalars.evaluate(k, expand(term, k.target.has_fma), x.lanes, [x].__getitem__, {})
