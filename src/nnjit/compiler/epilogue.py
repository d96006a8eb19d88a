"""Where a kernel's results go, on any device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from nnjit.compiler.ops.terms import Term
from nnjit.compiler.views import View


@dataclass(frozen=True)
class Epilogue:
    """`target = term(result, *operands)`. All views have one shape."""

    term: Term
    operands: tuple[View, ...]
    target: View
    twin: tuple[Term, View] | None = None
    """A second term of the same inputs, and its target. Only a GPU's matmuls have one."""

    @property
    def views(self) -> list[View]:
        return [self.target, *self.operands, *(self.twin[1:] if self.twin else ())]

    def with_views(self, views: Sequence[View]) -> Epilogue:
        target, *operands = views
        twin = self.twin and (self.twin[0], operands.pop())
        return Epilogue(self.term, tuple(operands), target, twin)
