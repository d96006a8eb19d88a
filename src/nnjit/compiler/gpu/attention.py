"""Attention on the tensor cores of single warps. It serves every device, and starts soonest."""

from __future__ import annotations

from nnjit.compiler.gpu.cores import LANE, load_left, load_right
from nnjit.compiler.gpu.index import Index, power_of_two
from nnjit.compiler.gpu.kernel import GROUP, THREAD, Kernel
from nnjit.compiler.gpu.softmax import Heads, RunningSoftmax
from nnjit.compiler.gpu.tiles import Loader, Matrix, Tile
from nnjit.compiler.graph import Dim, dims, product
from nnjit.compiler.views import View
from nnjit.devices.device import WARP

_QUERIES = 64


def fits(*widths: Dim) -> bool:
    """Whether heads of these widths have a kernel."""
    return all(isinstance(width, int) and 0 < width <= 256 for width in widths)


def emit_attention(k: Kernel, heads: Heads) -> None:
    _Attention(k, heads).emit()


class _Attention:
    """A group owns 64 queries, and each of its warps 16. The next block of keys loads during this one."""

    def __init__(self, k: Kernel, heads: Heads) -> None:
        self.k, self.heads, self.type = k, heads, heads.q.dtype.name
        k.threads = _QUERIES // 16 * WARP
        counts = [product(heads.q.shape[:-2]), dims.ceil_div(heads.queries, _QUERIES)]
        k.groups = product(counts)
        self.batch, part = k.digits(GROUP, counts)
        self.first_query, self.own = k.index(part * _QUERIES), k.index(THREAD // WARP * 16)
        depth, width = (max(16, power_of_two(n)) for n in (heads.depth, heads.width))
        self.keys = 64 if max(depth, width) <= 128 else 32
        self.q_tile = Tile(k, heads.q.dtype, _QUERIES, depth)
        self.key_tile, self.value_tile = (Tile(k, heads.q.dtype, self.keys, n, 2) for n in (depth, width))

    def emit(self) -> None:
        k, heads = self.k, self.heads
        k.line("await_inputs();")
        self._load(heads.q, self.q_tile, 0, self.first_query)
        heads.visibility.declare_reach(k)
        rows = [(self.batch, self.first_query + LANE + below) for below in range(0, _QUERIES, WARP)]
        first, end = heads.visibility.blocks(k, rows, heads.length, self.keys)
        self._load_keys(first, end)
        softmax = RunningSoftmax(k, heads, self.keys, self.batch, self.first_query + self.own)
        softmax.compare_bounds()
        with k.loop(end, first, unroll=False) as block:
            k.line("sync_group();")
            self._load_keys(block + 1, end)
            if heads.visibility.always_masks:
                softmax.fetch_mask(block * self.keys)
            k.line("await_copies<1>();", "sync_group();")
            self._score(block % 2)
            softmax.weigh(block * self.keys)
            softmax.rescale()
            softmax.pack()
            self._accumulate(block % 2)
        k.line("await_copies<0>();")
        softmax.store()

    def _load(self, view: View, tile: Tile, slot: Index, first_row: Index) -> None:
        loader = Loader(self.k, Matrix(view, view.rank - 2), tile, self.batch, first_row)
        loader.load(slot, 0, view.shape[-1] != tile.depth)

    def _load_keys(self, block: Index, end: Index) -> None:
        with self.k.when(f"{block} < {end}"):
            self._load(self.heads.keys, self.key_tile, block % 2, block * self.keys)
            self._load(self.heads.values, self.value_tile, block % 2, block * self.keys)
        self.k.line("commit_copies();")

    def _score(self, slot: Index) -> None:
        k = self.k
        with k.loop(self.keys // 2) as i:
            k.line(f"scores[{i}] = 0;")
        with k.loop(-(-self.heads.depth // 16)) as step:
            k.line("u32 a[4], b[4];")
            load_left(k, "a", self.q_tile, 0, self.own, step * 2)
            for j in range(0, self.keys // 8, 2):
                load_right(k, "b", self.key_tile, slot, 0, step * 2, 8 * j)
                k.line(*(f"mma_{self.type}(scores + {4 * (j + n)}, a, b + {2 * n});" for n in range(2)))

    def _accumulate(self, slot: Index) -> None:
        k = self.k
        for step in range(self.keys // 16):
            with k.loop(-(-self.heads.width // 16)) as j:
                place = self.value_tile.at(slot, LANE % 16, j * 2 + LANE // 16, 16 * step)
                k.line("u32 b[4];", f"load_transposed(b, {place});")
                for n in range(2):
                    k.line(f"mma_{self.type}(results + {j * 8 + 4 * n}, weights + {4 * step}, b + {2 * n});")
