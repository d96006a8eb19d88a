"""Where a kernel's results go, on any device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nnjit.compiler.ops.terms import Term
from nnjit.compiler.views import View


@dataclass(frozen=True)
class Epilogue:
    """`target = term(result, *operands)`. All views have one shape."""

    term: Term
    operands: tuple[View, ...]
    target: View

    @property
    def views(self) -> list[View]:
        return [self.target, *self.operands]

    def with_views(self, views: Sequence[View]) -> Epilogue:
        return replace(self, target=views[0], operands=tuple(views[1:]))
