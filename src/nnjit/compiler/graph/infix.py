"""Python's operators, for tensors and for scalar terms alike."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

_T = TypeVar("_T", bound="Infix")


def _unary(function: str) -> Callable[[_T], _T]:
    return lambda self: type(self).build(function, self)


def _binary(function: str) -> Callable[[_T, Any], _T]:
    return lambda self, other: type(self).build(function, self, other)


def _swapped(function: str) -> Callable[[_T, Any], _T]:
    return lambda self, other: type(self).build(function, other, self)


class Infix:
    """Each operator stands for the element-wise function of that name. `==` stays identity."""

    __slots__ = ()
    __array_ufunc__ = None  # Makes `array * x` call our reflected operator.

    build: ClassVar[Callable[..., Any]]
    """Takes a function's name and its operands. `ops` supplies it, since this package knows no operator."""

    __add__, __radd__ = _binary("add"), _swapped("add")
    __sub__, __rsub__ = _binary("sub"), _swapped("sub")
    __mul__, __rmul__ = _binary("mul"), _swapped("mul")
    __truediv__, __rtruediv__ = _binary("div"), _swapped("div")
    __lt__, __gt__ = _binary("lt"), _swapped("lt")
    __le__, __ge__ = _binary("le"), _swapped("le")
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("shr")
    __neg__, __invert__ = _unary("neg"), _unary("not")
