"""The running softmax of attention on tensor cores, whose scores never leave the registers."""

from __future__ import annotations

import math
from dataclasses import dataclass

from nnjit.compiler.gpu.cores import LANE
from nnjit.compiler.gpu.index import Code, Index, all_of, common_width
from nnjit.compiler.gpu.kernel import Kernel
from nnjit.compiler.gpu.scalars import F32, literal
from nnjit.compiler.gpu.tensors import Lanes, Tensor
from nnjit.compiler.gpu.visibility import Visibility
from nnjit.compiler.graph import Dim
from nnjit.compiler.ops.matmuls import Attention
from nnjit.compiler.views import View

_LOWEST, _LOG2_E = literal(-math.inf, F32), literal(math.log2(math.e), F32)
_IS_ODD = LANE % 2


@dataclass(frozen=True)
class Heads:
    """An attention's tensors, all with the same leading axes. The first three hold one narrow float type."""

    op: Attention
    q: View
    keys: View
    values: View
    visibility: Visibility
    target: View

    @property
    def queries(self) -> Dim:
        return self.q.shape[-2]

    @property
    def length(self) -> Dim:
        return self.keys.shape[-2]

    @property
    def depth(self) -> int:
        return int(self.q.shape[-1])

    @property
    def width(self) -> int:
        return int(self.values.shape[-1])


class RunningSoftmax:
    """Serves the 16 queries of a warp, from `first_query` on, with a block of `keys` keys at a time.

    It declares the arrays `scores`, `weights` and `results`, which the kernel's products use. They are
    fragments of 16 rows and 8 columns, of which a lane has two columns in each *half* of the rows.
    """

    def __init__(self, k: Kernel, heads: Heads, keys: int, batch: Index, first_query: Index) -> None:
        self.k, self.heads, self.keys, self.batch = k, heads, keys, batch
        self._query = k.index(first_query + LANE // 4)
        visibility = heads.visibility
        self._bounds = [
            visibility.of_query(k, batch, self._query + 8 * half, heads.length)
            for half in range(2 * bool(visibility.bounds))
        ]
        k.line(
            f"f32 scores[{keys // 2}], results[{-(-heads.width // 16) * 8}] = {{}};",
            f"f32 top[2] = {{{_LOWEST}, {_LOWEST}}}, total[2] = {{}}, decay[2];",
            f"u32 weights[{keys // 4}];",
        )

    def compare_bounds(self) -> None:
        """Find the keys that all the warp's queries see. It waits for their bounds, so call it late."""
        k = self.k
        if not self._bounds:
            k.line(f"const i32 first_open = 0, end_open = {k.size(self.heads.length)};")
            return
        firsts, ends, hides = zip(*self._bounds, strict=True)
        k.line(
            f"const i32 first[] = {{{firsts[0]}, {firsts[1]}}}, end[] = {{{ends[0]}, {ends[1]}}};",
            "const i32 first_open = warp_max(max(first[0], first[1]));",
            "const i32 end_open = warp_min(min(end[0], end[1]));",
            f"const bool hides = warp_min({all_of(*hides)});",
        )

    def fetch_mask(self, first_key: Index) -> None:
        k, heads, masks = self.k, self.heads, self.heads.visibility.masks
        lanes, tensors = common_width(2, heads.length), [Tensor(k, x, [x.rank - 2, 1, 1]) for x in masks]
        k.line(f"f32 mask[{self.keys // 2}];", *["u64 visible = 0;"] * len(masks[1:]))
        with k.loop(self.keys // 8) as j, k.loop(2) as half, k.loop(2, step=lanes) as n:
            query = Code(f"min({self._query + half * 8}, {k.size(heads.queries - 1)})")
            key = Code(f"min({self._key(first_key, j, n)}, {k.size(heads.length - lanes)})")
            loaded = [tensor.load([self.batch, query, key], lanes) for tensor in tensors]
            for lane, (added, *chosen) in enumerate(zip(*loaded, strict=True)):
                place = j * 4 + half * 2 + n + lane
                k.line(
                    f"mask[{place}] = {added};", *(f"visible |= (u64)({x} != 0) << {place};" for x in chosen)
                )

    def weigh(self, first_key: Index) -> None:
        """Turn the scores into weights below the highest so far, and find the `decay` of the earlier ones.

        If the attention `always_masks`, the mask must have been fetched.
        """
        k, visibility = self.k, self.heads.visibility
        is_whole = not self._bounds and self.heads.length % self.keys == 0
        at_edge = "" if is_whole else f"({first_key} < first_open || {first_key + self.keys} > end_open)"
        k.line("f32 factor, offset[2];")
        if visibility.always_masks:
            self._add_mask(first_key, at_edge, uses_bounds=bool(self._bounds))
        elif visibility.masks:
            with k.when(f"{at_edge} && !hides"):
                self.fetch_mask(first_key)
                is_ragged = self.heads.length % self.keys != 0
                self._add_mask(first_key, "true" * is_ragged, uses_bounds=False)
            with k.block("else"):
                self._scale(first_key, at_edge)
        else:
            self._scale(first_key, at_edge)
        with k.loop(self.keys // 2) as i:
            k.line(
                f"scores[{i}] = quick_exp2(fma(scores[{i}], factor, offset[{i // 2 % 2}]));",
                f"total[{i // 2 % 2}] += scores[{i}];",
            )

    def rescale(self) -> None:
        with self.k.loop(self.heads.width // 2) as i:
            self.k.line(f"results[{i}] *= decay[{i // 2 % 2}];")

    def pack(self) -> None:
        """Two fragments of weights, side by side, have the layout of a left operand."""
        with self.k.loop(self.keys // 4) as i:
            self.k.line(
                f"weights[{i}] = pair_{self.heads.q.dtype.name}(scores[{i * 2}], scores[{i * 2 + 1}]);"
            )

    def store(self) -> None:
        """Neighbouring lanes swap parts of two fragments, so that each store fills the memory's sectors."""
        k, heads = self.k, self.heads
        target = Tensor(k, heads.target, [heads.target.rank - 2, 1, 1])
        with k.loop(2) as half:
            k.line(*(f"total[{half}] += exchange(total[{half}], {lane});" for lane in (1, 2)))
            is_void = f"!(total[{half}] > 0)" if heads.op.zero_nan else f"{k.size(heads.length)} == 0"
            is_void += f" || first[{half}] >= end[{half}]" * heads.op.is_bounded
            k.line(f"const f32 factor = quick_reciprocal(total[{half}]);", f"const bool is_void = {is_void};")
            query, columns = self._query + half * 8, range(0, heads.width, 16)
            pieces = [self._swap(column // 2 + half * 2) for column in columns]
            with k.when(f"{query} < {k.size(heads.queries)}"):
                for column, values in zip(columns, pieces, strict=True):
                    with k.when(f"!{_IS_ODD}" * (column + 8 == heads.width)):
                        place = [self.batch, query, _IS_ODD * 8 + LANE % 4 // 2 * 4 + column]
                        target.store(place, [f"(is_void ? 0.0f : {x} * factor)" for x in values])

    def _swap(self, start: Index) -> Lanes:
        """Return four neighbouring results: in even lanes of one fragment, and in odd lanes of the next."""
        a, b = ([f"results[{start + i + n}]" for n in range(2)] for i in (0, 4))
        got = [
            self.k.variable("const f32", f"exchange({_IS_ODD} ? {x} : {y}, 1)")
            for x, y in zip(a, b, strict=True)
        ]
        return [f"({_IS_ODD} ? {y} : {x})" for x, y in zip(a + got, got + b, strict=True)]

    def _key(self, first_key: Index, fragment: Index, n: Index) -> Index:
        return first_key + fragment * 8 + LANE % 4 * 2 + n

    def _hide(self, first_key: Index, at_edge: str, *, uses_bounds: bool) -> None:
        k = self.k
        if not at_edge:
            return
        with k.when(at_edge), k.loop(2) as half:
            first, end = (f"first[{half}]", f"end[{half}]") if uses_bounds else (0, k.size(self.heads.length))
            own = self._key(first_key, 0, 0)
            k.line(f"const i32 low = {first} - {own}, high = {end} - {own};")
            with k.loop(self.keys // 8) as j, k.loop(2) as n:
                is_outside = f"{j * 8 + n} >= high" + f" || {j * 8 + n} < low" * uses_bounds
                k.line(f"if ({is_outside}) scores[{j * 4 + half * 2 + n}] = {_LOWEST};")

    def _scale(self, first_key: Index, at_edge: str) -> None:
        """Without a mask, one multiply-add both scales a score and takes off the highest."""
        k, scale = self.k, self.heads.op.scale
        self._hide(first_key, at_edge, uses_bounds=bool(self._bounds))
        k.line(f"factor = {literal(scale * math.log2(math.e), F32)};")
        with k.loop(2) as half:
            self._raise_top(half, scale)
            k.line(f"offset[{half}] = -shift * {_LOG2_E};")

    def _add_mask(self, first_key: Index, at_edge: str, *, uses_bounds: bool) -> None:
        """A masked score may be huge, so the highest is taken off before anything is rounded."""
        k = self.k
        with k.loop(self.keys // 2) as i:
            if self.heads.visibility.masks[1:]:
                k.line(f"if (!(visible >> {i} & 1)) scores[{i}] = 0;")
            k.line(f"scores[{i}] = fma(scores[{i}], {literal(self.heads.op.scale, F32)}, mask[{i}]);")
        self._hide(first_key, at_edge, uses_bounds=uses_bounds)
        k.line(f"factor = {_LOG2_E}, offset[0] = offset[1] = 0;")
        with k.loop(2) as half:
            self._raise_top(half, 1)
            with k.loop(self.keys // 8) as j, k.loop(2) as n:
                k.line(f"scores[{j * 4 + half * 2 + n}] -= shift;")

    def _raise_top(self, half: Index, scale: float) -> None:
        """Bring a row's total to its new highest score, and declare the `shift` that its scores need."""
        k = self.k
        k.line(f"f32 highest[] = {{scores[{half * 2}], scores[{half * 2 + 1}]}};")
        with k.loop(self.keys // 8, 1) as j, k.loop(2) as n:
            k.line(f"highest[{n}] = max_f32(highest[{n}], scores[{j * 4 + half * 2 + n}]);")
        k.line(f"f32 best = max_f32(top[{half}], max_f32(highest[0], highest[1]) * {literal(scale, F32)});")
        k.line(*(f"best = max_f32(best, exchange(best, {lane}));" for lane in (1, 2)))
        k.line(
            f"const f32 shift = best == {_LOWEST} ? 0.0f : best;",
            f"decay[{half}] = quick_exp2((top[{half}] - shift) * {_LOG2_E});",
            f"top[{half}] = best, total[{half}] *= decay[{half}];",
        )
