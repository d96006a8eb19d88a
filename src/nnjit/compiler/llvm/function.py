"""One function of LLVM IR with structured control flow.

The text is written directly, which is several times quicker than building objects, and it needs no
optimisation pass: values are in SSA form, and address arithmetic is shared and hoisted as it is made.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, Self, TypeVar

from nnjit.host import Target

_RARELY = ', !prof !{!"branch_weights", i32 1, i32 1000000}'


class Register(NamedTuple):
    """An operand, and the nesting depth of the code that defines it."""

    text: str
    depth: int = 0


class Variable(Protocol):
    """A value that a loop or a branch can carry."""

    @property
    def llvm_type(self) -> str: ...
    @property
    def register(self) -> Register: ...
    def renamed(self, register: Register) -> Self: ...


V = TypeVar("V", bound=Variable)


@dataclass
class _Scope:
    block: str
    lines: list[str] = field(default_factory=list)
    computed: dict[str, Register] = field(default_factory=dict)


class Function:
    """A function that takes and returns 64-bit integers. Addresses are integers too.

    An image's functions call each other in one way on every system. One that `is_exported` is called by the
    system's own convention. LLVM spends little time on one that is not `is_hot`.
    """

    def __init__(
        self,
        target: Target,
        parameters: int,
        system: str = "",
        *,
        is_exported: bool = False,
        is_hot: bool = True,
    ) -> None:
        self.target, self.is_exported, self.is_hot = target, is_exported, is_hot
        self.system_convention = "win64cc " if system == "windows" and target.is_x86 else ""
        self.parameters = [Register(f"%p{i}") for i in range(parameters)]
        self.declarations: set[str] = set()
        self._scopes = [_Scope("entry")]
        self._count = 0

    def emit(self, instruction: str) -> Register:
        """An instruction with a result, here."""
        name = self._fresh("%v")
        self._scopes[-1].lines.append(f"{name} = {instruction}")
        return Register(name, len(self._scopes) - 1)

    def do(self, instruction: str) -> None:
        self._scopes[-1].lines.append(instruction)

    def pure(self, instruction: str, *operands: Register) -> Register:
        """An instruction that cannot fail, emitted once and as far out as its operands allow."""
        depth = max((operand.depth for operand in operands), default=0)
        scope = self._scopes[depth]
        result = scope.computed.get(instruction)
        if result is None:
            result = scope.computed[instruction] = Register(self._fresh("%v"), depth)
            scope.lines.append(f"{result.text} = {instruction}")
        return result

    def reserve(self, nbytes: int) -> Register:
        """Return stack memory that lasts for the whole call."""
        name = self._fresh("%v")
        self._scopes[0].lines.insert(0, f"{name} = alloca i8, i64 {nbytes}, align 64")
        return Register(name)

    def intrinsic(self, name: str, result: str, *arguments: tuple[str, str]) -> str:
        """Declare `llvm.<name>`, and return the instruction that calls it with (type, operand) pairs."""
        self.declarations.add(f"declare {result} @llvm.{name}({', '.join(t for t, _ in arguments)})")
        return f"call {result} @llvm.{name}({', '.join(f'{t} {operand}' for t, operand in arguments)})"

    @contextmanager
    def region(
        self, condition: Register | bool, carried: list[V], again: list[Register], is_rare: bool = False
    ) -> Iterator[None]:
        """Run the block if `condition` holds, and repeat it while the flag that it puts in `again` does.

        The items that the block stores in `carried` are those of the next round, and of what follows.
        """
        outer, initial = self._scopes[-1], list(carried)
        head, after = self._fresh("b"), self._fresh("b")
        inner = _Scope(head)
        self._scopes.append(inner)
        depth = len(self._scopes) - 1
        entering = [item.renamed(Register(self._fresh("%v"), depth)) for item in initial]
        carried[:] = entering
        yield
        leaving = [item.register.text for item in carried]
        self._scopes.pop()
        if condition is False:
            carried[:] = initial
            return
        starts = [f"[{item.register.text}, %{outer.block}]" for item in initial]
        ends = [f"[{text}, %{inner.block}]" for text in leaving]
        enter = "true" if condition is True else condition.text
        outer.lines += [f"br i1 {enter}, label %{head}, label %{after}{_RARELY * is_rare}", f"{head}:"]
        for item, start, end in zip(entering, starts, ends, strict=True):
            outer.lines.append(
                f"{item.register.text} = phi {item.llvm_type} {start}{f', {end}' * len(again)}"
            )
        outer.lines += inner.lines
        outer.lines += [
            f"br i1 {again[0].text}, label %{head}, label %{after}" if again else f"br label %{after}"
        ]
        outer.lines.append(f"{after}:")
        outer.block = after
        carried[:] = [
            item.renamed(self.emit(f"phi {item.llvm_type} {start}, {end}"))
            for item, start, end in zip(initial, starts, ends, strict=True)
        ]

    def return_if(self, condition: Register, result: Register) -> None:
        leave = self._fresh("b")
        self.branch(f"br i1 {condition.text}, label %{leave}, label %next\n{leave}:\nret i64 {result.text}")

    def label(self, name: str) -> None:
        """Start a block that `jump` can reach.

        Of the values made so far, only those before any branch last.
        """
        (scope,) = self._scopes
        scope.lines += [f"br label %{name}", f"{name}:"]
        scope.block, scope.computed = name, {}

    def branch(self, terminator: str) -> None:
        """End the block with this instruction, in which `%next` stands for the code that follows."""
        scope, stay = self._scopes[-1], self._fresh("b")
        scope.lines += [terminator.replace("%next", f"%{stay}"), f"{stay}:"]
        scope.block = stay

    def definition(self, name: str, linkage: str = "") -> str:
        """Return the IR of this function, which returns 0 at its end. It has the attributes `#0`."""
        (scope,) = self._scopes
        parameters = ", ".join(f"i64 {parameter.text}" for parameter in self.parameters)
        head = f"define {linkage}{self.system_convention * self.is_exported}i64 @{name}({parameters}) #0 {{"
        return "\n".join([head, "entry:", *scope.lines, "ret i64 0", "}"])

    def module(self) -> str:
        """Return the IR of a module with only this function."""
        return "\n".join([*sorted(self.declarations), self.definition("f"), attributes_for(self.target)])

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"


def attributes_for(target: Target) -> str:
    """Return `#0`. Such code needs nothing of a system: it has no red zone, and probes its own stack."""
    bits = target.vector_bytes * 8
    return (
        'attributes #0 = { nounwind noredzone "no-jump-tables"="true" "probe-stack"="inline-asm" '
        f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}" }}'
    )
