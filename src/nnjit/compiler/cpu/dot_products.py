"""Products of many rows with a few, in which vectors run along the depth and are summed at the end."""

from __future__ import annotations

import itertools

from nnjit.compiler.cpu.kernel import KernelBuilder, Tensor
from nnjit.compiler.llvm.shuffles import padded, sum_each
from nnjit.compiler.views import View

_TILE = 4


def emit_dot_products(k: KernelBuilder, many: View, few: View, sums: View) -> None:
    """Set `sums[i, j]` to the product of row `i` of `many` with row `j` of `few`. Rows should be dense."""
    a, b, result = (Tensor(k, view) for view in (many, few, sums))
    depth, lanes = many.shape[1], k.target.vector_bytes // sums.dtype.itemsize
    side, leftover = _TILE if k.target.registers > 16 else _TILE // 2, 0 if depth % lanes == 0 else None
    for i, height in k.pieces(k.size(many.shape[0]), [_TILE, 1]):
        for j, width in k.pieces(k.size(few.shape[0]), [side, 1]):
            totals = [k.full(0, sums.dtype, lanes)] * (height * width)
            for at, count, used in k.vectors(k.size(depth), [lanes], leftover, totals):
                xs = [padded(a.load([i + n, at], count, used=used), lanes) for n in range(height)]
                ys = [padded(b.load([j + n, at], count, used=used), lanes) for n in range(width)]
                pairs = zip(itertools.product(xs, ys), totals, strict=True)
                totals[:] = [x.fma(y, total) for (x, y), total in pairs]
            summed = sum_each(totals)
            for n in range(height):
                result.store([i + n, j], summed.shuffle(range(n * width, (n + 1) * width)))
