"""Typed vectors of any width, and the arithmetic on them. LLVM splits or widens them to fit registers."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from nnjit.compiler.llvm.function import Function, Register
from nnjit.compiler.llvm.index import Index, Size, bitwise, register_of

Element: TypeAlias = np.dtype[Any]
BOOL, F32, I16, I32, I64 = map(np.dtype, ("bool", "float32", "int16", "int32", "int64"))

_INSTRUCTIONS = {  # for floats, signed and unsigned integers
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": (None, "srem", "urem"),
    "and": (None, "and", "and"),
    "or": (None, "or", "or"),
    "xor": (None, "xor", "xor"),
    "shl": (None, "shl", "shl"),
    "shr": (None, "ashr", "lshr"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
}
_FLOAT_INTRINSICS = {"abs": "fabs", "fma": "fmuladd", "round": "roundeven"} | {
    name: name for name in ("sqrt", "floor", "ceil")
}


@functools.cache
def element_type(dtype: Element) -> str:
    if dtype.kind == "f":
        return {2: "half", 4: "float", 8: "double"}[dtype.itemsize]
    return "i1" if dtype.kind == "b" else f"i{dtype.itemsize * 8}"


class Vector:
    __slots__ = ("dtype", "function", "lanes", "literal", "llvm_type", "register")

    def __init__(self, function: Function, register: Register, dtype: Element, lanes: int) -> None:
        self.function, self.register, self.dtype, self.lanes = function, register, dtype, lanes
        self.llvm_type = f"<{lanes} x {element_type(dtype)}>"
        self.literal: float | None = None

    @staticmethod
    def full(function: Function, value: float, dtype: Element, lanes: int) -> Vector:
        result = Vector(
            function, Register(f"splat ({_literal(value, math.copysign(1, value), dtype)})"), dtype, lanes
        )
        result.literal = value
        return result

    @staticmethod
    def counting(function: Function, start: Size, step: Size, lanes: int) -> Vector:
        """start, start + step and so on, as int64."""

        def splat(size: Size) -> Vector:
            text = f"insertelement <1 x i64> poison, i64 {register_of(size).text}, i64 0"
            return Vector(function, function.emit(text), I64, 1).splat(lanes)

        ramp = Vector(function, Register(f"<{', '.join(f'i64 {i}' for i in range(lanes))}>"), I64, lanes)
        return splat(start) + ramp * splat(step)

    @property
    def typed(self) -> str:
        return f"{self.llvm_type} {self.register.text}"

    @property
    def suffix(self) -> str:
        """Its type as the names of intrinsics spell it."""
        bits = 1 if self.dtype == BOOL else self.dtype.itemsize * 8
        return f"v{self.lanes}{'f' if self.dtype.kind == 'f' else 'i'}{bits}"

    def renamed(self, register: Register) -> Vector:
        return Vector(self.function, register, self.dtype, self.lanes)

    def like(self, value: Vector | float) -> Vector:
        """`value` as an operand beside this vector."""
        if not isinstance(value, Vector):
            return Vector.full(self.function, value, self.dtype, self.lanes)
        if (value.dtype, value.lanes) != (self.dtype, self.lanes):
            raise TypeError(f"cannot combine {self.lanes} × {self.dtype} with {value.lanes} × {value.dtype}")
        return value

    def binary(self, name: str, other: Vector | float) -> Vector:
        """One machine operation. An integer divisor must be safe, and a shift within the width."""
        instruction = _INSTRUCTIONS[name]["fiu".index(self.dtype.kind.replace("b", "u"))]
        assert instruction, f"{name} is not defined for {self.dtype}"
        text = f"{instruction} {self.typed}, {self.like(other).register.text}"
        return self._result(text, BOOL if "cmp" in instruction else self.dtype)

    def __add__(self, other: Vector | float) -> Vector:
        return self.binary("add", other)

    def __sub__(self, other: Vector | float) -> Vector:
        return self.binary("sub", other)

    def __mul__(self, other: Vector | float) -> Vector:
        return self.binary("mul", other)

    def __truediv__(self, other: Vector | float) -> Vector:
        return self.binary("div", other)

    def __neg__(self) -> Vector:
        return self._result(f"fneg {self.typed}") if self.dtype.kind == "f" else self.like(0) - self

    def real(self, name: str, *others: Vector | float) -> Vector:
        """abs, sqrt, floor, ceil, round or fma of floats."""
        return self._generic(_FLOAT_INTRINSICS[name], *map(self.like, others))

    def fma(self, factor: Vector | float, addend: Vector | float) -> Vector:
        if self.dtype.kind == "f":
            return self.real("fma", factor, addend)
        return self * factor + addend

    def where(self, chosen: Vector, otherwise: Vector | float) -> Vector:
        return chosen._result(f"select {self.typed}, {chosen.typed}, {chosen.like(otherwise).typed}")

    def extreme(self, name: str, other: Vector | float, *, both_nan: bool = True) -> Vector:
        """The "max" or "min". NaN wins; without `both_nan` that is promised only for a NaN in `self`."""
        other = self.like(other)
        if self.dtype.kind != "f":
            return self._generic(("s" if self.dtype.kind == "i" else "u") + name, other)
        if self.function.target.is_arm:
            return self._generic(f"{name}imum", other)
        if self.literal is not None and other.literal is None:
            return other.extreme(name, self)
        beaten = self.binary("lt", other) if name == "max" else other.binary("lt", self)
        result = beaten.where(other, self)
        is_number = other.literal is not None and other.literal == other.literal
        return other.binary("ne", other).where(other, result) if both_nan and not is_number else result

    def cast(self, dtype: Element) -> Vector:
        """Floats truncate and integers wrap. A float out of range gives some integer."""
        source = self.dtype
        if dtype == source:
            return self
        if dtype == BOOL:
            return self.binary("ne", 0)
        grows = source == BOOL or dtype.itemsize > source.itemsize
        if source.kind == "f" and dtype.kind == "f":
            return self._convert("fpext" if grows else "fptrunc", dtype)
        if source.kind == "f":
            if dtype.itemsize < 4:
                return self.cast(I32).cast(dtype)
            integers = self._convert("fptosi" if dtype.kind == "i" else "fptoui", dtype)
            return integers._result(f"freeze {integers.typed}")
        if dtype.kind == "f":
            wide = self.cast(I32) if source.itemsize < 4 else self
            return wide._convert("sitofp" if wide.dtype.kind == "i" else "uitofp", dtype)
        if not grows and dtype.itemsize == source.itemsize:
            return self.bitcast(dtype)
        return self._convert(("sext" if source.kind == "i" else "zext") if grows else "trunc", dtype)

    def bitcast(self, dtype: Element) -> Vector:
        result = Vector(
            self.function, self.register, dtype, self.lanes * self.dtype.itemsize // dtype.itemsize
        )
        if result.llvm_type == self.llvm_type:
            return result
        return result._result(f"bitcast {self.typed} to {result.llvm_type}")

    def shuffle(self, lanes: Sequence[int | None], other: Vector | None = None) -> Vector:
        """The given lanes of this vector followed by `other`. A lane of `None` holds anything."""
        if list(lanes) == list(range(self.lanes)):
            return self
        mask = ", ".join(f"i32 {'poison' if lane is None else lane}" for lane in lanes)
        second = self.like(other).typed if other else f"{self.llvm_type} poison"
        text = f"shufflevector {self.typed}, {second}, <{len(lanes)} x i32> <{mask}>"
        return Vector(self.function, self.function.emit(text), self.dtype, len(lanes))

    def splat(self, lanes: int, lane: int = 0) -> Vector:
        return self.shuffle([lane] * lanes)

    def first(self, lanes: int) -> Vector:
        return self.shuffle(range(lanes))

    def lane(self, lane: int) -> Index:
        """One integer lane, for addressing."""
        wide = self.shuffle([lane]).cast(I64)
        return Index.of(self.function, self.function.emit(f"extractelement {wide.typed}, i64 0"))

    def any(self) -> Register:
        bits = self.function.emit(f"bitcast {self.typed} to i{self.lanes}")
        return self.function.emit(f"icmp ne i{self.lanes} {bits.text}, 0")

    def bits(self) -> Index:
        """Return up to 64 flags as an integer, with the first lane in its lowest bit."""
        if self.lanes > 16 and not self.function.target.is_x86:  # LLVM would take the lanes one by one.
            return bitwise(
                "or", self.first(16).bits(), self.shuffle(range(16, self.lanes)).bits() * (1 << 16)
            )
        word = self.function.emit(f"bitcast {self.typed} to i{self.lanes}")
        if self.lanes < 64:
            word = self.function.emit(f"zext i{self.lanes} {word.text} to i64")
        return Index.of(self.function, word)

    def settled(self) -> Vector:
        """The same full x86 register, opaque and in its place: LLVM would regroup sums, and spill."""
        return self._result(f'call {self.llvm_type} asm sideeffect "", "=v,0"({self.typed})')

    def call(self, intrinsic: str, *operands: Vector) -> Vector:
        """An intrinsic whose result has this vector's type."""
        pairs = [(operand.llvm_type, operand.register.text) for operand in operands]
        return self._result(self.function.intrinsic(intrinsic, self.llvm_type, *pairs))

    def _generic(self, intrinsic: str, *others: Vector) -> Vector:
        return self.call(f"{intrinsic}.{self.suffix}", self, *others)

    def _convert(self, instruction: str, dtype: Element) -> Vector:
        return self._result(f"{instruction} {self.typed} to <{self.lanes} x {element_type(dtype)}>", dtype)

    def _result(self, instruction: str, dtype: Element | None = None) -> Vector:
        return Vector(self.function, self.function.emit(instruction), dtype or self.dtype, self.lanes)


@functools.lru_cache(maxsize=256)
def _literal(value: float, sign: float, dtype: Element) -> str:
    """`sign` keeps the two zeros apart in the cache."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            rounded = float(dtype.type(value))
        return f"{element_type(dtype)} 0x{struct.pack('>d', rounded).hex().upper()}"
    return f"{element_type(dtype)} {int(value)}"
