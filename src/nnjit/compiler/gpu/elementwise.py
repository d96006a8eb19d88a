"""The loop nest: any term over any views, with its reductions. Copies and transposes are nests too."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from nnjit.compiler.gpu import scalars
from nnjit.compiler.gpu.index import Code, Index, all_of, common_width, is_positive, power_of_two
from nnjit.compiler.gpu.kernel import GROUP, THREAD, Kernel
from nnjit.compiler.gpu.teams import Team, accumulate
from nnjit.compiler.gpu.tensors import Lanes, Tensor, evaluate, lanes_for
from nnjit.compiler.graph import Dim, Expr, Shape, dims, product
from nnjit.compiler.ops.functions import REDUCTIONS, extremes
from nnjit.compiler.ops.maths import expand
from nnjit.compiler.ops.terms import Term
from nnjit.compiler.views import View, coalesce
from nnjit.devices.device import WARP, Device

_COMBINE = {"sum": "add", "mean": "add", "product": "mul", "maximum": "max", "minimum": "min"}
_THREADS_PER_UNIT = 512  # enough to hide the latency of memory
_LONGEST_UNROLLED = 4
_FEWEST_TRIPS_SPLIT = 32
"""A team that needs fewer ends sooner than two more kernels would."""
_GROUPS_PER_UNIT = 8
_TILE_ROWS = 16
_SECTOR_BYTES, _FEWEST_THINNED = 32, 1 << 21


def emit_nest(k: Kernel, term: Term, axes: Sequence[int], sources: Sequence[View], target: View) -> None:
    """The sources have one shape. So has the target, but for 1 on `axes` if the term is reduced."""
    term, views = expand(term), [target.broadcast(sources[0].shape), *sources]
    if any(t.function in REDUCTIONS for t in term.walk()):
        _Reduction(k, axes, views).emit(term)
        return
    views, _ = coalesce([view.transpose(_outermost_first(target)) for view in views], [0] * target.rank)
    shape = views[0].shape
    lanes = common_width(_lanes(views), shape[-1]) if shape else 1
    if (crossing := _crossing_axis(views)) is None:
        ranks, (item,) = [len(shape)], _spread(k, [product(shape) // lanes])
        place = [item * lanes]
    else:
        order = [*(axis for axis in range(len(shape) - 1) if axis != crossing), crossing, len(shape) - 1]
        views, ranks = [view.transpose(order) for view in views], [len(shape) - 2, 1, 1]
        place = _spread_in_tiles(k, views[0].shape, lanes)
    result, *tensors = (Tensor(k, view, ranks) for view in views)
    leaves = {leaf: tensors[leaf.value].load(place, lanes) for leaf in scalars.leaves_of(term)}
    result.store(place, evaluate(k, term, leaves, lanes))


def choose_parts(
    device: Device, axes: Sequence[int], sources: Sequence[View], target: View
) -> tuple[int, Dim]:
    """Return into how many parts to cut a reduction of too few rows, and a size that is 1 where that pays."""
    plan = _Reduction(k := Kernel(device), axes, [target.broadcast(sources[0].shape), *sources])
    is_image = isinstance(plan.count, Expr) and any(len(factors) > 1 for factors in plan.count.terms)
    if isinstance(plan.count, Expr) and isinstance(plan.rows, Expr) and not is_image:
        return 1, 0  # As in a softmax, whose rows grow with their length.
    parts = max(4, device.units * _GROUPS_PER_UNIT // max(dims.example(k.groups), 1))
    is_long = is_positive(plan.trips + 1 - _FEWEST_TRIPS_SPLIT)
    parts = min(parts, plan.trips // _LONGEST_UNROLLED) if isinstance(plan.trips, int) else parts
    return parts, is_long * is_positive(device.units - k.groups)


def thin_axis(axes: Sequence[int], sources: Sequence[View]) -> int | None:
    """Return a large tensor's innermost axis if it is reduced, as a group norm's is, but fills no sector.

    The parts then leave that axis to the kernel that adds them up, so that their own loads are dense.
    """
    guide = _guide(sources)
    order = [axis for axis in _outermost_first(guide) if guide.shape[axis] != 1]
    if len(order) < 3 or order[-1] not in axes or order[-2] in axes or not {*order[:-2]} & {*axes}:
        return None
    size = guide.shape[order[-1]]
    is_thin = isinstance(size, int) and size * guide.dtype.itemsize < _SECTOR_BYTES
    return order[-1] if is_thin and dims.example(guide.type.size) >= _FEWEST_THINNED else None


def emit_parts(
    k: Kernel, reduction: Term, axes: Sequence[int], sources: Sequence[View], target: View
) -> None:
    """The target has a further first axis. Each of its items gets the result of another part of a row."""
    views = [view.broadcast((target.shape[0], *sources[0].shape)) for view in (target, *sources)]
    _Reduction(k, [axis + 1 for axis in axes], views, int(target.shape[0])).emit(expand(reduction))


def emit_padded_copy(k: Kernel, source: View, target: View) -> None:
    """The target has a longer last axis, which ends in zeros."""
    lanes, ranks = common_width(lanes_for(target.dtype), target.shape[-1]), [target.rank - 1, 1]
    row, piece = _spread(k, [product(target.shape[:-1]), target.shape[-1] // lanes])
    tensor, columns = Tensor(k, source, ranks), [piece * lanes + lane for lane in range(lanes)]
    values = [
        tensor.load([row, column], 1, f"{column} < {k.size(source.shape[-1])}")[0] for column in columns
    ]
    Tensor(k, target, ranks).store([row, piece * lanes], values)


def _spread(k: Kernel, sizes: Sequence[Dim]) -> list[Index]:
    """Many threads come in large groups, since a device starts only about one group a nanosecond."""
    if k.device.has_warps and dims.example(product(sizes)) > k.device.units * 8 * _THREADS_PER_UNIT:
        k.threads = 512
    return k.spread(sizes)


def _crossing_axis(views: Sequence[View]) -> int | None:
    """Return an axis that is dense in a large source, which the target's last axis crosses."""
    for view in views[1:]:
        if view.rank > 1 and view.is_memory and all(map(view.varies_along, range(view.rank))):
            dense = [axis for axis in range(view.rank - 1) if view.strides[axis] == 1]
            if dense and dims.example(view.shape[dense[0]]) >= _TILE_ROWS:
                return dense[0]
    return None


def _spread_in_tiles(k: Kernel, shape: Shape, lanes: int) -> list[Index]:
    """Give a warp a tile of the last two axes, so that both its loads and its stores fill whole sectors."""
    *outer, rows, columns = shape
    pieces, across = columns // lanes, WARP // _TILE_ROWS
    counts = dims.ceil_div(rows, _TILE_ROWS), dims.ceil_div(pieces, across)
    item, down, right, row, piece = _spread(k, [product(outer), *counts, _TILE_ROWS, across])
    row, piece = k.index(down * _TILE_ROWS + row), k.index(right * across + piece)
    k.line(f"if ({row} >= {k.size(rows)} || {piece} >= {k.size(pieces)}) return;")
    return [item, row, piece * lanes]


class _Reduction:
    """A team of threads serves each row, in one pass for each reduction and one for the result.

    Where memory runs *across* a reduced axis, so do the lanes, and a team's members are neighbours.
    Otherwise each lane has a row of its own, and neighbours belong to different teams.
    With several `parts`, the first axis counts those, and they take the trips along a row by turns.
    """

    def __init__(self, k: Kernel, axes: Sequence[int], views: Sequence[View], parts: int = 1) -> None:
        order = _outermost_first(_guide(views[1:]))
        self.k, self.parts, self.across = k, parts, bool(order) and order[-1] in axes
        order.sort(key=lambda axis: axis in axes)
        views, kinds = coalesce([view.transpose(order) for view in views], [axis in axes for axis in order])
        kept, shape = kinds.count(False), views[0].shape
        fastest = shape[kept:] if self.across else shape[:kept]
        apart = [] if self.across else [product(fastest) // parts]  # No access spans two parts.
        self.lanes = common_width(_lanes(views), fastest[-1], *apart) if fastest else 1
        self.count = product(shape[kept:])
        self.rows = product(shape[:kept]) // (1 if self.across else self.lanes)
        self.pieces = self.count // (self.lanes if self.across else 1)
        self.target, *self.sources = (Tensor(k, x, [kept, len(shape) - kept], self.across) for x in views)
        self.known: dict[Term, Lanes] = {}
        self.held: dict[tuple[Index, Term], Lanes] = {}

        size = self._team_size()
        self.trips = trips = dims.ceil_div(self.pieces, size * parts)
        self.unrolled = range(trips) if isinstance(trips, int) and trips <= _LONGEST_UNROLLED else None
        k.threads = max(k.threads, size) if self.across else min(k.device.threads, 256)
        teams = k.threads // size
        k.groups, self.team = dims.ceil_div(self.rows, teams), Team(k, size, 1 if self.across else teams)
        row = k.index(GROUP * teams + (THREAD // size if self.across else THREAD % teams))
        # A team beyond the end repeats the last row, since every thread must reach the barriers.
        self.is_wanted = f"{row} < {k.size(self.rows)}"
        row = k.index(Code(f"min({row}, {k.size(self.rows - 1)})"), "row")
        self.row = row if self.across else row * self.lanes
        part = row // k.size(self.rows // parts) if parts > 1 else 0
        self.first = k.index(part * size + self.team.member, "first")

    def emit(self, term: Term) -> None:
        k, leaves = self.k, scalars.leaves_of(term)
        constant = [x for x in leaves if _is_constant(self.sources[x.value].view)]
        self._hold(constant)
        k.line("await_inputs();")
        self._hold([x for x in leaves if x not in constant])
        for inner in term.walk():
            if inner.function in REDUCTIONS:
                self.known[inner] = self._reduce(inner)
        if term.is_reduced:
            with k.when(all_of(self.is_wanted, f"{self.team.member} == 0")):
                results = self._evaluate(term, 0, 1 if self.across else self.lanes)
                self.target.store([self.row, 0], results)
        else:
            with k.when(self.is_wanted):
                for trip in self._pass():
                    self.target.store([self.row, self._index(trip)], self._evaluate(term, trip, self.lanes))

    def _team_size(self) -> int:
        device, rows, pieces = self.k.device, max(dims.example(self.rows), 1), dims.example(self.pieces)
        if isinstance(self.pieces, Expr):  # Rows that are only a batch tend to be few and long.
            pieces = max(pieces, WARP if isinstance(self.rows, Expr) and not self.rows.is_symbol else 1024)
        wanted = power_of_two(device.units * _THREADS_PER_UNIT // rows)
        if self.parts > 1:
            wanted, pieces, rows = device.threads, 4 * device.threads, rows // self.parts
        if self.across:
            # A team within a warp needs no barrier, which pays for a few more trips.
            useful = WARP if WARP < pieces <= WARP * _LONGEST_UNROLLED else power_of_two(pieces)
            least = WARP if pieces > WARP // 2 * _LONGEST_UNROLLED else WARP // 2  # A row then loads once.
            return min(max(wanted, least), useful, device.threads, 256)
        neighbours = min(power_of_two(rows), 8)
        return max(1, min(wanted, power_of_two(pieces // 4), min(device.threads, 256) // neighbours))

    def _hold(self, inputs: Sequence[Term]) -> None:
        """Load a short share of the row once, for all the passes."""
        for trip, leaf in itertools.product(self.unrolled or (), inputs):
            self.held[trip, leaf] = self.sources[leaf.value].load(
                [self.row, self._index(trip)], self.lanes, self._is_inside(trip)
            )

    def _pass(self) -> Iterator[Index]:
        """Visit this member's share of the row."""
        for number in self.unrolled or ():
            with self.k.when(self._is_inside(number)):
                yield number
        if self.unrolled is None:
            with (
                self.k.loop(self.k.size(self.trips), unroll=False) as trip,
                self.k.when(self._is_inside(trip)),
            ):
                yield trip

    def _piece(self, trip: Index) -> Index:
        return trip * (self.team.size * self.parts) + self.first

    def _index(self, trip: Index) -> Index:
        return self._piece(trip) * (self.lanes if self.across else 1)

    def _is_inside(self, trip: Index) -> str:
        is_ragged = self.pieces % (self.team.size * self.parts) != 0
        return f"{self._piece(trip)} < {self.k.size(self.pieces)}" * is_ragged

    def _evaluate(self, term: Term, trip: Index, lanes: int) -> Lanes:
        leaves = {
            leaf: self.known.get(leaf)
            or self.held.get((trip, leaf))
            or self.sources[leaf.value].load([self.row, self._index(trip)], lanes)
            for leaf in scalars.leaves_of(term, list(self.known))
        }
        return evaluate(self.k, term, leaves, lanes)

    def _reduce(self, reduction: Term) -> Lanes:
        k, dtype, function = self.k, scalars.summed_as(reduction.dtype), _COMBINE[reduction.function]
        lowest, highest = extremes(reduction.dtype)
        identity = scalars.literal({"add": 0, "mul": 1, "max": lowest, "min": highest}[function], dtype)
        totals = [k.variable(scalars.computed_type(dtype), identity, "total") for _ in range(self.lanes)]
        for trip in self._pass():
            for total, value in zip(totals, self._evaluate(reduction.args[0], trip, self.lanes), strict=True):
                accumulate(k, function, dtype, total, value)
        while self.across and len(totals) > 1:
            accumulate(k, function, dtype, totals[0], totals.pop())
        self.team.combine(function, dtype, totals)
        if reduction.function == "mean":
            count = f"({scalars.computed_type(dtype)}){k.size(self.count)}"
            k.line(*(f"{total} = {scalars.apply('div', dtype, total, count)};" for total in totals))
        return totals * self.lanes if self.across else totals


def _guide(sources: Sequence[View]) -> View:
    """Return the source whose layout decides the order of the axes."""
    return max(sources, key=lambda view: sum(map(view.varies_along, range(view.rank))))


def _outermost_first(view: View) -> list[int]:
    def stride(axis: int) -> float:
        return abs(dims.example(view.strides[axis])) or math.inf

    return sorted(range(view.rank), key=stride, reverse=True)


def _is_constant(view: View) -> bool:
    return view.storage.space == "blob" and view.is_memory


def _lanes(views: Sequence[View]) -> int:
    """Enough to fill an access to the narrowest view that has all the elements."""
    whole = [view for view in views if all(map(view.varies_along, range(view.rank)))]
    return max(lanes_for(view.dtype) for view in whole or views)
