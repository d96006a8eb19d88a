"""One function of LLVM IR with structured control flow.

The text is written directly, which is several times quicker than building objects, and it needs no
optimisation pass: values are in SSA form, and address arithmetic is shared and hoisted as it is made.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, Self, TypeVar

from nnjit.compiler.llvm.target import Target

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
    """Takes and returns 64-bit integers; addresses are integers too."""

    def __init__(self, target: Target, parameters: int) -> None:
        self.target = target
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
        """Stack memory for the whole call. Keep it under a page, which Windows would have to probe."""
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
        leave, stay = self._fresh("b"), self._fresh("b")
        scope = self._scopes[-1]
        scope.lines += [f"br i1 {condition.text}, label %{leave}, label %{stay}"]
        scope.lines += [f"{leave}:", f"ret i64 {result.text}", f"{stay}:"]
        scope.block = stay

    def definition(self) -> str:
        """All that follows the function's name, so that equal functions have equal text. It returns 0."""
        (scope,) = self._scopes
        parameters = ", ".join(f"i64 {parameter.text}" for parameter in self.parameters)
        return "\n".join([f"({parameters}) #0 {{", "entry:", *scope.lines, "ret i64 0", "}"])

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"


class Module:
    """Functions that are compiled together. Equal ones are kept once."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._names: dict[str, str] = {}
        self._declarations: set[str] = set()

    @property
    def names(self) -> Sequence[str]:
        return list(self._names.values())

    def add(self, function: Function, stem: str) -> str:
        self._declarations |= function.declarations
        return self._names.setdefault(function.definition(), f"{stem}{len(self._names)}")

    def text(self, first: int = 0) -> str:
        """The IR of the functions from number `first` on."""
        widths = (
            f'"{kind}-vector-width"="{self.target.vector_bytes * 8}"' for kind in ("prefer", "min-legal")
        )
        definitions = (f"define i64 @{name}{body}" for body, name in list(self._names.items())[first:])
        attributes = f"attributes #0 = {{ nounwind {' '.join(widths)} }}"
        return "\n".join([*sorted(self._declarations), *definitions, attributes])
