"""Growing a random graph, with the peer as the only shape rule."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from nnjit.host import Caches, runnable_targets
from tests.random_graphs.format import Format
from tests.random_graphs.graph import Graph, Node, Tensor

MOST_ELEMENTS = 150_000
_HIGHEST_RANK = 6
_LARGEST_ITEM = 1e3
_WIDTHS = (1, 2, 3, 4, 5, 7, 8, 12, 15, 16, 17, 24, 32, 33, 40, 48, 63, 64, 65, 96)
"""Around the multiples of each target's vector."""
_SIDES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 12, 14, 16, 19, 28, 35)


class Case(NamedTuple):
    """A model, and how nnjit is to run it."""

    format: Format
    graph: Graph
    runs: tuple
    """Indices into each tensor's arrays, in the order of running."""
    threads: int = 1
    target: str = ""
    """The empty name is the host's."""
    caches: Caches = Caches()
    """Small ones send small tensors down the paths of large ones."""


class Misfit(Exception):
    """The piece does not fit here, and is taken back."""


def require(condition):
    if not condition:
        raise Misfit


def grow(format, seed):
    """Return the case that this seed stands for."""
    g = Grower(format, seed)
    g.pool.append(format.first_tensor(g, g.first_shapes()))
    size = g.integer(4, 28)
    for _ in range(200):
        if len(g.nodes) < size:
            g.attempt(g.choice(g.theme.pieces), g.pool[-1] if g.chance(0.65) else g.choice(g.pool))
    read = {x for node in g.nodes for x in node.reads}
    made = [y for node in g.nodes for y in node.outputs]
    # An inner tensor that is an output too must survive every fusion.
    outputs = tuple(y for y in made if (y in g.pool and y not in read) or g.chance(0.06))
    target = g.choice(["", *(target.name for target in runnable_targets())])
    graph = Graph(tuple(g.nodes), outputs).pruned()
    runs, threads, l1 = (
        tuple(g.shuffled(range(g.run_count))),
        g.pick(1, 2, 2, 3),
        g.pick(64, 1 << 10, 32 << 10),
    )
    return Case(format, graph, runs, threads, target, Caches(l1, l1 * g.pick(4, 16)))


class Grower:
    """A graph under construction, and the dice. Pieces call it `g`."""

    def __init__(self, format, seed):
        self.format, self.rng = format, np.random.default_rng(seed)
        self.theme = self.choice(format.themes)
        self.run_count = self.pick(2, 3, 4)
        self.nodes = []
        self.pool = []
        """The results of whole pieces, from which later ones start."""
        self.depth = 0
        """The number of subgraphs around the next node."""
        self._numbers = itertools.count()

    def chance(self, probability=0.5):
        return self.rng.random() < probability

    def integer(self, low, high):
        """Return one of `low` to `high`, both included."""
        require(low <= high)
        return int(self.rng.integers(low, high + 1))

    def choice(self, options):
        options = list(options)
        return options[self.integer(0, len(options) - 1)]

    def pick(self, *options):
        return self.choice(options)

    def shuffled(self, items):
        items = list(items)
        return [items[index] for index in self.rng.permutation(len(items))]

    def width(self):
        return self.choice(_WIDTHS)

    def axis(self, x, *, static=False):
        """Return an axis of `x`, counted from the front. A static one is not empty either."""
        return self.choice(axis for axis, size in enumerate(x.shape) if size or not static)

    def first_shapes(self):
        """Return a shape for each run. Some axes are dynamic, and the last run may be empty."""
        rank = self.choice(self.theme.ranks)
        channels = self.theme.channel_axis % rank
        is_dynamic = self.chance(0.65)
        columns = []
        for axis in range(rank):
            sizes = _WIDTHS if axis == channels else _SIDES if axis else (1, 1, 2, 3, 5)
            varies = is_dynamic and self.chance(0.1 if axis == channels else 0.7)
            columns.append([self.choice(sizes) for _ in range(self.run_count if varies else 1)])
        shapes = np.array([np.resize(column, self.run_count) for column in columns]).T
        while shapes.prod(1).max() > MOST_ELEMENTS // 4:
            axis = self.integer(0, rank - 1)
            shapes[:, axis] = (shapes[:, axis] + 1) // 2
        if is_dynamic and channels and self.chance(0.15):
            shapes[-1, 0] = 0
        return list(map(tuple, shapes.tolist()))

    def broadcast_shapes(self, shapes, keep=0.6):
        """Return shapes that broadcast to `shapes`. Each axis keeps its sizes with the chance `keep`."""
        is_kept = np.array([self.chance(keep) for _ in shapes[0]], bool)
        first = self.integer(0, len(is_kept)) if self.chance(0.35) else 0
        return [tuple(int(size) for size in np.where(is_kept, shape, 1)[first:]) for shape in shapes]

    def tensor(self, arrays=(), declared=None):
        """Return a tensor that no node makes yet: an input, or a parameter of a subgraph."""
        return Tensor(f"t{next(self._numbers)}", tuple(map(np.asarray, arrays)), declared=declared)

    def input(self, shapes, draw=None, declared=None):
        """Return a new input. `draw(shape)` makes its content for a run; the default is normal noise."""
        require(max(map(math.prod, shapes)) <= MOST_ELEMENTS)
        return self.tensor(map(draw or self.normal, shapes), declared)

    def constant(self, content, dtype=None, declared=None):
        """Return a constant. Without a `dtype`, Python's floats are float32 and its integers are indices."""
        array = np.asarray(content, dtype)
        if dtype is None and not isinstance(content, np.ndarray | np.generic):
            array = array.astype({"f": np.float32, "b": bool}.get(array.dtype.kind, self.format.index_type))
        return Tensor(f"c{next(self._numbers)}", (array,) * self.run_count, True, declared)

    def normal(self, shape, fan_in=1):
        """Return float32 noise, scaled so that a sum of `fan_in` products stays near 1."""
        require(math.prod(shape) <= 4 * MOST_ELEMENTS)
        return np.asarray(self.rng.standard_normal(shape) / math.sqrt(max(fan_in, 1)), np.float32)

    def op(self, op, /, *inputs, results=None, **attributes):
        """Add a node that the peer accepts, and return its result, or the list of its `results`.

        An input that is no tensor becomes a constant. `results` is a count, or what each one declares.
        """
        given = tuple(x if x is None or isinstance(x, Tensor) else self.constant(x) for x in inputs)
        declared = results if isinstance(results, list) else [None] * (results or 1)
        node = Node(op, given, tuple(self.tensor(declared=item) for item in declared), attributes)
        graph = Graph.of(node)
        try:
            peer = self.format.peer(graph)
            runs = [peer(graph.feeds(run)) for run in range(self.run_count)]
        except Exception as error:
            raise Misfit from error
        for y, arrays in zip(node.outputs, zip(*runs, strict=True), strict=True):
            y.arrays = arrays
            require(all(a.ndim == y.rank <= _HIGHEST_RANK and a.size <= MOST_ELEMENTS for a in arrays))
            require(any(a.size for a in arrays) and not any(np.isnan(a).any() for a in arrays))
        self.nodes.append(node)
        return node.outputs[0] if results is None else list(node.outputs)

    def attempt(self, piece, x, accept=lambda y: True):
        """Add a piece after `x` and return its results; or add nothing and return `None`.

        Results must be moderate, so that one tolerance serves the whole graph, and the last must be accepted.
        """
        nodes, pool = len(self.nodes), len(self.pool)
        try:
            made = piece(self, x)
            made = made if isinstance(made, list) else [made]
            require(
                all((np.abs(a) < _LARGEST_ITEM).all() for y in made if y.dtype.kind == "f" for a in y.arrays)
            )
            require(accept(made[-1]))
        except Misfit:
            del self.nodes[nodes:], self.pool[pool:]
            return None
        self.pool += made
        return made

    def extend(self, x, pieces=None, accept=lambda y: True):
        """Return the result of some piece after `x`, by default one of the theme's."""
        for _ in range(12):
            if made := self.attempt(self.choice(pieces or self.theme.pieces), x, accept):
                return made[-1]
        raise Misfit

    def subgraph(self, build, *parameters):
        """Return the graph whose outputs `build(*parameters)` returns. It may read all tensors so far."""
        outer = self.nodes, self.pool, self.depth
        self.nodes, self.pool, self.depth = [], list(self.pool), self.depth + 1
        try:
            outputs = tuple(build(*parameters))
            return Graph(tuple(self.nodes), outputs, parameters).pruned()
        finally:
            self.nodes, self.pool, self.depth = outer
