"""Loops and branches for generators. `with` emits control flow; Python's own `for` and `if` specialise."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from nnjit.compiler.llvm.function import Function, Register
from nnjit.compiler.llvm.index import (
    Condition,
    Index,
    Size,
    count_bits,
    differs,
    divide,
    less,
    register_of,
    select,
)
from nnjit.compiler.llvm.memory import Pointer
from nnjit.compiler.llvm.vector import I32, Element, Vector


class IRBuilder(Function):
    """In `loop` and `when`, the list `carried` holds the values that the block may replace."""

    _outer_mode: Size | None = None
    """The floating-point mode to go back to, while subnormals are kept."""

    def parameter(self, index: int) -> Index:
        return Index.of(self, self.parameters[index])

    def int_parameter(self, index: int) -> Index:
        """Return a parameter that C declares as `int`, whose upper bits are arbitrary."""
        return self.from_int(self.parameter(index))

    def from_int(self, value: Index) -> Index:
        """Return the C `int` in the low half of `value`."""
        narrow = self.emit(f"trunc i64 {value.register.text} to i32")
        return Index.of(self, self.emit(f"sext i32 {narrow.text} to i64"))

    def symbol(self, name: str) -> Index:
        """Return the address of a global of the same module. An image's functions have none."""
        return Index.of(self, Register(f"ptrtoint (ptr @{name} to i64)"))

    def variable(self, initial: Size) -> Index:
        """An integer in the form that `carried` takes."""
        return initial if isinstance(initial, Index) else Index(self, {}, initial)

    def full(self, value: float, dtype: Element, lanes: int) -> Vector:
        return Vector.full(self, value, dtype, lanes)

    def splat(self, value: Size, dtype: Element, lanes: int) -> Vector:
        """Return an integer in each lane."""
        return Vector.counting(self, value, 0, 1).cast(dtype).splat(lanes)

    def select(self, condition: Condition, chosen: Size, otherwise: Size) -> Size:
        return select(self, condition, chosen, otherwise)

    def stack(self, nbytes: int) -> Pointer:
        return Pointer(self, self.reserve(nbytes))

    @contextmanager
    def loop(
        self, start: Size, stop: Size, step: Size = 1, carried: list[Any] | None = None
    ) -> Iterator[Size]:
        """Count from `start` while below `stop`."""
        span = stop - start
        if isinstance(span, int) and isinstance(step, int) and 0 < span <= step:
            yield start
            return
        carried = [] if carried is None else carried
        state: list[Any] = [self.variable(start), *carried]
        again: list[Register] = []
        with self.region(less(start, stop), state, again):
            counter, *carried[:] = state
            yield counter
            following = (counter + step).register
            again.append(self.emit(f"icmp slt i64 {following.text}, {register_of(stop).text}"))
            state[:] = [counter.renamed(following), *carried]
        carried[:] = state[1:]

    @contextmanager
    def when(self, condition: Condition, carried: list[Any] | None = None) -> Iterator[None]:
        if condition is True:
            yield
            return
        with self.region(condition, [] if carried is None else carried, []):
            yield

    @contextmanager
    def rarely(self, condition: Register, carried: list[Any] | None = None) -> Iterator[None]:
        """As `when`, for a block that hardly ever runs. Its loops then take no registers from hot ones."""
        with self.region(condition, [] if carried is None else carried, [], is_rare=True):
            yield

    @contextmanager
    def repeat(self, carried: list[Any] | None = None) -> Iterator[list[Any]]:
        """Run the block again while the condition that it appends to the yielded list holds."""
        again: list[Register] = []
        with self.region(True, [] if carried is None else carried, again):
            yield again

    @contextmanager
    def set_bits(self, word: Index, carried: list[Any]) -> Iterator[Index]:
        """Run the block for the position of each bit that is set in `word`, from the lowest."""
        state: list[Any] = [word, *carried]
        again: list[Register] = []
        with self.region(differs(word, 0), state, again):
            left, *carried[:] = state
            yield count_bits("cttz", left)
            state[:] = [left & (left - 1), *carried]
            again.append(self.emit(f"icmp ne i64 {state[0].register.text}, 0"))
        carried[:] = state[1:]

    @contextmanager
    def loops(self, counts: Sequence[Size], carried: list[Any] | None = None) -> Iterator[list[Size]]:
        """Nested loops from 0, outermost first."""
        if not counts:
            yield []
            return
        with self.loop(0, counts[0], 1, carried) as outer, self.loops(counts[1:], carried) as inner:
            yield [outer, *inner]

    def pieces(
        self,
        count: Size,
        widths: Sequence[int],
        leftover: int | None = None,
        carried: list[Any] | None = None,
    ) -> Iterator[tuple[Size, int]]:
        """Cover `count` items exactly; yields (start, width) once for each width that needs code.

        Pieces of `widths[0]` come first. What is left takes one piece if its size is known: `count` is an
        int, or leaves either `leftover` or nothing. Otherwise it takes the other widths, which end with 1.
        """
        start: Size = 0
        leftover = count % widths[0] if isinstance(count, int) else leftover
        for width in widths if leftover is None else widths[:1]:
            stop = start + divide(count - start, width)[0] * width
            if stop != 0:
                with self.loop(start, stop, width, carried) as at:
                    yield at, width
            start = stop
        if leftover:
            with self.when(less(start, count), carried):
                yield start, leftover

    def vectors(
        self,
        count: Size,
        widths: Sequence[int],
        leftover: int | None = None,
        carried: list[Any] | None = None,
    ) -> Iterator[tuple[Size, int, Size | None]]:
        """As `pieces`, but a rest of unknown size takes one more of the last width, which it does not fill.

        Yields (start, width, used), where `used` is `None` for a full piece.
        """
        for start, width in self.pieces(count, widths, leftover, carried):
            yield start, width, None
        if isinstance(count, Index) and leftover is None:
            used = divide(count, widths[-1])[1]
            with self.when(less(0, used), carried):
                yield count - used, widths[-1], used

    def even_pieces(
        self, count: Size, widths: Sequence[int], leftover: int | None = None
    ) -> Iterator[tuple[Size, int]]:
        """As `pieces`, but a known `count` is spread over two neighbouring widths, so that none is narrow."""
        if not isinstance(count, int):
            yield from self.pieces(count, widths, leftover)
        elif count:
            number = -(-count // widths[0])
            width, wider = divmod(count, number)
            boundary = wider * (width + 1)
            for start, stop, step in [(0, boundary, width + 1), (boundary, count, width)]:
                if start < stop:
                    with self.loop(start, stop, step) as at:
                        yield at, step

    def leave_if(self, condition: Condition, result: Size) -> None:
        if condition is False:
            return
        if self._outer_mode is None:
            self.return_if(_flag(condition), register_of(result))
            return
        with self.rarely(_flag(condition)):
            self.set_float_mode(self._outer_mode)
            self.return_if(_flag(True), register_of(result))

    def call(self, function: Size, *arguments: Size, convention: str = "") -> Index:
        """Call the image's function at that address."""
        operands = ", ".join(f"i64 {register_of(argument).text}" for argument in arguments)
        callee = Pointer.to(self.variable(function)).register.text
        return Index.of(self, self.emit(f"call {convention}i64 {callee}({operands})"))

    def call_system(self, function: Size, *arguments: Size) -> Index:
        """Call the C function at that address, with 64-bit integers or addresses."""
        return self.call(function, *arguments, convention=self.system_convention)

    def jump(self, label: str, condition: Condition = True) -> None:
        self.branch(f"br i1 {_flag(condition).text}, label %{label}, label %next")

    def switch(self, value: Index, labels: Mapping[int, str]) -> None:
        cases = " ".join(f"i64 {case}, label %{label}" for case, label in labels.items())
        self.branch(f"switch i64 {value.register.text}, label %next [{cases}]")

    def pause(self) -> None:
        """Tell the core that this is a spin loop."""
        if self.target.is_x86:
            self.do(self.intrinsic("x86.sse2.pause", "void"))
        elif self.target.is_arm:
            self.do(self.intrinsic("aarch64.hint", "void", ("i32", "1")))

    def flush_denormals(self) -> Size:
        """Treat denormal floats as zero on this thread, and return the mode to restore."""
        previous = self._float_mode()
        flushing = 0x9FC0 if self.target.is_x86 else 1 << 24  # It rounds to nearest, and has no traps.
        self.set_float_mode(flushing)
        return previous

    @contextmanager
    def keeping_subnormals(self, is_needed: bool = True) -> Iterator[None]:
        """Run the block in IEEE 754's default mode, where x86 multiplies subnormals very slowly."""
        if not is_needed or self._outer_mode is not None:
            yield
            return
        self._outer_mode = mode = self._float_mode()
        self.set_float_mode(0x1F80 if self.target.is_x86 else 0)
        yield
        self._outer_mode = None
        self.set_float_mode(mode)

    def set_float_mode(self, mode: Size) -> None:
        if self.target.is_x86:
            self._mode_slot.set_word(mode)
            self.do(self.intrinsic("x86.sse.ldmxcsr", "void", ("ptr", self._mode_slot.register.text)))
        elif self.target.is_arm:
            self.do(self.intrinsic("aarch64.set.fpcr", "void", ("i64", register_of(mode).text)))

    def _float_mode(self) -> Size:
        if self.target.is_x86:
            self.do(self.intrinsic("x86.sse.stmxcsr", "void", ("ptr", self._mode_slot.register.text)))
            return self._mode_slot.load(I32, 1).lane(0)
        if self.target.is_arm:
            return Index.of(self, self.emit(self.intrinsic("aarch64.get.fpcr", "i64")))
        return 0

    @functools.cached_property
    def _mode_slot(self) -> Pointer:
        return self.stack(8)


def _flag(condition: Condition) -> Register:
    return Register(str(condition).lower()) if isinstance(condition, bool) else condition
