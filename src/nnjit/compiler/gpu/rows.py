"""The rows of a matmul with block-quantised weights.

Where they are few, each group normalises its row for itself, which is quicker than a kernel for that.
"""

from __future__ import annotations

from collections.abc import Sequence

from nnjit.compiler.gpu import scalars
from nnjit.compiler.gpu.index import Index, common_width, is_positive
from nnjit.compiler.gpu.kernel import THREAD, Kernel
from nnjit.compiler.gpu.scalars import F32
from nnjit.compiler.gpu.teams import Team
from nnjit.compiler.gpu.tensors import Lanes, Tensor, evaluate
from nnjit.compiler.graph import Dim, Graph, Node, Value, product
from nnjit.compiler.ops.blockwise import BlockMatMul
from nnjit.compiler.ops.elementwise import Map
from nnjit.compiler.ops.functions import REDUCTIONS
from nnjit.compiler.ops.fused import core_of
from nnjit.compiler.ops.maths import expand
from nnjit.compiler.ops.terms import Term
from nnjit.compiler.views import View

_FEW_ROWS = 8
_LONGEST_NORMALIZED = 8192
_MOST_COLUMNS = 1 << 15
"""More would have too many groups repeat the work."""


def has_many_rows(x: Value) -> Dim:
    """Return a size that is 1 in the runs in which decoding the weights pays, and else 0."""
    return is_positive(product(x.shape[:-1]) - _FEW_ROWS)


def is_prologue(node: Node, graph: Graph) -> bool:
    """Whether `node` normalises rows that only such matmuls read."""
    if not isinstance(op := node.op, Map) or op.axes != ((x := node.output).rank - 1,) or op.term.is_reduced:
        return False
    reductions = [term for term in op.term.walk() if term.function in REDUCTIONS]
    return (
        all(term.function in ("sum", "mean") and term.dtype == F32 for term in reductions)
        and not graph.is_output(x)
        and all(
            isinstance(core_of(reader), BlockMatMul)
            and x not in reader.inputs[1:]
            and reader.output.shape[-1] <= _MOST_COLUMNS
            for reader in x.uses
        )
        and x.shape[-1] <= _LONGEST_NORMALIZED
    )


class Row:
    """One row of a term over `sources`, as the threads of a group share it. It is zero beyond its end."""

    def __init__(self, k: Kernel, term: Term, sources: Sequence[View], row: Index) -> None:
        self.k, self.term, self.row, self.length = k, expand(term), row, int(sources[0].shape[-1])
        self.lanes, self.sources = (
            common_width(4, self.length),
            [Tensor(k, x, [x.rank - 1, 1]) for x in sources],
        )
        self._loaded: dict[int, dict[Term, Lanes]] = {}
        self._known: dict[Term, Lanes] = {}
        for reduction in (t for t in self.term.walk() if t.function in REDUCTIONS):
            total = k.variable("f32", 0, "total")
            k.line(
                *(
                    f"{total} += {x};"
                    for _, own in self.shares(0, self.length, reduction.args[0])
                    for x in own
                )
            )
            Team(k, k.threads).combine("add", F32, [total])
            self._known[reduction] = [
                f"({total} / {self.length})" if reduction.function == "mean" else total
            ] * self.lanes

    def shares(self, start: int, count: int, term: Term | None = None) -> list[tuple[Index, Lanes]]:
        """Return this thread's lanes of `count` elements from `start` on, with their distances from it."""
        k, term, firsts = self.k, term or self.term, range(start, start + count, self.k.threads * self.lanes)
        places = {first: k.index(THREAD * self.lanes + first) for first in firsts}
        for first, place in places.items():  # All loads come before the first use, so that they overlap.
            self._loaded[first] = self._loaded.get(first) or {
                leaf: self.sources[leaf.value].load([self.row, place], self.lanes, f"{place} < {self.length}")
                for leaf in scalars.leaves_of(self.term)
            }
        shares = []
        for first, place in places.items():
            given = self._loaded[first] | self._known
            values = evaluate(
                k, term, {x: given[x] for x in scalars.leaves_of(term, [*self._known])}, self.lanes
            )
            shares.append((place - start, [f"({place} < {self.length} ? {x} : 0.0f)" for x in values]))
        return shares
