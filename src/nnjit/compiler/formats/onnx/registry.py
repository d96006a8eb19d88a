"""The table of operators. A function's signature is its schema: inputs by position, attributes by keyword.

The annotations say what a file may give, and a `Literal` lists the values that are implemented. An input
of type `None` is not implemented. The keyword `outputs`, if a function has it, receives the number of
results that the node names.
"""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from types import NoneType, UnionType
from typing import Any, Literal, TypeAlias, TypeVar, Union, get_args, get_origin, get_type_hints

from nnjit.compiler.formats.model import Item
from nnjit.compiler.formats.onnx.subgraph import Subgraph
from nnjit.compiler.formats.onnx.syntax import Body, Call, Reference
from nnjit.compiler.graph import Value
from nnjit.errors import ModelError, UnsupportedError, require
from nnjit.lazy import cached_property, importing

Ints: TypeAlias = tuple[int, ...]
Floats: TypeAlias = tuple[float, ...]

_Function = TypeVar("_Function", bound=Callable[..., Any])

MICROSOFT = "com.microsoft"
ML = "ai.onnx.ml"

_LAZY_DOMAINS = {MICROSOFT: "nnjit.compiler.formats.onnx.microsoft"}
"""The module that registers a domain's operators, and is imported when a model first uses one."""


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    since: int
    before: int | None
    typed_by: int | None
    statistics: Ints

    def serves(self, call: Call) -> bool:
        """Whether the call's opset has this meaning. An early one is not forced on a later form's node."""
        if self.before is None:
            return self.since <= call.version
        least, most = self._arity
        fits = least <= len(call.inputs) <= most and call.attributes.keys() <= self._attributes.keys()
        return self.since <= call.version < self.before and fits

    def unimplemented(self, attributes: Mapping[str, Any]) -> Iterator[str]:
        """The settings that nnjit lacks. One of the wrong kind, or a missing one, is a `ModelError`."""
        for name, value in attributes.items():
            if isinstance(value, Reference):
                continue
            if name not in self._attributes:
                yield f"{name}={_shown(value)}"
            elif not _fits(value, self._hints[name]):
                require(get_origin(self._hints[name]) is Literal, f"{name} cannot be {_shown(value)}")
                yield f"{name}={_shown(value)}"
        for name, parameter in self._attributes.items():
            require(name in attributes or parameter.default is not parameter.empty, f"{name} is missing")

    def __call__(self, inputs: Sequence[Item], attributes: Mapping[str, Any], outputs: int) -> Sequence[Item]:
        least, most = self._arity
        if not least <= len(inputs) <= most:
            raise ModelError(f"cannot take {len(inputs)} inputs")
        for index, item in enumerate(inputs):
            name = self._inputs[min(index, len(self._inputs) - 1)].name
            if item is not None and self._hints[name] is NoneType:
                raise UnsupportedError(f"input {index} ({name}) is not implemented")
            if not _fits(item, self._hints[name]):
                found = "missing" if item is None else "a tensor" if isinstance(item, Value) else "a sequence"
                raise ModelError(f"input {index} ({name}) cannot be {found}")
        counted = {"outputs": outputs} if "outputs" in self._hints else {}
        results = self.function(*inputs, **attributes, **counted)
        return results if isinstance(results, tuple) else [results]

    @cached_property
    def _hints(self) -> dict[str, Any]:
        return get_type_hints(self.function)

    @cached_property
    def _inputs(self) -> list[inspect.Parameter]:
        return [p for p in inspect.signature(self.function).parameters.values() if p.kind < p.KEYWORD_ONLY]

    @cached_property
    def _attributes(self) -> dict[str, inspect.Parameter]:
        parameters = inspect.signature(self.function).parameters
        return {name: p for name, p in parameters.items() if p.kind == p.KEYWORD_ONLY and name != "outputs"}

    @cached_property
    def _arity(self) -> tuple[int, float]:
        single = [p for p in self._inputs if p.kind != p.VAR_POSITIONAL]
        most = len(single) if single == self._inputs else float("inf")
        return sum(p.default is p.empty for p in single), most


_operators: defaultdict[tuple[str, str], list[Operator]] = defaultdict(list)


def onnx_op(
    *names: str,
    since: int = 1,
    before: int | None = None,
    domain: str = "",
    typed_by: int | None = 0,
    statistics: Ints = (),
) -> Callable[[_Function], _Function]:
    """Register a function, from the opset in which the operator last changed its meaning.

    With `before`, it is an early meaning, which takes precedence until that opset.
    It returns one item, or a tuple of them. A list is a sequence.

    If input `typed_by` is a 16-bit float, the function gets float32 in place of those, and its float results
    are given that input's type, but for the `statistics`. With `None`, it sees the file's own types.
    """

    def register(function: _Function) -> _Function:
        for name in names:
            _operators[domain, name].append(Operator(function, since, before, typed_by, statistics))
            _operators[domain, name].sort(key=lambda op: (op.before is not None, op.since))
        return function

    return register


def find_operator(call: Call) -> Operator | None:
    """A version stamp that is too old for an operator does not count against it."""
    if call.domain in _LAZY_DOMAINS:
        with importing:
            import_module(_LAZY_DOMAINS[call.domain])
    known = _operators.get((call.domain, call.op))
    return next((op for op in reversed(known) if op.serves(call)), known[0]) if known else None


def supported_operators() -> dict[str, list[str]]:
    """The implemented operators of each domain."""
    for module in _LAZY_DOMAINS.values():
        with importing:
            import_module(module)
    domains = sorted({domain for domain, _ in _operators})
    return {domain: sorted(name for home, name in _operators if home == domain) for domain in domains}


def _fits(value: object, hint: Any) -> bool:
    if type(value) is hint:
        return True
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return any(_fits(value, option) for option in arguments)
    if origin is Literal:
        return isinstance(value, int | str) and value in arguments
    if origin in (tuple, list):
        # A file cannot mix types in one list, and a vocabulary is too long to check whole.
        return isinstance(value, origin) and all(_fits(item, arguments[0]) for item in value[:1])
    return (hint, type(value)) in ((float, int), (Subgraph, Body)) or isinstance(value, origin or hint)


def _shown(value: object) -> str:
    return repr(value)[:60] if isinstance(value, int | float | str | tuple) else "..."
