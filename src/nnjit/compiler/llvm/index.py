"""Integers for counting and addressing. Those known while generating stay Python ints."""

from __future__ import annotations

from typing import Literal, TypeAlias

from nnjit.compiler.llvm.function import Function, Register

Size: TypeAlias = "int | Index"
Condition: TypeAlias = "bool | Register"


class Index:
    """A run-time int64, kept as a linear form so that constant parts end up in addressing modes."""

    __slots__ = ("constant", "function", "terms")
    llvm_type = "i64"

    def __init__(self, function: Function, terms: dict[Register, int], constant: int = 0) -> None:
        self.function, self.terms, self.constant = function, terms, constant

    @staticmethod
    def of(function: Function, register: Register) -> Index:
        return Index(function, {register: 1})

    def renamed(self, register: Register) -> Index:
        return Index.of(self.function, register)

    def parts(self) -> list[Register]:
        """The variable summands, outermost first, so that partial sums can be hoisted."""
        return [
            register if factor == 1 else self.function.pure(f"mul i64 {register.text}, {factor}", register)
            for register, factor in sorted(self.terms.items(), key=lambda term: (term[0].depth, term[0].text))
        ]

    @property
    def register(self) -> Register:
        total, *rest = self.parts() + [Register(str(self.constant))] * bool(self.constant or not self.terms)
        for part in rest:
            total = self.function.pure(f"add i64 {total.text}, {part.text}", total, part)
        return total

    def __add__(self, other: Size) -> Size:
        if isinstance(other, int):
            return Index(self.function, self.terms, self.constant + other)
        terms = dict(self.terms)
        for register, factor in other.terms.items():
            terms[register] = terms.get(register, 0) + factor
        terms = {register: factor for register, factor in terms.items() if factor}
        constant = self.constant + other.constant
        return Index(self.function, terms, constant) if terms else constant

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int):
            scaled = {register: factor * other for register, factor in self.terms.items()}
            return Index(self.function, scaled, self.constant * other) if other else 0
        a, b = Index(self.function, self.terms), Index(self.function, other.terms)
        return _binary("mul", a, b) + a * other.constant + other * self.constant

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __abs__(self) -> Size:
        return larger(self, -self)

    def __floordiv__(self, other: Size) -> Size:
        return _floor_quotient(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_quotient(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __and__(self, other: Size) -> Size:
        return _binary("and", self, other)

    def __bool__(self) -> bool:
        raise TypeError("a run-time integer cannot steer the generator")


def register_of(size: Size) -> Register:
    return size.register if isinstance(size, Index) else Register(str(size))


def less(a: Size, b: Size) -> Condition:
    difference = a - b
    return difference < 0 if isinstance(difference, int) else _compare("slt", a, b)


def differs(a: Size, b: Size) -> Condition:
    difference = a - b
    return difference != 0 if isinstance(difference, int) else _compare("ne", a, b)


def is_below(a: Size, b: Size) -> Index:
    """1 if `a` is less than `b` as an unsigned number, and else 0. Adding it takes one instruction."""
    flag, function = _compare("ult", a, b), _function(a, b)
    return Index.of(function, function.pure(f"zext i1 {flag.text} to i64", flag))


def bitwise(instruction: Literal["and", "or", "shl", "lshr"], a: Size, b: Size) -> Index:
    """A shift must be by less than 64."""
    return _binary(instruction, a, b)


def count_bits(kind: Literal["ctpop", "cttz", "ctlz"], word: Index) -> Index:
    """Return how many bits of `word` are set, or how many zeros it ends or begins with."""
    function, operand = word.function, word.register
    flags = [("i1", "false")] * (kind != "ctpop")
    call = function.intrinsic(f"{kind}.i64", "i64", ("i64", operand.text), *flags)
    return Index.of(function, function.pure(call, operand))


def equals(a: Size, b: Size) -> Condition:
    difference = a - b
    return difference == 0 if isinstance(difference, int) else _compare("eq", a, b)


def select(function: Function, condition: Condition, chosen: Size, otherwise: Size) -> Size:
    if isinstance(condition, bool):
        return chosen if condition else otherwise
    a, b = register_of(chosen), register_of(otherwise)
    text = f"select i1 {condition.text}, i64 {a.text}, i64 {b.text}"
    return Index.of(function, function.pure(text, condition, a, b))


def smaller(a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return min(a, b)
    return select(_function(a, b), less(a, b), a, b)


def larger(a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return max(a, b)
    return select(_function(a, b), less(a, b), b, a)


def of_atom(kind: str, a: Size, b: Size) -> Size:
    """Return the value of a `dims.Atom`, given its operands."""
    if kind == "pow2":
        function, below = _function(a), register_of(smaller(larger(a, 1), 1 << 62) - 1)
        zeros = function.pure(function.intrinsic("ctlz.i64", "i64", ("i64", below.text), ("i1", "0")), below)
        return _binary("shl", 1, 64 - Index.of(function, zeros))
    return a // b if kind == "//" else larger(a, b) if kind == "max" else smaller(larger(a - b + 1, 0), 1)


def divide(a: Size, b: Size) -> tuple[Size, Size]:
    """The quotient and remainder of counts, which are not negative."""
    if isinstance(a, int) and isinstance(b, int):
        return divmod(a, max(b, 1))
    if isinstance(b, int) and b <= 1:
        return a, 0
    quotient = _binary("udiv", a, larger(b, 1))
    if isinstance(b, Index):  # Unless it is opaque, LLVM's strength reduction divides again in inner loops.
        register = quotient.register
        quotient = quotient.renamed(b.function.pure(f"freeze i64 {register.text}", register))
    return quotient, a - quotient * b


def _floor_quotient(a: Size, b: Size) -> Size:
    function = _function(a, b)
    if isinstance(b, int) and b > 0 and b & (b - 1) == 0:
        return _binary("ashr", a, b.bit_length() - 1)
    negative = less(b, 0)
    a, b = select(function, negative, -a, a), larger(select(function, negative, -b, b), 1)
    return _binary("sdiv", select(function, less(a, 0), a - b + 1, a), b)


def _function(*sizes: Size) -> Function:
    return next(size.function for size in sizes if isinstance(size, Index))


def _binary(instruction: str, a: Size, b: Size) -> Index:
    function, left, right = _function(a, b), register_of(a), register_of(b)
    return Index.of(function, function.pure(f"{instruction} i64 {left.text}, {right.text}", left, right))


def _compare(relation: str, a: Size, b: Size) -> Register:
    left, right = register_of(a), register_of(b)
    return _function(a, b).pure(f"icmp {relation} i64 {left.text}, {right.text}", left, right)
