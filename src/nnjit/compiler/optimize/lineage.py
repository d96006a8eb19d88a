"""Which of the model's nodes each rewritten node stands for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from nnjit.compiler.graph import Node, Origin
from nnjit.compiler.ops.blockwise import BlockMatMul
from nnjit.compiler.ops.fused import Fused
from nnjit.compiler.ops.matmuls import Attention, MatMul
from nnjit.compiler.ops.quantization import Dequantize, Quantize
from nnjit.compiler.ops.windows import Conv, Pool

_Legacy: TypeAlias = "list[Origin | _Legacy]"
"""Nested and shared, so that handing one on takes constant time however many origins it holds."""


class Lineage:
    """Hands the origins of removed nodes to those that replace them.

    Importers wrap an operator in transposes and conversions that bear its name. Those wrappers travel far
    and cancel against others, so they pass on only the origins that no computing node has.
    """

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._computed = {origin for node in nodes if not _is_wrapper(node) for origin in node.origins}
        self._legacies: dict[Node, _Legacy] = {}

    def pass_on(self, removed: Sequence[Node], added: Sequence[Node], survivors: Sequence[Node]) -> None:
        """Each kind inherits from its own kind where it can. With nothing added, `survivors` inherit."""
        for node in added:
            self._legacies[node] = []
        heaviest_first = sorted(removed, key=_is_heavy)[::-1]  # Otherwise, producers first.
        for wrappers in (False, True):
            legacy: _Legacy = [self._take(node) for node in heaviest_first if _is_wrapper(node) == wrappers]
            if legacy:
                for heir in [node for node in added if _is_wrapper(node) == wrappers] or added or survivors:
                    self._legacies[heir] = [self._take(heir), legacy]

    def settle(self) -> None:
        for node, legacy in self._legacies.items():
            node.origins = _flatten(legacy) or node.origins

    def _take(self, node: Node) -> _Legacy:
        if node in self._legacies:
            return self._legacies.pop(node)
        return [origin for origin in node.origins if not _is_wrapper(node) or origin not in self._computed]


def _is_wrapper(node: Node) -> bool:
    return node.op.moves_data or isinstance(node.op, Quantize | Dequantize)


def _is_heavy(node: Node) -> bool:
    return isinstance(node.op, BlockMatMul | Conv | MatMul | Pool | Attention | Fused)


def _flatten(legacy: _Legacy) -> tuple[Origin, ...]:
    origins: dict[Origin, None] = {}
    seen: set[int] = set()
    pending: _Legacy = [legacy]
    while pending:
        item = pending.pop()
        if not isinstance(item, list):
            origins[item] = None
        elif id(item) not in seen:
            seen.add(id(item))
            pending += reversed(item)
    return tuple(origins)
