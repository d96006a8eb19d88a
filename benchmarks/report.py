"""Markdown tables, printed row by row as results arrive, and a description of the machine."""

import os
import platform
import statistics
from collections.abc import Iterable

from nnjit.host import processor_name


class Table:
    """The first column holds names, and the others figures."""

    def __init__(self, *headings: str, first_width: int = 38) -> None:
        self._widths = [first_width, *(max(len(heading), 7) for heading in headings[1:])]
        self.row(*headings)
        self.row("-" * first_width, *("-" * (width - 1) + ":" for width in self._widths[1:]))

    def row(self, name: str, *cells: object) -> None:
        cells += ("",) * (len(self._widths) - 1 - len(cells))
        texts = [_text(cell).rjust(width) for cell, width in zip(cells, self._widths[1:], strict=True)]
        print("|", " | ".join([name.ljust(self._widths[0]), *texts]), "|", flush=True)


def _text(cell: object) -> str:
    if isinstance(cell, float):
        return f"{cell:.0f}" if abs(cell) >= 100 else f"{cell:#.3g}"
    return "-" if cell is None else str(cell)


def times(ratio: float | None) -> str | None:
    return None if ratio is None else f"{ratio:.2f}×"


def geometric_mean(ratios: Iterable[float | None]) -> float | None:
    known = [ratio for ratio in ratios if ratio]
    return statistics.geometric_mean(known) if known else None


def summarise(rows: list[dict]) -> dict[str, float | None]:
    """Print the geometric mean and the lowest ratio for each thread count, and return the means."""
    counts = sorted({row["threads"] for row in rows if row["ratio"]})
    groups = {f"{n} thread{'s' * (n > 1)}": [row for row in rows if row["threads"] == n] for n in counts}
    means = {}
    for label, group in (groups | {"all": rows}).items():
        if counted := [row for row in group if row["ratio"]]:
            means[label] = geometric_mean(row["ratio"] for row in counted)
            worst = min(counted, key=lambda row: row["ratio"])
            print(
                f"{label}: geometric mean {times(means[label])} over {len(counted)} of {len(group)} results,"
                f" lowest {times(worst['ratio'])} ({worst['model']})"
            )
    return means


def describe_machine() -> dict[str, object]:
    return {
        "processor": processor_name(),
        "cores": os.cpu_count(),
        "system": platform.system(),
        "python": platform.python_version(),
    }
