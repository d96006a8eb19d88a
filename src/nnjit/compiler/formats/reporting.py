"""How every importer words its errors. A name from a model is shown with its control characters escaped."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from nnjit.compiler.graph import Assumptions, Value, dims
from nnjit.errors import Error, ModelError, UnsupportedError

# A file can describe nonsense in more ways than shape rules can name. NumPy or Python then objects.
_MALFORMED = (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError)
_MOST_INPUTS_SHOWN = 8

# How `dims.Expr` prints, once its symbols are numbers.
_NUMBER = r"(?:-?\d+|\?)"
_SUM = rf"{_NUMBER}(?:(?:\*| \+ ){_NUMBER})*"
_ARITHMETIC = re.compile(rf"{_NUMBER}(?:\*| \+ ){_SUM}")
_ATOM = re.compile(rf"\(\(({_SUM})\)(?://|>=)\(({_SUM})\)\)|max\(({_SUM}), ({_SUM})\)")


@contextmanager
def naming_node(name: str, op: str, inputs: Iterable[tuple[str, object]] = ()) -> Iterator[None]:
    """Make errors in this block name the node and list its `inputs`, as the model has them."""

    def described(problem: str) -> str:
        tensors = [f"{name!r} {x.type}" for name, x in inputs if isinstance(x, Value)]
        listed = ", ".join(tensors[:_MOST_INPUTS_SHOWN] + ["..."] * (len(tensors) > _MOST_INPUTS_SHOWN))
        ending = f". Its input{'s are' if len(tensors) > 1 else ' is'} {listed}." if tensors else ""
        return with_sizes(f"node {name!r} ({printable(op)}){problem}{ending}")

    try:
        yield
    except Error as error:
        error.args = (described(f": {error}"),)
        raise
    except _MALFORMED as error:
        raise ModelError(described(f" is malformed: {error}")) from error


def with_sizes(message: str) -> str:
    """Return `message` with each symbolic dimension as its size in this build, or "?" if that is made up."""
    assumptions = dims.oracle.get(None)
    if not isinstance(assumptions, Assumptions):
        return message
    names = sorted((name for name in assumptions.examples if name in message), key=len, reverse=True)
    if not names:
        return message
    for name in names:
        is_guess = assumptions.rests_on_guess([dims.symbol(name)])
        message = message.replace(name, "?" if is_guess else str(assumptions.examples[name]))
    while _ATOM.search(message):
        message = _ATOM.sub(_evaluate_atom, message)
    return _ARITHMETIC.sub(lambda found: _evaluate_sum(found[0]), message)


def _evaluate_atom(atom: re.Match[str]) -> str:
    a, b = (_evaluate_sum(operand) for operand in atom.groups() if operand)
    if "?" not in (a, b) and ">=" in atom[0]:
        return str(int(int(a) >= int(b)))
    if "?" in (a, b) or (atom[1] and b == "0"):
        return "?"
    return str(int(a) // int(b) if atom[1] else max(int(a), int(b)))


def _evaluate_sum(text: str) -> str:
    return (
        "?" if "?" in text else str(sum(math.prod(map(int, term.split("*"))) for term in text.split(" + ")))
    )


def unsupported(label: str, users: Mapping[str, Sequence[str]]) -> UnsupportedError:
    """One error for all that a model needs and nnjit lacks, given the names of the nodes that need each."""
    width = max(len(printable(need)) for need in users)
    lines = [f"{label} needs {len(users)} thing{'s' * (len(users) > 1)} that nnjit does not implement:"]
    for need, names in users.items():
        count = f"{len(names)} nodes, first" if len(names) > 1 else "1 node,"
        lines.append(f"  {printable(need):{width}}   {count} {names[0]!r}")
    lines.append("Export the model without them, or supply them with load(..., custom_ops=...).")
    return UnsupportedError("\n".join(lines))


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)
