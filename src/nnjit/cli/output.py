"""Printing. Names come from untrusted files, so nothing printed is ever read as markup or as an escape."""

import json
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import numpy as np
import typer

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

_FORMAT_VERSION = 1
"""Of every command's JSON. It rises when a key goes or changes its meaning, not when one is added."""


def escape_controls(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def printable(text: object) -> str:
    """`text` with control characters, and those that the terminal's encoding lacks, as Python escapes."""
    encoding = sys.stdout.encoding or "utf-8"
    return escape_controls(str(text)).encode(encoding, "backslashreplace").decode(encoding)


def say(line: str = "") -> None:
    print(printable(line))


def complain(kind: str, message: str) -> None:
    line = " ".join(part.strip() for part in message.split("\n"))
    print(f"{kind}: {printable(line)}", file=sys.stderr)


def print_json(result: dict[str, Any]) -> None:
    """Strict JSON, in which NaN and the infinities are `null`."""
    print(json.dumps(_plain({"format_version": _FORMAT_VERSION} | result), indent=2, default=str))


def _plain(item: Any) -> Any:
    if isinstance(item, np.ndarray | np.generic):
        return _plain(item.tolist())
    if isinstance(item, dict):
        return {key: _plain(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return [_plain(value) for value in item]
    return None if isinstance(item, float) and not math.isfinite(item) else item


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with ">" marks a column of figures. A pipe gets rows that never wrap."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(
            heading.lstrip(">"), justify="right" if heading[0] == ">" else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def figure(value: float) -> str:
    """Three significant digits, with no exponent for large values."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"


def describe_type(dtype: object, shape: Sequence[object] | None) -> str:
    return f"{dtype}[{'...' if shape is None else ', '.join(map(str, shape))}]"


def abridge(names: Sequence[str]) -> str:
    """The first name, cut to its end if it is long, and how many follow."""
    if not names:
        return ""
    first = names[0] if len(names[0]) <= 48 else f"...{names[0][-45:]}"
    return f"{first} +{len(names) - 1}" if len(names) > 1 else first
