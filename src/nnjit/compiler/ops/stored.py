"""Operators as plain data, by name and attributes, for the nodes of an image that NumPy runs."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnjit.compiler import ops
from nnjit.compiler.graph import Array, DType, Expr, Op, Sizes, TensorType, dims
from nnjit.compiler.ops.terms import Term
from nnjit.errors import Error, InputError, failure
from nnjit.lazy import importing
from nnjit.types import dtype_named, name_of


def encode(item: Any) -> Any:
    """Return an operator or an attribute as JSON's values and arrays. All else is a list: [kind, ...]."""
    match item:
        case Expr():
            return ["size", dims.to_data(item)]
        case np.dtype():
            return ["dtype", name_of(item)]
        case np.generic():
            return ["scalar", np.asarray(item)]
        case Term():
            order = {term: number for number, term in enumerate(item.walk())}
            rows = ([t.function, name_of(t.dtype), [order[arg] for arg in t.args], t.value] for t in order)
            return ["term", *rows]
        case Mapping():
            return ["dict", *(encode(pair) for pair in item.items())]
        case tuple() if hasattr(item, "_asdict"):
            return [type(item).__name__, {name: encode(part) for name, part in item._asdict().items()}]
        case tuple() | list() | frozenset():
            return [type(item).__name__, *map(encode, item)]
    if dataclasses.is_dataclass(item):
        fields = {field.name: encode(getattr(item, field.name)) for field in dataclasses.fields(item)}
        return [type(item).__name__, fields]
    return item


def decode(data: Any) -> Any:
    if not isinstance(data, list):
        return data
    kind, *parts = data
    match kind:
        case "size":
            return dims.from_data(*parts)
        case "dtype":
            return dtype_named(*parts)
        case "scalar":
            return parts[0][()]
        case "term":
            terms: list[Term] = []
            for function, dtype, args, value in parts:
                terms.append(Term(function, dtype_named(dtype), tuple(terms[arg] for arg in args), value))
            return terms[-1]
    if kind in _CONTAINERS:
        return _CONTAINERS[kind](map(decode, parts))
    return _records()[kind](**{name: decode(part) for name, part in parts[0].items()})


def run_node(
    op: Op, node: str, inputs: Sequence[Array], dtypes: Sequence[DType], sizes: dict[str, int]
) -> list[Array]:
    """Return the results of `op.run`. An error begins with `node`."""
    try:
        return op.run(inputs, dtypes, sizes)
    except Exception as error:
        if type(error) is InputError:
            raise InputError(f"{node}: {error}") from None
        if isinstance(error, Error | TimeoutError):
            raise
        raise failure(node, error) from error


_CONTAINERS = {kind.__name__: kind for kind in (tuple, list, frozenset, dict)}


@functools.cache
def _records() -> dict[str, Any]:
    """Return the operators, and the classes of their attributes, by name."""
    with importing:
        modules = [
            importlib.import_module(f"{ops.__name__}.{x.name}") for x in pkgutil.iter_modules(ops.__path__)
        ]
    own = (
        x
        for module in modules
        for x in vars(module).values()
        if getattr(x, "__module__", "") == module.__name__
    )
    return {record.__name__: record for record in (Sizes, TensorType, *own) if isinstance(record, type)}
