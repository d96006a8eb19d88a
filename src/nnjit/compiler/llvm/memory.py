"""Addresses, loads and stores. A vector access touches exactly its lanes, and needs no alignment."""

from __future__ import annotations

from typing import Literal

import numpy as np

from nnjit.compiler.llvm.function import Function, Register
from nnjit.compiler.llvm.index import Index, Size, register_of
from nnjit.compiler.llvm.shuffles import join
from nnjit.compiler.llvm.vector import BOOL, I32, Element, Vector, element_type
from nnjit.host import Target

_BYTE = np.dtype(np.uint8)
_WIDEST_SHUFFLED_STRIDE = 4


def has_masks(target: Target, dtype: Element) -> bool:
    """Return whether one instruction loads or stores some of a vector's lanes."""
    return "avx512bw" in target.features or ("avx2" in target.features and dtype.itemsize >= 4)


def first_lanes(function: Function, count: Size, lanes: int) -> Vector:
    """Return flags that are set in the first `count` lanes, which may be from 0 to all."""
    limit = Vector.counting(function, count, 0, 1).cast(I32).splat(lanes)
    ramp = limit.renamed(Register(f"<{', '.join(f'i32 {i}' for i in range(lanes))}>"))
    return ramp.binary("lt", limit)


class Words:
    """An array of 64-bit integers at an address. Each access is a load or a store, in its place."""

    def __init__(self, address: Size) -> None:
        assert isinstance(address, Index)
        self.address = address

    def at(self, index: Size) -> Pointer:
        return Pointer.to(self.address) + index * 8

    def __getitem__(self, index: Size) -> Index:
        return self.at(index).word()

    def __setitem__(self, index: Size, value: Size) -> None:
        self.at(index).set_word(value)


class Pointer:
    """A base and an offset in bytes."""

    __slots__ = ("base", "function", "offset")
    llvm_type = "ptr"

    def __init__(self, function: Function, base: Register, offset: Size = 0) -> None:
        self.function, self.base, self.offset = function, base, offset

    @staticmethod
    def to(address: Index) -> Pointer:
        integer = address.register
        return Pointer(
            address.function, address.function.pure(f"inttoptr i64 {integer.text} to ptr", integer)
        )

    def __add__(self, offset: Size) -> Pointer:
        return Pointer(self.function, self.base, self.offset + offset)

    def renamed(self, register: Register) -> Pointer:
        return Pointer(self.function, register)

    @property
    def register(self) -> Register:
        offset, pointer = self.offset, self.base
        parts, constant = (offset.parts(), offset.constant) if isinstance(offset, Index) else ([], offset)
        for part in parts:
            pointer = self.function.pure(
                f"getelementptr i8, ptr {pointer.text}, i64 {part.text}", pointer, part
            )
        if not constant:
            return pointer
        # Not hoisted: beside its use it becomes a displacement and takes no register.
        return self.function.emit(f"getelementptr i8, ptr {pointer.text}, i64 {constant}")

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for pointers that are known to be equal."""
        offset = self.offset
        return (
            (self.base, offset)
            if isinstance(offset, int)
            else (self.base, offset.constant, *offset.terms.items())
        )

    @property
    def address(self) -> Index:
        pointer = self.register
        return Index.of(self.function, self.function.pure(f"ptrtoint ptr {pointer.text} to i64", pointer))

    def load(self, dtype: Element, lanes: int, stride: Size | None = None) -> Vector:
        """`lanes` elements, `stride` bytes apart; adjacent by default."""
        if dtype == BOOL:
            return self.load(_BYTE, lanes, stride).cast(BOOL)
        if stride is None or lanes == 1 or stride == dtype.itemsize:
            text = f"load <{lanes} x {element_type(dtype)}>, ptr {self.register.text}, align 1"
            return Vector(self.function, self.function.emit(text), dtype, lanes)
        if stride == 0:
            return self.load(dtype, 1).splat(lanes)
        if isinstance(stride, int) and abs(stride) <= _WIDEST_SHUFFLED_STRIDE * dtype.itemsize:
            return self._load_spread(dtype, lanes, stride // dtype.itemsize)
        return join([(self + lane * stride).load(dtype, 1) for lane in range(lanes)])

    def store(self, vector: Vector, stride: Size | None = None) -> None:
        vector = vector.cast(_BYTE) if vector.dtype == BOOL else vector
        if stride is None or vector.lanes == 1 or stride == vector.dtype.itemsize:
            self.function.do(f"store {vector.typed}, ptr {self.register.text}, align 1")
        elif stride == -vector.dtype.itemsize:
            (self + (vector.lanes - 1) * stride).store(vector.shuffle(range(vector.lanes)[::-1]))
        else:
            for lane in range(vector.lanes):
                (self + lane * stride).store(vector.shuffle([lane]))

    def load_first(self, dtype: Element, lanes: int, count: Size) -> Vector:
        """Return `count` adjacent elements, and zeros after them. See `has_masks`."""
        zeros, mask = Vector.full(self.function, 0, dtype, lanes), first_lanes(self.function, count, lanes)
        pairs = (
            ("ptr", self.register.text),
            ("i32", "1"),
            *((v.llvm_type, v.register.text) for v in (mask, zeros)),
        )
        call = self.function.intrinsic(f"masked.load.{zeros.suffix}.p0", zeros.llvm_type, *pairs)
        return zeros.renamed(self.function.emit(call))

    def store_first(self, vector: Vector, count: Size) -> None:
        """Store only the first `count` lanes. See `has_masks`."""
        mask = first_lanes(self.function, count, vector.lanes)
        value, flags = ((v.llvm_type, v.register.text) for v in (vector, mask))
        pairs = value, ("ptr", self.register.text), ("i32", "1"), flags
        self.function.do(self.function.intrinsic(f"masked.store.{vector.suffix}.p0", "void", *pairs))

    def gather(self, dtype: Element, indices: Vector) -> Vector:
        """Return the elements at these indices from here. LLVM loads them singly where that is quicker."""
        function, result = self.function, Vector.full(self.function, 0, dtype, indices.lanes)
        start, mask = self.register.text, Vector.full(function, 1, BOOL, indices.lanes)
        places = function.emit(f"getelementptr {element_type(dtype)}, ptr {start}, {indices.typed}")
        pairs = (
            (f"<{indices.lanes} x ptr>", places.text),
            ("i32", "1"),
            *((v.llvm_type, v.register.text) for v in (mask, result)),
        )
        name = f"masked.gather.{result.suffix}.v{indices.lanes}p0"
        return result.renamed(function.emit(function.intrinsic(name, result.llvm_type, *pairs)))

    def prefetch(self, level: Literal[1, 2] = 1) -> None:
        """Start to bring the line into that cache. Any address is safe."""
        arguments = ("ptr", self.register.text), ("i32", "0"), ("i32", str(4 - level)), ("i32", "1")
        self.function.do(self.function.intrinsic("prefetch.p0", "void", *arguments))

    def word(self, *, invariant: bool = False) -> Index:
        """The int64 here. An `invariant` one is always readable and never changes, so it is read once."""
        if not invariant:
            return Index.of(self.function, self.function.emit(f"load i64, ptr {self.register.text}"))
        offset = register_of(self.offset)
        where = self.function.pure(
            f"getelementptr i8, ptr {self.base.text}, i64 {offset.text}", self.base, offset
        )
        return Index.of(self.function, self.function.pure(f"load i64, ptr {where.text}", where))

    def set_word(self, value: Size) -> None:
        self.function.do(f"store i64 {register_of(value).text}, ptr {self.register.text}")

    def acquire(self) -> Index:
        """The int64 here, and all that was written before its `release` or `update`."""
        text = f"load atomic i64, ptr {self.register.text} acquire, align 8"
        return Index.of(self.function, self.function.emit(text))

    def release(self, value: Size) -> None:
        self.function.do(
            f"store atomic i64 {register_of(value).text}, ptr {self.register.text} release, align 8"
        )

    def update(self, operation: Literal["add", "xchg"], value: Size) -> Index:
        """Change the int64 here in one step, and return what it was."""
        text = f"atomicrmw {operation} ptr {self.register.text}, i64 {register_of(value).text} seq_cst"
        return Index.of(self.function, self.function.emit(text))

    def _load_spread(self, dtype: Element, lanes: int, step: int) -> Vector:
        """Load the whole span and pick from it. The last piece overlaps, so as not to read past the end."""
        span = (lanes - 1) * abs(step) + 1
        low = self + min(0, (lanes - 1) * step * dtype.itemsize)
        starts = [min(start, span - lanes) for start in range(0, span, lanes)]
        pieces = join([(low + start * dtype.itemsize).load(dtype, lanes) for start in starts])
        wanted = range(0, span, step) if step > 0 else range(span - 1, -1, step)
        return pieces.shuffle([i // lanes * lanes + i - starts[i // lanes] for i in wanted])
