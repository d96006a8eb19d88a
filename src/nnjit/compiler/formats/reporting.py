"""How every importer words its errors. A name from a model is shown with its control characters escaped."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from nnjit.errors import Error, ModelError, UnsupportedError

# A file can describe nonsense in more ways than shape rules can name. NumPy or Python then objects.
_MALFORMED = (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError)


@contextmanager
def naming_node(name: str, op: str) -> Iterator[None]:
    """Errors in this block name the node."""
    try:
        yield
    except Error as error:
        error.args = (f"node {name!r} ({printable(op)}): {error}",)
        raise
    except _MALFORMED as error:
        raise ModelError(f"node {name!r} ({printable(op)}) is malformed: {error}") from error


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
