"""Finds the keys whose weights a mask makes exactly 0, so that attention can skip them.

A mask is only added, so a key is hidden only if its score and its value are tame, and if some other score of
the query is far above it. The last is known only at the end, and a task that was wrong starts again.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from nnjit.compiler.cpu.elementwise import LoopNest
from nnjit.compiler.cpu.kernel import KernelBuilder, Tensor
from nnjit.compiler.graph import Dim
from nnjit.compiler.llvm.index import Index, Size, less, smaller
from nnjit.compiler.llvm.vector import F32, Vector
from nnjit.compiler.ops.terms import Term, call, input_term
from nnjit.compiler.views import View

_HIDING = -1e9
"""Exporters hide keys with this, with the lowest float, or with -inf."""
_TAME = 1e8
"""A score is smaller than this in magnitude."""
_X = input_term(0, F32)


class HiddenKeys:
    """Its methods serve one task, within `attempts`."""

    def __init__(self, k: KernelBuilder, most_keys: Dim) -> None:
        self.k = k
        self._highest, self._result = (k.scratch_tensor(F32, 1, n) for n in (most_keys, 1))
        self._may_skip, self._has_skipped = k.stack(8), k.stack(8)

    @contextmanager
    def attempts(self) -> Iterator[None]:
        """Run the block, and once more without skipping if it calls for that by `confirm`."""
        self._may_skip.set_word(1)
        with self.k.repeat() as again:
            self._has_skipped.set_word(0)
            yield
            again.append(less(self._may_skip.word(), self._has_skipped.word()))

    def confirm(self, peaks: View) -> None:
        """Take the highest score of each of some queries."""
        with self.k.when(less(0, self._has_skipped.word())):
            is_high = self._reduced(call("maximum", -_X), peaks).binary("lt", _TAME)
            self._may_skip.set_word(self._may_skip.word() * self.k.select(is_high.any(), 1, 0))

    def shown(self, mask: View, queries: View, keys: View, values: View) -> tuple[Size, Size]:
        """Return the first key that cannot be skipped for these queries, and the end of such keys."""
        k, (rows, count) = self.k, map(self.k.size, mask.shape)
        span = [k.variable(0), k.variable(count)]
        with k.when(less(0, count * self._may_skip.word()), span):
            corners = (Tensor(k, mask).load(place, 1) for place in ([0, 0], [rows - 1, count - 1]))
            with k.when(next(corners).extreme("min", next(corners)).binary("le", _HIDING).any(), span):
                found = self._unhidden(mask)
                with (
                    k.when(less(found[1] - found[0], count), span),
                    k.when(self._are_tame(queries, keys, values).any(), span),
                ):
                    self._has_skipped.set_word(1)
                    span[:] = found
        return span[0], span[1]

    def _unhidden(self, mask: View) -> list[Index]:
        k, count = self.k, mask.shape[1]
        rows = mask if mask.varies_along(0) else mask.narrow(0, 0, 1)
        highest = self._highest.view.narrow(1, 0, count)
        LoopNest.plan(call("maximum", _X), (0,), [rows], highest, k.target.lanes).emit(k)
        with k.loop(0, k.size(count), 1, span := [k.variable(k.size(count)), k.variable(0)]) as key:
            is_hidden = self._highest.load([0, key], 1).binary("le", _HIDING).any()
            span[:] = map(
                k.variable,
                [k.select(is_hidden, span[0], smaller(span[0], key)), k.select(is_hidden, span[1], key + 1)],
            )
        return [k.variable(smaller(*span)), span[1]]

    def _are_tame(self, queries: View, keys: View, values: View) -> Vector:
        query, key, value = (
            self._reduced(call("maximum", call("abs", _X)), x) for x in (queries, keys, values)
        )
        bound = query * key * self.k.splat(self.k.size(keys.shape[1]), F32, 1)
        return (bound + (value - value)).binary("lt", _TAME)

    def _reduced(self, term: Term, matrix: View) -> Vector:
        LoopNest.plan(term, (0, 1), [matrix], self._result.view, self.k.target.lanes).emit(self.k)
        return self._result.load([0, 0], 1)
