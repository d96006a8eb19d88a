"""Rearranging the lanes of several vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nnjit.compiler.llvm.vector import Element, Vector
from nnjit.host import Target


def join(parts: Sequence[Vector]) -> Vector:
    """The lanes of all parts in turn."""
    if len(parts) == 1:
        return parts[0]
    a, b = join(parts[: (len(parts) + 1) // 2]), join(parts[(len(parts) + 1) // 2 :])
    width = max(a.lanes, b.lanes)
    left, right = (x.shuffle([*range(x.lanes), *[None] * (width - x.lanes)]) for x in (a, b))
    return left.shuffle([*range(a.lanes), *range(width, width + b.lanes)], right)


def padded(vector: Vector, lanes: int) -> Vector:
    """Return `vector` with zeros after it, up to that many lanes."""
    spare = lanes - vector.lanes
    return join([vector, Vector.full(vector.function, 0, vector.dtype, spare)]) if spare else vector


def interleave(parts: Sequence[Vector]) -> Vector:
    """The first lane of each part, then the second, and so on."""
    lanes = parts[0].lanes
    return join(parts).shuffle([part * lanes + lane for lane in range(lanes) for part in range(len(parts))])


def transposed(rows: Sequence[Vector]) -> list[Vector]:
    """A square of a power of two swaps ever smaller blocks, which every instruction set does well."""
    size, rows = rows[0].lanes, list(rows)
    if len(rows) != size or size & (size - 1):
        return [join([row.shuffle([lane]) for row in rows]) for lane in range(size)]
    for block in (size >> n for n in range(1, size.bit_length())):
        for i in (i for i in range(size) if not i & block):
            upper, lower = rows[i], rows[i + block]
            rows[i] = upper.shuffle([size + j - block if j & block else j for j in range(size)], lower)
            rows[i + block] = upper.shuffle(
                [size + j if j & block else j + block for j in range(size)], lower
            )
    return rows


def can_pick(target: Target, dtype: Element, lanes: int) -> bool:
    """Whether `pick` serves a vector of these, a register at a time."""
    return "avx2" in target.features and dtype.itemsize == 4 and lanes % target.lanes == 0


def pick(sources: Sequence[Vector], indices: Vector) -> Vector:
    """The lanes of all `sources`, which are full registers of floats, at these run-time indices."""
    permute = "x86.avx512.permvar.sf.512" if indices.lanes == 16 else "x86.avx2.permps"
    result, *others = (source.call(permute, source, indices) for source in sources)
    for number, other in enumerate(others, 1):
        result = indices.binary("lt", number * indices.lanes).where(result, other)
    return result


def fold(vector: Vector, combine: Callable[[Vector, Vector], Vector]) -> Vector:
    """Combine all lanes into one."""
    if vector.lanes == 1:
        return vector
    half = 1 << (vector.lanes - 1).bit_length() - 1
    low, high = vector.first(half), vector.shuffle(range(half, vector.lanes))
    return (
        fold(combine(low, high), combine)
        if high.lanes == half
        else combine(fold(low, combine), fold(high, combine))
    )


def sum_each(vectors: Sequence[Vector]) -> Vector:
    """Lane `i` is the sum of vector `i`, whose lanes number a power of two. Each adds in the same order."""
    return fold_each(vectors, lambda a, b: a + b)


def fold_each(vectors: Sequence[Vector], combine: Callable[[Vector, Vector], Vector]) -> Vector:
    """Lane `i` combines all lanes of vector `i`, which number a power of two."""
    whole, half = join(vectors), vectors[0].lanes
    while half := half // 2:
        low = [lane for lane in range(whole.lanes) if not lane & half]
        whole = combine(whole.shuffle(low), whole.shuffle([lane + half for lane in low]))
    return whole
