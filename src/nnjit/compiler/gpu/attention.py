"""Attention on tensor cores, with a running softmax: the scores never leave the registers."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nnjit.compiler.gpu.cores import LANE, load_left, load_right
from nnjit.compiler.gpu.index import Code, Index, power_of_two
from nnjit.compiler.gpu.kernel import GROUP, THREAD, Kernel
from nnjit.compiler.gpu.scalars import F32, literal
from nnjit.compiler.gpu.tensors import Tensor
from nnjit.compiler.gpu.tiles import Loader, Matrix, Tile
from nnjit.compiler.graph import Dim, dims, product
from nnjit.compiler.ops.matmuls import Attention
from nnjit.compiler.views import View
from nnjit.devices.device import WARP

_KEYS = 64
"""How many keys a group takes at a time."""
_LOWEST, _LOG2_E = literal(-math.inf, F32), literal(math.log2(math.e), F32)


def fits(*widths: Dim) -> bool:
    """Whether heads of these widths have a kernel."""
    return all(isinstance(width, int) and 0 < width <= 128 and width % 8 == 0 for width in widths)


def emit_attention(
    k: Kernel, op: Attention, q: View, keys: View, values: View, masks: Sequence[View], target: View
) -> None:
    """All views have the same leading axes. Those of `q`, `keys` and `values` hold one narrow float type."""
    _Attention(k, op, q, keys, values, masks, target).emit()


class _Attention:
    """A warp owns 16 queries. A lane has two rows of each fragment, which it shares with three others."""

    def __init__(
        self, k: Kernel, op: Attention, q: View, keys: View, values: View, masks: Sequence[View], target: View
    ) -> None:
        leading = q.rank - 2
        self.k, self.op, self.type = k, op, q.dtype.name
        self.queries, self.length = q.shape[-2], keys.shape[-2]
        self.depth, self.width = int(q.shape[-1]), int(values.shape[-1])
        self.q, self.keys, self.values = (Matrix(view, leading) for view in (q, keys, values))
        self.target, *self.masks = (Tensor(k, view, [leading, 1, 1]) for view in (target, *masks))
        k.threads = 4 * WARP
        rows = k.threads // WARP * 16
        counts = [product(q.shape[:-2]), dims.ceil_div(self.queries, rows)]
        k.groups = product(counts)
        self.batch, part = k.digits(GROUP, counts)
        self.first_query, self.own = k.index(part * rows), k.index(THREAD // WARP * 16)
        depth, width = (max(16, power_of_two(n)) for n in (self.depth, self.width))
        self.q_tile = Tile(k, q.dtype, rows, depth)
        self.key_tile, self.value_tile = Tile(k, q.dtype, _KEYS, depth, 2), Tile(k, q.dtype, _KEYS, width, 2)

    def emit(self) -> None:
        k, steps = self.k, self.k.size(dims.ceil_div(self.length, _KEYS))
        k.line("await_inputs();")
        self._load(self.q, self.q_tile, 0, self.first_query)
        self._load_keys(0)
        k.line(f"f32 results[{-(-self.width // 16) * 2}][4] = {{}};")
        k.line(f"f32 top[2] = {{{_LOWEST}, {_LOWEST}}}, total[2] = {{}};")
        with k.loop(steps, unroll=False) as step:
            k.line("sync_group();")
            self._load_keys(step + 1)
            self._fetch_mask(step * _KEYS)
            k.line("await_copies<1>();", "sync_group();")
            self._score(step % 2)
            self._weigh(step * _KEYS)
            self._accumulate(step % 2)
        k.line("await_copies<0>();")
        self._store()

    def _load(self, matrix: Matrix, tile: Tile, slot: Index, first_row: Index) -> None:
        Loader(self.k, matrix, tile, self.batch, first_row).load(slot, 0, matrix.depth != tile.depth)

    def _load_keys(self, step: Index) -> None:
        with self.k.when(f"{step * _KEYS} < {self.k.size(self.length)}"):
            self._load(self.keys, self.key_tile, step % 2, step * _KEYS)
            self._load(self.values, self.value_tile, step % 2, step * _KEYS)
        self.k.line("commit_copies();")

    def _query(self, half: Index) -> Index:
        return self.first_query + self.own + LANE // 4 + half * 8

    def _fetch_mask(self, first_key: Index) -> None:
        if not self.masks:
            return
        k = self.k
        k.line(f"f32 mask[{_KEYS // 8}][4];", *["u32 visible = 0;"] * len(self.masks[1:]))
        with k.loop(_KEYS // 8) as j, k.loop(4) as n:
            query = Code(f"min({self._query(n // 2)}, {k.size(self.queries - 1)})")
            key = Code(f"min({first_key + j * 8 + LANE % 4 * 2 + n % 2}, {k.size(self.length - 1)})")
            added, *chosen = (mask.load([self.batch, query, key])[0] for mask in self.masks)
            k.line(
                f"mask[{j}][{n}] = {added};",
                *(f"visible |= (u32)({x} != 0) << ({j * 4 + n});" for x in chosen),
            )

    def _score(self, slot: Index) -> None:
        k = self.k
        k.line(f"f32 scores[{_KEYS // 8}][4] = {{}};")
        with k.loop(-(-self.depth // 16)) as step:
            k.line("u32 a[4], b[4];")
            load_left(k, "a", self.q_tile, 0, self.own, step * 2)
            for j in range(0, _KEYS // 8, 2):
                load_right(k, "b", self.key_tile, slot, 0, step * 2, 8 * j)
                k.line(*(f"mma_{self.type}(scores[{j + n}], a, b + {2 * n});" for n in range(2)))

    def _weigh(self, first_key: Index) -> None:
        """Turn the scores into weights below the highest so far, and bring the earlier sums to that scale."""
        k = self.k
        with k.loop(2) as half:
            k.line(f"f32 highest = top[{half}];")
            with k.loop(_KEYS // 8) as j, k.loop(2) as n:
                place = f"[{j}][{half * 2 + n}]"
                if self.masks[1:]:
                    k.line(f"if (!(visible >> ({j * 4 + half * 2 + n}) & 1)) scores{place} = 0;")
                masked = f" + mask{place}" * bool(self.masks)
                k.line(f"scores{place} = scores{place} * {literal(self.op.scale, F32)}{masked};")
                if self.length % _KEYS != 0:
                    key = first_key + j * 8 + LANE % 4 * 2 + n
                    k.line(f"if ({key} >= {k.size(self.length)}) scores{place} = {_LOWEST};")
                k.line(f"highest = max_f32(highest, scores{place});")
            k.line(*(f"highest = max_f32(highest, exchange(highest, {lane}));" for lane in (1, 2)))
            k.line(
                f"const f32 shift = highest == {_LOWEST} ? 0.0f : highest;",
                f"const f32 decay = quick_exp2((top[{half}] - shift) * {_LOG2_E});",
                f"top[{half}] = highest;",
                f"total[{half}] *= decay;",
            )
            with k.loop(_KEYS // 8) as j, k.loop(2) as n:
                score = f"scores[{j}][{half * 2 + n}]"
                k.line(f"{score} = quick_exp2(({score} - shift) * {_LOG2_E});", f"total[{half}] += {score};")
            with k.loop(self.width // 8) as j, k.loop(2) as n:
                k.line(f"results[{j}][{half * 2 + n}] *= decay;")

    def _accumulate(self, slot: Index) -> None:
        """Two fragments of weights, side by side, have the layout of a left operand."""
        k = self.k
        for step in range(_KEYS // 16):
            pairs = [(f"scores[{2 * step + j}]", n) for j in range(2) for n in (0, 2)]
            registers = ", ".join(f"pair_{self.type}({part}[{n}], {part}[{n + 1}])" for part, n in pairs)
            with k.loop(-(-self.width // 16)) as j:
                k.line(f"u32 a[4] = {{{registers}}}, b[4];")
                place = self.value_tile.at(slot, LANE % 16, j * 2 + LANE // 16, 16 * step)
                k.line(f"load_transposed(b, {place});")
                k.line(*(f"mma_{self.type}(results[{j * 2 + n}], a, b + {2 * n});" for n in range(2)))

    def _store(self) -> None:
        k = self.k
        with k.loop(2) as half:
            k.line(*(f"total[{half}] += exchange(total[{half}], {lane});" for lane in (1, 2)))
            is_void = f"!(total[{half}] > 0)" if self.op.zero_nan else f"{k.size(self.length)} == 0"
            k.line(f"const f32 factor = 1 / total[{half}];")
            with k.when(f"{self._query(half)} < {k.size(self.queries)}"), k.loop(self.width // 8) as j:
                pair = [f"({is_void} ? 0.0f : results[{j}][{half * 2 + n}] * factor)" for n in range(2)]
                self.target.store([self.batch, self._query(half), j * 8 + LANE % 4 * 2], pair)
