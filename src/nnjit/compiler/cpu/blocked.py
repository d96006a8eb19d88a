"""MatMul in blocks that fit the cache, for operands of any size and layout.

A task takes some rows and columns of one result, and walks the depth in blocks. It packs each block of the
right operand into panels, and multiplies strips of rows by them. Sums wait in scratch for the epilogue.
Every size and choice follows from the shapes at run time, and the order of a sum never from the thread count.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from nnjit.compiler.cpu import subnormals
from nnjit.compiler.cpu.arithmetic import Arithmetic
from nnjit.compiler.cpu.dot_products import emit_dot_products
from nnjit.compiler.cpu.elementwise import LoopNest
from nnjit.compiler.cpu.kernel import LINE, LONGEST_TASK, KernelBuilder, Tensor
from nnjit.compiler.cpu.matmul import Columns, MatMulKernel, Rows, Tile
from nnjit.compiler.epilogue import Epilogue
from nnjit.compiler.graph import Dim, DType, TensorType, dims, product
from nnjit.compiler.llvm.index import Condition, Size, divide, equals, larger, less, smaller
from nnjit.compiler.llvm.memory import Pointer
from nnjit.compiler.llvm.vector import Vector
from nnjit.compiler.ops.terms import input_term, literal
from nnjit.compiler.views import View

_CACHE_SHARE = 0.4  # of L2, for a block of the right operand
_USUAL_DEPTH, _WIDEST_BLOCK, _TALLEST_BLOCK = 512, 1024, 768
_STREAMS = 16  # rows of a wide operand that the processor prefetches at once
_SHORTEST_TASK = 20_000  # cycles
_TALLEST_TILE = 8  # Each row's address takes a register.
_ROWS, _COLUMNS, _NEITHER = range(3)

_Panels = Callable[[Size], tuple[Pointer, Size]]
"""Takes a column of a block, and returns its address and the bytes from one word of it to the next."""


@dataclass(frozen=True)
class BlockedMatMul:
    """The views have the same leading axes. The result is [..., rows, columns]."""

    arithmetic: Arithmetic
    panel: int
    left: View
    right: View
    """[..., depth, columns], or [..., panels, depth, panel] if it is packed already."""
    epilogue: Epilogue
    parts: Dim
    """The number of tasks that the threads would like."""
    is_small: bool = False
    """Whether the whole right operand stays in the cache, so that only rows need cutting."""

    @property
    def is_packed(self) -> bool:
        return self.right.rank > self.left.rank


def emit_blocked(k: KernelBuilder, matmul: BlockedMatMul) -> Dim:
    """Emit one task, and return the number of tasks."""
    *batch, rows, columns = matmul.epilogue.target.shape
    blocks = _Blocks.of(k, matmul)
    counts = [*batch, dims.ceil_div(rows, blocks.rows), dims.ceil_div(columns, blocks.columns)]
    tallest, widest = (k.dim(k.size(size)) for size in (blocks.rows, blocks.columns))
    *image, down, across = map(k.dim, k.task_indices(counts))
    views = [matmul.left, matmul.right, *matmul.epilogue.views]
    for index in image:
        views = [view.item(index) for view in views]
    left, right, *results = views
    row, column = down * tallest, across * widest
    height, width = _part(k, row, tallest, rows), _part(k, column, widest, columns)
    if matmul.is_packed:
        right = right.narrow(0, column // matmul.panel, dims.ceil_div(width, matmul.panel))
    else:
        right = right.narrow(1, column, width)
    results = [view.narrow(0, row, height).narrow(1, column, width) for view in results]
    left, epilogue = left.narrow(0, row, height), matmul.epilogue.with_views(results)
    sums = _scratch(k, matmul.arithmetic.sums, blocks.rows, blocks.columns)
    thin = _thin_axis(k, matmul)
    for axis in range(3):
        if (is_chosen := equals(thin, axis)) is not False:
            with k.when(is_chosen):
                if axis == _NEITHER:
                    _Tiles(k, matmul, blocks, sums).emit(left, right, epilogue)
                else:
                    _emit_dots(k, matmul, axis, left, right, sums.narrow(0, 0, height).narrow(1, 0, width))
                    _finish(k, epilogue, sums)
    return product(counts)


def _thin_axis(k: KernelBuilder, matmul: BlockedMatMul) -> Size:
    """Return the axis of the result that is so short that vectors had better run along the depth."""
    left, right, lanes = matmul.left, matmul.right, matmul.arithmetic.lanes
    if matmul.is_packed or not left.dtype == right.dtype == matmul.arithmetic.sums:
        return _NEITHER
    thin: Size = _NEITHER
    if right.strides[-2] == 1 and not right.has_dense_rows:
        thin = k.select(less(k.size(left.shape[-2]), lanes // 2 + 1), _ROWS, thin)
    if left.has_dense_rows:
        thin = k.select(less(k.size(right.shape[-1]), lanes // 2 + 1), _COLUMNS, thin)
    return thin if thin == _NEITHER else k.select(less(k.size(left.shape[-1]), 2 * lanes), _NEITHER, thin)


def _part(k: KernelBuilder, start: Dim, length: Dim, total: Dim) -> Dim:
    """Return the size of the part from `start`, where all but the last have that `length`."""
    if isinstance(length, int) and isinstance(total, int) and (total <= length or total % length == 0):
        return min(length, total)
    return k.dim(smaller(k.size(length), k.size(total - start)))


@dataclass(frozen=True)
class _Blocks:
    """The most rows and columns of a task, and the most depth at a time."""

    rows: Dim
    columns: Dim
    depth: Dim

    @staticmethod
    def of(k: KernelBuilder, matmul: BlockedMatMul) -> _Blocks:
        arithmetic, panel, batch = matmul.arithmetic, matmul.panel, product(matmul.left.shape[:-2])
        sizes = *matmul.left.shape[-2:], matmul.epilogue.target.shape[-1]
        rows, depth, columns = (dims.maximum(size, 1) for size in sizes)
        if matmul.is_small:
            return _Blocks(4 * arithmetic.tile_rows(panel), dims.round_up(columns, panel), depth)
        room = int(_CACHE_SHARE * k.machine.caches.l2) // arithmetic.right.itemsize // panel
        # Few rows wait for the right operand, so its blocks are then long in the way that it is contiguous.
        usual = _USUAL_DEPTH * arithmetic.group
        if matmul.right.has_dense_rows and not matmul.is_packed:
            wanted = _clamped(16 * rows, usual // 4, usual)
        else:
            wanted = _clamped(64 * usual // rows, usual, 4 * usual)
        all_panels = dims.ceil_div(columns, panel)
        panels = _clamped(room // dims.least(depth, wanted), 1, _WIDEST_BLOCK // panel)
        panels = dims.least(panels, all_panels)
        block_depth = _evened(depth, dims.ceil_div(depth * panels, room), 4 * arithmetic.group)

        per_cycle, tile = 2 * arithmetic.lanes * arithmetic.group, arithmetic.tile_rows(panel)
        cycles = batch * (rows + 8) * (depth + 8) * (columns + 8) // per_cycle
        tasks = dims.ceil_div(dims.least(matmul.parts, cycles // _SHORTEST_TASK + 1), dims.maximum(batch, 1))
        across = dims.maximum(dims.ceil_div(all_panels, panels), dims.least(tasks, all_panels))
        tallest = _clamped(LONGEST_TASK * per_cycle // panel // (panels * depth), 8 * tile, _TALLEST_BLOCK)
        down = dims.maximum(dims.ceil_div(rows, tallest), dims.ceil_div(tasks, across))
        return _Blocks(_evened(rows, down, tile), _evened(columns, across, panel), block_depth)


def _clamped(size: Dim, low: int, high: int) -> Dim:
    return dims.maximum(dims.least(size, high), low)


def _evened(total: Dim, parts: Dim, granule: int) -> Dim:
    return dims.ceil_div(total, parts * granule) * granule


class _Tiles:
    """Multiplies with the register-tiled kernel, whose vectors run along the columns."""

    def __init__(self, k: KernelBuilder, matmul: BlockedMatMul, blocks: _Blocks, sums: View) -> None:
        self.k, self.matmul, self.blocks, self.sums = k, matmul, blocks, sums
        self.arithmetic, self.panel = arithmetic, panel = matmul.arithmetic, matmul.panel
        self.tile = min(arithmetic.tile_rows(panel), _TALLEST_TILE)
        self.strip = self.tile if matmul.left.has_dense_rows else 4 * self.tile
        self.step = k.size(blocks.depth)
        self.in_place: Condition = False
        """Whether the right operand is used too little to be worth packing, or is as good as packed."""
        right = matmul.right
        if not matmul.is_packed and right.has_dense_rows and right.dtype == arithmetic.sums:
            pitch = abs(k.size(right.strides[-2]))
            is_narrow = less(pitch, 2 * panel + 1)
            has_few_rows = less(k.size(matmul.left.shape[-2]), self.tile + 1)
            self.in_place = less(0, k.select(is_narrow, 1, 0) + k.select(has_few_rows, 1, 0))
            streamed = k.select(has_few_rows, smaller(_STREAMS, self.step), self.step)
            self.step = k.select(is_narrow, self.step, streamed)

    def emit(self, left: View, right: View, epilogue: Epilogue) -> None:
        k, (rows, depth) = self.k, left.shape
        with k.loop(0, larger(k.size(depth), 1), self.step) as start:
            block = k.dim(start), _part(k, k.dim(start), k.dim(self.step), depth)
            panels = self._panels(right.narrow(-2, *block))
            with k.loop(0, k.size(rows), self.strip) as row:
                strip = k.dim(row), _part(k, k.dim(row), self.strip, rows)
                # Where one block is all, the strips share the first rows of the sums, which stay in cache.
                first = k.dim(k.select(less(self.step, k.size(depth)), row, 0))
                sums = self.sums.narrow(0, first, strip[1])
                lefts = self._rows(left.narrow(0, *strip).narrow(1, *block))
                finishing = epilogue.with_views([view.narrow(0, *strip) for view in epilogue.views])
                is_last = less(k.size(depth) - 1, start + self.step)
                self._multiply(lefts, panels, Tensor(k, sums), finishing.target, less(0, start), is_last)
                with k.when(is_last):
                    _finish(k, finishing, sums)

    def _multiply(
        self, rows: Rows, panels: _Panels, sums: Tensor, target: View, adds: Condition, is_last: Condition
    ) -> None:
        """Put the products in `sums`, or add them. Lanes past the last column mean nothing."""
        k, lanes, vectors = self.k, self.arithmetic.lanes, self.panel // self.arithmetic.lanes
        whole, columns = self.matmul.epilogue.target.shape[-1], k.size(target.shape[1])
        result, per_line = Tensor(k, target), LINE // target.dtype.itemsize
        leftover = -(-whole // lanes) % vectors if isinstance(whole, int) else None
        widths = [vectors, *(n for n in (2, 1) if n < vectors)]
        for vector, count in k.pieces(divide(columns + lanes - 1, lanes)[0], widths, leftover):

            def prefetch(tile: Tile, column: Size = vector * lanes) -> None:
                with k.when(is_last if target.has_dense_rows else False):
                    for i, j in itertools.product(range(tile.height), range(0, tile.width, per_line)):
                        result.at(tile.row + i, column + j).prefetch(2)

            def keep(tile: Tile, results: list[Vector], column: Size = vector * lanes) -> None:
                places = [[tile.row + i, column] for i in range(tile.height)]
                with k.when(adds, results):
                    results[:] = [x + sums.load(at, x.lanes) for x, at in zip(results, places, strict=True)]
                for total, place in zip(results, places, strict=True):
                    sums.store(place, total)

            start, stride = panels(vector * lanes)
            right = Columns(count * lanes, start, count * lanes, stride)
            MatMulKernel(self.arithmetic, rows, right, keep, prefetch, tallest=self.tile).emit(k)

    def _rows(self, strip: View) -> Rows:
        """Return a strip of rows, copied if its words are scattered, ragged or of another type."""
        k, arithmetic, (height, depth) = self.k, self.arithmetic, strip.shape
        step = group = arithmetic.group
        is_ragged = self.matmul.left.shape[-1] % group != 0
        if is_ragged or strip.dtype != arithmetic.left or not strip.has_dense_rows:
            if group == 1 and strip.strides[0] == 1:
                copy = _scratch(k, arithmetic.left, self.blocks.depth, self.strip).transpose((1, 0))
                step = self.strip
            else:
                copy = _scratch(k, arithmetic.left, self.strip, self.blocks.depth)
            _convert(k, strip, copy := copy.narrow(0, 0, height).narrow(1, 0, depth))
            strip = copy
        tensor, words = Tensor(k, strip), divide(k.size(depth) + group - 1, group)[0]
        return Rows(k.size(height), lambda _, row: tensor.at(row), [(words, step * arithmetic.left.itemsize)])

    def _panels(self, block: View) -> _Panels:
        """Pack a block of the right operand, as far as that is needed."""
        k, panel, group, size = self.k, self.panel, self.arithmetic.group, self.arithmetic.word.itemsize
        packed, unpacked = block, None
        if not self.matmul.is_packed:
            shape = self.blocks.columns // panel, self.blocks.depth // group, panel, group
            packed = _scratch(k, self.arithmetic.right, *shape)
            unpacked = divide(k.size(block.shape[1]), panel)[0]  # Even in place, a partial panel is copied.
            with k.when(equals(k.select(self.in_place, 1, 0), 0)):
                self._pack(block, packed, 0, k.dim(unpacked), panel)
            if (rest := self.matmul.right.shape[-1] % panel) != 0:
                with k.when(less(unpacked * panel, k.size(block.shape[1]))):
                    self._pack(block, packed, k.dim(unpacked), 1, rest)
        copies, given = Tensor(k, packed), Tensor(k, block)

        def locate(column: Size) -> tuple[Pointer, Size]:
            number, within = divide(column, panel)
            copy = copies.at(number) + within * size
            if self.in_place is False or unpacked is None:
                return copy, panel * size
            is_given = less(number, k.select(self.in_place, unpacked, 0))
            address = k.select(is_given, given.at(0, column).address, copy.address)
            return Pointer.to(k.variable(address)), k.select(is_given, given.strides[0], panel * size)

        return locate

    def _pack(self, block: View, packed: View, first: Dim, count: Dim, width: Dim) -> None:
        """Fill `width` columns of `count` panels of `packed`, which is [panels, words, panel, group]."""
        k, group, (down, across) = self.k, self.arithmetic.group, block.strides
        words, ragged = map(k.dim, divide(k.size(block.shape[0]), group))
        strides = group * down, self.panel * across, across, down
        start = block.offset + first * self.panel * across
        source = View(block.storage, block.dtype, (words + 1, count, width, group), strides, start)
        target = packed.transpose((1, 0, 2, 3)).slice((0, first, 0, 0), [1] * 4, source.shape)
        whole = [view.narrow(0, 0, words) for view in (source, target)]
        if across == 1:  # Row by row, as the processor prefetches.
            term = input_term(0, block.dtype).cast(packed.dtype)
            LoopNest(term, (whole[0],), whole[1], (), 2).emit(k)
        else:
            _convert(k, *whole)
        if self.matmul.left.shape[-1] % group != 0:
            source, target = source.item(words), target.item(words)
            with k.when(less(0, k.size(ragged))):
                LoopNest.plan(literal(0, packed.dtype), (), [], target, k.target.lanes).emit(k)
                with k.loop(0, k.size(ragged)) as member:
                    _convert(k, *(view.narrow(2, k.dim(member), 1) for view in (source, target)))


def _emit_dots(
    k: KernelBuilder, matmul: BlockedMatMul, thin: int, left: View, right: View, sums: View
) -> None:
    """Compute `sums` as dot products. The operand of the `thin` axis is copied if its depth is scattered."""
    lanes, depth = matmul.arithmetic.lanes, left.shape[1]
    many, few = left, right.transpose((1, 0))
    if thin == _ROWS:
        many, few, sums = few, many, sums.transpose((1, 0))
    if not few.has_dense_rows:
        most = dims.least(matmul.epilogue.target.shape[thin - 2], lanes // 2)
        copy = _scratch(k, few.dtype, most, depth).narrow(0, 0, few.shape[0])
        LoopNest(input_term(0, few.dtype), (few,), copy, (), 1).emit(k)
        few = copy
    emit_dot_products(k, many, few, sums)


def _finish(k: KernelBuilder, epilogue: Epilogue, sums: View) -> None:
    """Run the epilogue on the first rows and columns of `sums`."""
    sources = [sums.slice((0, 0), (1, 1), epilogue.target.shape), *epilogue.operands]
    with k.keeping_subnormals(subnormals.matter_in_epilogue(epilogue.term)):
        LoopNest.plan(epilogue.term, (), sources, epilogue.target, k.target.lanes).emit(k)


def _convert(k: KernelBuilder, source: View, target: View) -> None:
    LoopNest.plan(input_term(0, source.dtype).cast(target.dtype), (), [source], target, k.target.lanes).emit(
        k
    )


def _scratch(k: KernelBuilder, dtype: DType, *shape: Dim) -> View:
    """Return a dense view of new scratch. Its sizes are named, as their expressions are long."""
    type = TensorType(dtype, shape)
    return View.dense(k.scratch(type.nbytes), type.with_shape([k.dim(k.size(size)) for size in shape]))
