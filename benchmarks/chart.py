"""An SVG chart of the ratios that `speed` measured."""

import math
from html import escape

_LEFT, _PLOT, _RIGHT, _TOP, _BAR, _GAP = 260, 440, 60, 56, 12, 8
_COLOURS = ["#1f6fb2", "#e08a1e", "#3a9a5b", "#8a5bb8"]


def draw(result: dict) -> str:
    rows = [row for row in result["rows"] if row["threads"]]
    models = list(dict.fromkeys(row["model"] for row in rows))
    counts = sorted({row["threads"] for row in rows})
    halves = math.ceil(2 * max([1, *(row["ratio"] or 0 for row in rows)]))
    unit, band = 2 * _PLOT / halves, _BAR * len(counts) + _GAP
    bottom = _TOP + band * len(models)

    title = f"The fastest peer's time over nnjit's, on {result['machine']['processor']}"
    parts = [_text(12, 20, title, 'font-size="14" font-weight="bold"')]
    for index, threads in enumerate(counts):
        parts.append(_bar(_LEFT + 100 * index, 32, _BAR, index))
        parts.append(_text(_LEFT + 100 * index + 18, 42, f"{threads} thread{'s' * (threads > 1)}"))
    for half in range(halves + 1):
        x, colour = _LEFT + unit * half / 2, "#333" if half == 2 else "#ddd"
        parts.append(f'<path d="M{x:.1f} {_TOP - 4}V{bottom}" stroke="{colour}"/>')
        parts.append(_text(x, bottom + 16, f"{half / 2:g}×", 'text-anchor="middle"'))
    for index, model in enumerate(models):
        parts.append(_text(_LEFT - 8, _TOP + band * (index + 0.5), model, 'text-anchor="end"'))
    for row in rows:
        index, width = counts.index(row["threads"]), unit * (row["ratio"] or 0)
        y = _TOP + band * models.index(row["model"]) + _BAR * index
        label = f"{row['ratio']:.2f}" if row["ratio"] else "no result"
        parts += [_bar(_LEFT, y, width, index), _text(_LEFT + width + 4, y + 9, label, 'font-size="10"')]

    box = f'viewBox="0 0 {_LEFT + _PLOT + _RIGHT} {bottom + 28}" width="{_LEFT + _PLOT + _RIGHT}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {box} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])


def _bar(x: float, y: float, width: float, series: int) -> str:
    colour = _COLOURS[series % len(_COLOURS)]
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{_BAR - 1}" fill="{colour}"/>'


def _text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(content, quote=False)}</text>'
